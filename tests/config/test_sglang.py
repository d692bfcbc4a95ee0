import itertools
import json
import sys

import pytest

from npu_tts.config import sglang
from npu_tts.config.document import parse, read
from npu_tts.config.resolution import PROFILES
from npu_tts.errors import InputError
from npu_tts.platform import chips
from npu_tts.platform.hardware import Hardware, named
from tests.config.sglang_cases import (
    CLEAN,
    HUB_IDS,
    MODELS,
    REFUSED,
    engine,
    faults,
    file,
    lint,
    mutations,
    shared,
    stage,
)
from tests.support import run, shared_data

HIGGS, ZONOS2 = MODELS["higgs"][1], MODELS["zonos"][1]
TWO_CARDS = Hardware(chips.any_chip("910B"), 64, (60.0, 20.0))
BF16 = "factory: {fp8: false, mem_fraction_static: 0.8}"

# The file, the hardware, and its one finding of that rule: severity, rule, key, words of the message.
JUDGED = [
    (file("zonos"), "910B", "error no-fp8 fp8 on by default"),
    (file("zonos"), "310B4", "warning no-fp8 fp8 may have no fp8"),
    (file("zonos"), "950", "warning no-fp8 fp8 has not tried"),
    (file("zonos", shared("select: {engine: true}, factory: {fp8: 1}")), "A3", "error no-fp8 fp8 A3 has no fp8"),
    (engine("zonos", f"{BF16}, engine: {{quantization: fp8}}"), "910B", "error no-fp8 quantization no fp8"),
    (engine("qwen", "engine: {kv_cache_dtype: fp8_e4m3}"), "910B", "error no-fp8 kv_cache_dtype no fp8"),
    (engine("zonos", "factory: {fp8: false}"), "910B4", "warning bf16-pool mem_fraction_static 16 may run"),
    (engine("zonos", "factory: {fp8: false}"), "910B", "note bf16-pool mem_fraction_static 8-bit"),
    (engine("zonos", "factory: {mem_fraction_static: 0.2}"), "910B", "error pool-too-small mem_fraction_static 14.3"),
    (engine("higgs", "gpu_memory_fraction: 0.133"), "910B", "warning pool-too-small gpu_memory_fraction KV cache"),
    (engine("qwen", "engine: {max_total_tokens: 500}"), "910B", "warning pool-too-small max_total_tokens 40 seconds"),
    (file("higgs"), "910B", "warning frame-cap max_new_tokens 82 seconds"),
    (engine("higgs", "factory: {max_new_tokens: 2048}"), "910B", "warning frame-cap max_new_tokens 82 seconds"),
    (file("s2"), "910B", "warning frame-cap max_new_tokens 95 seconds"),
    (file("dots"), "910B", "warning frame-cap max_generate_length 80 seconds"),
    (engine("dots", "factory: {max_generate_length: 2048}"), "910B", "error frame-cap max_generate_length refused"),
    (file("higgs"), "910B", "note request-length max_new_tokens (164 s)"),
    (file("higgs"), "910B", "warning no-headroom gpu_memory_fraction = 0.98"),
    (file("moss"), "910B", "warning no-headroom gpu_memory_fraction = 1"),
    (engine("qwen", "engine: {mem_fraction_static: 0.95}"), "A3", "warning no-headroom mem_fraction_static 3.2 GiB"),
    (engine("dots", "engine: {max_running_requests: 64}"), "910B", "warning no-headroom mem_fraction_static 64.0 free"),
    (engine("qwen", "engine: {kv_cache_bytes: 60GiB}"), "910B", "warning no-headroom kv_cache_bytes 64.0 free"),
    (
        engine("moss", "gpu_memory_fraction: 0.5"),
        named("910B").with_free(30),
        "warning no-headroom gpu_memory_fraction 30",
    ),
    (engine("qwen", "gpu_memory_fraction: 0.3"), "910B", "warning share-not-kept gpu_memory_fraction takes 0.85"),
    (
        engine("moss", "engine: {mem_fraction_static: 0.4}"),
        "910B",
        "warning share-not-kept mem_fraction_static nothing",
    ),
    (engine("qwen", "factory: {dtype: float16}"), "310P", "error no-bfloat16 dtype vocoder"),
    (file("qwen"), "310B4", "note unknown-chip config_cls 310B4"),
    (file("qwen", "mps: 'on'"), "910B", "error cuda-only mps NVIDIA"),
    (
        engine("qwen", "factory: {attn_implementation: flash_attention_2}"),
        "A3",
        "error cuda-only attn_implementation NPU",
    ),
    (engine("voxtral", "factory: {max_new_tokens: 100}"), "910B", "warning dropped-key max_new_tokens 4096"),
    (engine("qwen", "engine: {attention_backend: fa3}"), "910B", "warning dropped-key attention_backend ascend"),
    (
        engine("zonos", f"{BF16}, engine: {{mem_fraction_static: 0.7}}"),
        "A3",
        "warning dropped-key mem_fraction_static wins",
    ),
    (
        engine("zonos", "engine: {max_running_requests: 32}"),
        "A3",
        "error graphs-miss-batch max_running_requests only 16",
    ),
    (engine("qwen", "engine: {cuda_graph_max_bs: 8}"), "910B", "error graphs-miss-batch cuda_graph_max_bs is 64"),
    (engine("qwen", "engine: {enforce_eager: true}"), "910B", "error unknown-engine-key enforce_eager no argument"),
    (engine("higgs", "engine: {context_length: 8192}"), "910B", "error unsupported-setting context_length 4,096"),
    (file("dots").replace("-mf", "-soar"), "910B", "error unsupported-setting max_running_requests batch"),
    (file("qwen").replace(MODELS["qwen"][1], HIGGS), "910B", "error wrong-model model_path cannot load"),
    (engine("qwen", "gpu: 2, process: talker"), TWO_CARDS, "error missing-device gpu device 2"),
    (stage("zonos", "vocoder", "factory: {dac_batch: true}"), "910B", "error batched-vocoder dac_batch corrupts"),
    (
        stage("higgs", "vocoder", "factory: {initial_chunk_frames: 1}"),
        "A3",
        "warning chunk-gap initial_chunk_frames 0.04",
    ),
    (
        stage("qwen", "vocoder", "factory: {stream_chunk_ramp: [1, 25]}"),
        "A3",
        "warning chunk-gap stream_chunk_ramp 0.08",
    ),
    (stage("qwen", "vocoder", "factory: {stream_chunk_ramp: [20]}"), "A3", "error bad-ramp stream_chunk_ramp starts"),
]


