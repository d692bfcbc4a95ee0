"""Our tables and our loader against sglang-omni 0.1.9's own, in one child process."""

import ast
import json
import math
import os
from pathlib import Path

import pytest
import yaml

from npu_tts.config import sglang
from npu_tts.config.document import parse, plain
from npu_tts.config.sglang import memory, models, schema
from npu_tts.config.sglang.effective import SglangConfig
from npu_tts.config.sglang.pipelines import OTHER_CLASSES, PIPELINES
from npu_tts.platform.hardware import named
from tests.config.sglang_cases import CLEAN, HUB_IDS, REFUSED, engine, faults, file, mutations
from tests.support import RELEASES_ENV, python_path, run, serving_python

pytestmark = pytest.mark.heavy

RELEASE = RELEASES_ENV / "sglang"
DEFAULTS = {name: f"config_cls: {name}\nmodel_path: x\n" for name in PIPELINES}
RESOLVED = [
    sglang.resolve(model, named(chip), "0.1.9", profile, devices)
    for model in HUB_IDS
    for chip, profile, devices in (("910B", "latency", (0,)), ("910B4", "throughput", (1, 3)), ("A3", "safe", (2,)))
] + [sglang.resolve(HUB_IDS[0], named(chip), "0.1.9") for chip in ("310P", "950")]
# The rules that only say what stops the server within the steps that the oracle runs.
LOADER_RULES = {rule for _, rule, _ in REFUSED} - {"bad-factory-value", "unsupported-setting"}


@pytest.fixture(scope="module")
def mutated():
    return list(mutations(CLEAN + [resolution.yaml for resolution in RESOLVED], 1500, seed=1))


@pytest.fixture(scope="module")
def oracle(mutated):
    if not (RELEASE / "sglang_omni").exists():
        pytest.fail(f"Run `pip install --no-deps --target {RELEASE} sglang-omni==0.1.9 sglang==0.5.22`.")
    texts = [*DEFAULTS.values(), *CLEAN, *(text for text, _, _ in REFUSED), *(r.yaml for r in RESOLVED), *mutated]
    env = os.environ | {"PYTHONPATH": python_path(RELEASE), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "HF_HUB_OFFLINE": "1"}
    script = Path(__file__).with_name("sglang_oracle.py")
    return json.loads(run(serving_python(), script, input=json.dumps([*texts, file("zonos")]), env=env).stdout)


def case_of(text):
    document = parse(text, "f.yaml")
    return SglangConfig(document, PIPELINES[document["config_cls"]], None, named("910B"))


def is_set(values):
    return {key: value for key, value in plain(values or {}).items() if value is not None}


def assert_same(text, real):
    assert "refused" not in real, (text, real["refused"])
    case, stages = case_of(text), {stage["name"]: stage for stage in real["config"]["stages"]}
    assert list(case.stages) == list(stages)
    for name, ours in case.stages.items():
        for key in "process", "gpu", "tp_size", "gpu_memory_fraction", "total_reserve_bytes":
            assert ours.get(key) == stages[name][key], (text, name, key)
        for group in "engine", "factory", "env":
            assert json.dumps(is_set(ours.get(group)), sort_keys=True) == json.dumps(
                is_set(stages[name][group]), sort_keys=True
            ), (text, name, group)
    assert case.top.get("mps", "off") == real["config"]["mps"]
    assert plain(case.top.section("placement")).items() <= real["config"]["placement"].items()
    placed = {device: sorted(name.partition("@")[0] for name in names) for device, names in real["devices"].items()}
    assert {str(device): sorted(i.stage for i in on) for device, on in case.by_device.items()} == placed, text
    assert case.streams == real["engine"]["max_running_requests"], text
    if "mem_fraction_static" in real["engine"] and case.model is not models.MOSS:
        assert memory.static_share(case).value == real["engine"]["mem_fraction_static"], text


@pytest.mark.parametrize("name", PIPELINES)
def test_our_table_equals_the_class(oracle, name):
    pipeline, real, facts = PIPELINES[name], oracle["results"][DEFAULTS[name]], oracle["facts"]["classes"][name]
    assert_same(DEFAULTS[name], real)
    placed = {"gpu_id", "total_gpu_memory_fraction", "process_total_gpu_memory_fraction"}
    for stage, takes in real["takes"].items():
        assert set(pipeline.takes(stage)) == set(takes) - placed
    assert real["together"] == ([list(pipeline.together)] if pipeline.together else [])
    assert set(pipeline.schema) == set(facts["keys"]) - {"config_cls", "entry_stage", "audio_chunking"}
    assert real["config"]["placement"]["require_memory_fraction_for_colocation"] == (
        "placement" not in pipeline.defaults
    )
    model = pipeline.model
    assert model.architectures[0] == facts["architecture"]
    assert real["engine"]["cuda_graph_max_bs"] == (model.graph_batch or model.streams)
    assert model is models.ZONOS2 or real["engine"]["context"] == model.context  # ZONOS2's is in its checkpoint