def test_the_shared_cases_get_their_verdicts():
    folder = shared_data("config-cases")
    cases = json.loads((folder / "expected.json").read_text())
    assert sum("sglang" in case["omni_version"] for case in cases) >= 2
    for case in cases:
        document = read(folder / case["file"])
        assert sglang.is_config(document) == ("sglang" in case["omni_version"])
        if sglang.is_config(document):
            findings = sglang.lint(document, case["model"], named(case["soc"]), "0.1.9")
            assert [(f.severity, f.key) for f in findings if f.severity != "note"] == [(case["verdict"], case["key"])]


@pytest.mark.parametrize("text", CLEAN)
def test_a_clean_file_gets_only_notes(text):
    assert faults(text) == []
    assert any("does not prove" in finding.message for finding in lint(text))


@pytest.mark.parametrize("chip", ["910B1", "910B4", "A3"])
@pytest.mark.parametrize("pool", [0.7, 0.8, 0.85, 0.9])
def test_zonos2_in_bf16_with_a_larger_pool_is_clean(chip, pool):
    assert faults(engine("zonos", f"factory: {{fp8: false, mem_fraction_static: {pool}}}"), chip) == []


@pytest.mark.parametrize(("text", "rule", "key"), REFUSED)
def test_what_the_server_refuses_is_an_error(text, rule, key):
    assert ("error", rule, key) in [(finding.severity, finding.rule, finding.key) for finding in lint(text)]


@pytest.mark.parametrize(("text", "hardware", "expected"), JUDGED, ids=[expected for _, _, expected in JUDGED])
def test_each_fault_is_found(text, hardware, expected):
    severity, rule, key, words = expected.split(" ", 3)
    [finding] = [finding for finding in lint(text, hardware) if finding.rule == rule]
    assert (finding.severity, finding.key) == (severity, key)
    assert words in finding.message
    assert key in finding.message or severity == "note"


def test_every_rule_has_a_case():
    covered = {rule for _, rule, _ in REFUSED} | {expected.split()[1] for _, _, expected in JUDGED}
    assert {rule.name for rule in sglang.RULES.rules} - covered == {"not-proof"}


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ("", 1),
        ("stages:\n  vocoder: {gpu: 0}", 3),
        ("stages:\n  tts_engine:\n    gpu: 0", 4),
        ("stages:\n  tts_engine:\n    gpu: 0\n    factory:\n      frame_graph: true", 6),
        ("shared:\n  - select: {engine: true}\n    factory:\n      frame_graph: true\n      fp8: true", 7),
    ],
)
def test_a_default_is_reported_at_the_nearest_section(body, line):
    assert [finding.place.line for finding in faults(file("zonos", body))] == [line]


@pytest.mark.heavy
def test_a_damaged_file_gets_findings_with_lines():
    texts = CLEAN + [text for text, _, _ in JUDGED] + [text for text, _, _ in REFUSED if "<<" not in text]
    hardware = itertools.cycle([named("910B4"), named("310P"), named("950"), TWO_CARDS, named("A3").with_free(0)])
    for text in mutations(texts, 3000, seed=2, slips=(10**400, float("inf"), "9" * 5000, "a\0", b"bytes", {1, 2})):
        if text.strip() != "{}":
            findings = lint(text, next(hardware))
            assert all(finding.place.line and finding.fix for finding in findings), text
            assert any("does not prove" in finding.message for finding in findings)


def test_another_model_or_release_is_said():
    with pytest.raises(InputError, match=r"f.yaml:1: Qwen3OmniPipelineConfig cannot be linted"):
        lint("config_cls: Qwen3OmniPipelineConfig\nmodel_path: x")
    assert [f.key for f in faults(file("qwen"), "910B", HIGGS)] == ["config_cls"]
    document = parse(file("zonos"), "f.yaml")
    assert {"no-fp8", "other-release"} <= {f.rule for f in sglang.lint(document, None, named("A3"), "0.2.0rc1")}
    assert "0.2.0" in sglang.resolve(HIGGS, named("A3"), "0.2.0").notes[-1]
    with pytest.raises(InputError, match="not a version"):
        sglang.lint(document, None, named("A3"), "latest")


def test_models_are_known_by_hub_id_or_by_their_own_files(tmp_path):
    assert all(sglang.serves(name) for hub_id in HUB_IDS for name in (hub_id, hub_id.upper(), f"{hub_id}@main"))
    assert not any(map(sglang.serves, ["openbmb/VoxCPM2", "OpenMOSS-Team/MOSS-TTS-Nano", "", "x" * 5000, "a\0"]))
    (folder := tmp_path / "higgs").mkdir()
    (folder / "config.json").write_text("{")
    assert not sglang.serves(str(folder))
    (folder / "params.json").write_text('{"model_type": "zonos2"}')
    assert sglang.resolve(str(folder), named("A3"), "0.1.9").config["config_cls"] == "Zonos2PipelineConfig"


def test_a_qwen_folder_is_sized_by_its_config():
    folders = [shared_data(f"model-configs/Qwen3-TTS-12Hz-{size}-Base") for size in ("0.6B", "1.7B")]
    for folder in folders:
        ours, hub = (sglang.resolve(name, named("A3"), "0.1.9") for name in (str(folder), f"Qwen/{folder.name}"))
        assert ours.config["stages"] == hub.config["stages"]


@pytest.mark.heavy
@pytest.mark.parametrize("model", HUB_IDS)
def test_whatever_is_resolved_lints_clean(model):
    idle = [named(chip) for chip in ("910B3", "910B4", "A3", "310P", "950", "310B4")]
    busy = [named(chip).with_free(gib) for chip in ("910B3", "910B4") for gib in (0, 3, 9, 13, 17, 21, 26, 31)]
    for hardware, profile in itertools.product([*idle, *busy, TWO_CARDS], PROFILES):
        for devices in (0,), (1,), (1, 0), tuple(range(8)):
            try:
                resolution = sglang.resolve(model, hardware, "0.1.9", profile, devices)
            except InputError as error:
                assert any(cause in str(error) for cause in ("GiB free", "bfloat16", "no device 7"))
                assert hardware not in idle[:3]
                continue
            assert faults(text := resolution.yaml, hardware, model) == [], text
            assert "does not prove" in resolution.notes[0]


@pytest.mark.parametrize("chip", ["910B3", "910B4", "A3"])
def test_the_two_known_faults_are_resolved(chip):
    factory = sglang.resolve(ZONOS2, named(chip), "0.1.9").config["stages"]["tts_engine"]["factory"]
    assert (factory["fp8"], factory["dtype"]) == (False, "bfloat16")
    assert factory["mem_fraction_static"] > 0.6
    stages = sglang.resolve(HIGGS, named(chip), "0.1.9", "throughput").config["stages"]
    assert sum(stage["gpu_memory_fraction"] for stage in stages.values()) <= 0.9
    assert stages["tts_engine"]["factory"]["max_new_tokens"] == 7500


def test_less_free_memory_means_fewer_streams_and_then_a_refusal():
    def streams(gib):
        config = sglang.resolve(HIGGS, named("910B").with_free(gib), "0.1.9", "throughput").config
        return config["stages"]["tts_engine"]["engine"]["max_running_requests"]

    assert [streams(gib) for gib in (64, 40, 24, 17)] == [64, 32, 8, 2]
    with pytest.raises(InputError, match=r"Higgs needs about 16.3 GiB.*Device 0 has 12.0 GiB free"):
        streams(12)


def test_nothing_heavy_is_imported():
    code = "import sys, npu_tts.config.sglang; print(*{'torch', 'numpy', 'pydantic', 'sglang_omni'} & {*sys.modules})"
    assert run(sys.executable, "-c", code, fork=False).stdout.strip() == ""