def test_our_schema_has_every_key_and_class(oracle):
    facts = oracle["facts"]
    assert {*schema.STAGE, *schema.WIRING, *schema.WIRING_HOOKS, "engine"} - {"entry_stage"} == set(facts["stage"])
    assert set(schema.ENGINE) - {schema.ANY} == set(facts["engine"])
    assert set(schema.FACTORY) - {schema.ANY} == set(facts["factory"])
    assert {name for name in facts["classes"] if not name.startswith(OTHER_CLASSES)} == set(PIPELINES)


def test_clean_files_load_with_our_effective_values(oracle):
    for text in CLEAN:
        assert_same(text, oracle["results"][text])


def test_it_refuses_what_we_call_refused(oracle):
    assert [text for text, _, _ in REFUSED if "refused" not in oracle["results"][text]] == []


def test_we_agree_on_mutated_files(oracle, mutated):
    accepted, differ = 0, []
    for text in mutated:
        real, errors = oracle["results"][text], [f for f in faults(text) if f.severity == "error"]
        if "refused" in real:
            differ += [] if errors else [(text, real["refused"])]
        elif any(finding.rule in LOADER_RULES for finding in errors):
            differ.append((text, errors[0].message))
        elif all(finding.rule != "bad-factory-value" for finding in errors):  # that one is reported, not kept
            accepted += 1
            assert_same(text, real)
    assert differ == []
    assert 0.1 < accepted / len(mutated) < 0.9


def test_resolved_files_load_with_the_intended_values(oracle):
    for resolution in RESOLVED:
        real = oracle["results"][resolution.yaml]
        assert_same(resolution.yaml, real)
        intended = resolution.config["stages"][case_of(resolution.yaml).model.engine]["engine"]
        assert intended.items() <= real["engine"].items()
        assert "quantization" not in real["engine"]
        assert real["engine"]["cuda_graph_max_bs"] >= real["engine"]["max_running_requests"]


def test_zonos2_really_picks_fp8_on_an_npu_by_default(oracle):
    assert oracle["results"][file("zonos")]["engine"]["quantization"] == "fp8"


def test_no_argument_of_sglang_is_called_unknown():
    files = (RELEASE / "sglang/srt/arg_groups/fields").glob("*.py")
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_text())))
    names = {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)}
    assert len(names) > 500
    strays = {
        "enforce_eager",
        "max_num_seqs",
        "gpu_memory_utilization",
        "max_new_tokens",
        "mem_fraction_statics",
        "gpu",
    }
    body = "engine: {" + ", ".join(f"{name}: 1" for name in names | strays) + "}"
    for model in "qwen", "dots", "local", "s2", "zonos", "higgs":
        assert {f.key for f in faults(engine(model, body)) if f.rule == "unknown-engine-key"} == strays


def test_frame_rates_are_those_of_the_codecs():
    source = RELEASE / "sglang_omni" / "models"
    higgs = json.loads((source / "higgs_tts/configs/higgs_audio_v2_tokenizer.json").read_text())
    assert models.HIGGS.frame_rate == higgs["sample_rate"] / math.prod(
        higgs["acoustic_model_config"]["downsampling_ratios"]
    )
    fish = yaml.safe_load((source / "fishaudio_s2_pro/fish_speech/configs/modded_dac_vq.yaml").read_text())
    hop = math.prod(fish["encoder_rates"] + fish["quantizer"]["downsample_factor"])
    assert models.S2_PRO.frame_rate == fish["sample_rate"] / hop
    assert (
        f"DAC_HOP_LENGTH = {44100 / models.ZONOS2.frame_rate:.0f}\n"
        in (source / "zonos2/components/audio_codec.py").read_text()
    )
    assert (
        f"FRAME_RATE = {models.MOSS_LOCAL.frame_rate}\n" in (source / "moss_tts_local/request_builders.py").read_text()
    )
