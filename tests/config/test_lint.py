import copy
import random
from dataclasses import replace

import pytest
import yaml

from npu_tts.config import document, models, omni, stock_pipelines
from npu_tts.config.omni import Flags, chunks
from npu_tts.config.omni.complete import complete
from npu_tts.errors import InputError
from npu_tts.platform import hardware
from tests.config.samples import A2, QWEN, VOXCPM2, deploy_text, dump, faults, legacy_text, lint
from tests.support import ROOT

P310 = hardware.named("310P")
BUSY = replace(A2, free_gib=(20.0, 64.0))
SHARE, CONTEXT, RAMP = "gpu_memory_utilization", "codec_left_context_frames", "codec_chunk_ramp"
FULL = {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
RUNTIME = {"hf_overrides": {"voxcpm2_runtime_config": {"enable_loc_dit_fused_qkv": True}}}
GONE = replace(stock_pipelines.VOXCPM2, stock_releases=range(20, 22))
EAGER = {"stage_id": 0, "enforce_eager": True}


def stock(release=30, model=QWEN, cards=A2, flags=None, **changes):
    return lint(deploy_text(release, model, **changes), release, model, cards, flags)


def on_npu(*stages):
    return {"platforms": {"npu": {"stages": list(stages)}}}


def mode(name):
    return {"compilation_config": {"cudagraph_mode": name}}


def ours(cards=A2, **changes):
    return lint(deploy_text(stock=False, **changes), cards=cards)


def old(release=18, **changes):
    return lint(legacy_text(release=min(release, 18), **changes), release)


# Each plants one fault in a clean file, and must get that one finding alone.
PLANTED = [
    ("old-schema", "error", "stage_args", lambda: old(28)),
    ("new-schema", "error", "stages", lambda: lint(deploy_text(20), 18)),
    ("wrong-type", "error", "enforce_eager", lambda: old(talker={"enforce_eager": "true"})),
    ("wrong-type", "error", SHARE, lambda: stock(talker={SHARE: 35})),
    ("missing-model", "error", "pipeline", lambda: lint(deploy_text(20, VOXCPM2), 22, replace(VOXCPM2, kind=GONE))),
    ("other-model", "error", "pipeline", lambda: ours(top={"pipeline": "npu_tts_voxcpm"})),
    ("unknown-pipeline", "error", "pipeline", lambda: stock(32, top={"pipeline": "qwen3_tts_fused"})),
    ("unknown-pipeline", "error", "pipeline", lambda: ours(top={"pipeline": "npu_tts_qwen"})),
    ("gpu-runner", "error", "model_runner", lambda: stock(top={"model_runner": "v2"})),
    ("gpu-runner", "error", "model_runner", lambda: stock(32, vocoder={"model_runner": "v2"})),
    ("missing-connector", "error", "from_stage_0", lambda: stock(vocoder={"input_connectors": {"from_stage_0": "x"}})),
    ("ignored-top-level", "warning", "enforce_eager", lambda: stock(top={"enforce_eager": True})),
    ("ignored-top-level", "warning", "model_runner", lambda: stock(28, top={"model_runner": "v2"})),
    ("ignored-top-level", "warning", "dtype", lambda: old(top={"dtype": "float16"})),
    ("ignored-platform", "warning", "NPU", lambda: stock(top={"platforms": {"NPU": {"stages": [EAGER]}}})),
    ("ignored-platform", "warning", "dtype", lambda: stock(top={"platforms": {"npu": {"dtype": "float16"}}})),
    ("ignored-stage", "warning", "stage_id", lambda: stock(top=on_npu(EAGER | {"stage_id": "0"}))),
    ("ignored-stage", "warning", "stage_id", lambda: stock(top=on_npu(EAGER | {"stage_id": 2}))),
    (
        "repeated-stage",
        "warning",
        "stage_id",
        lambda: lint(deploy_text().replace("stages:\n", "stages:\n- stage_id: 1\n")),
    ),
    ("beside-engine-args", "warning", "enforce_eager", lambda: old(entry={"enforce_eager": False})),
    ("beside-engine-args", "warning", "enforce_eager", lambda: stock(top=on_npu(EAGER | {"engine_args": {}}))),
    ("ignored-extras", "warning", "engine_extras", lambda: stock(22, talker={"engine_extras": {"dtype": "float16"}})),
    ("ignored-batch-size", "warning", "max_num_seqs", lambda: old(16, talker={"max_num_seqs": 8})),
    ("ignored-batch-size", "warning", "max_batch_size", lambda: old(entry={"runtime": {"max_batch_size": 8}})),
    (
        "ignored-flag",
        "warning",
        "max_model_len",
        lambda: lint(legacy_text(), 18, flags=Flags(by_stage={0: {"max_model_len": 9}})),
    ),
    ("flag-for-no-stage", "warning", "stage_overrides", lambda: stock(flags=Flags(by_stage={2: {"seed": 1}}))),
    ("unknown-key", "error", "enforce_eagre", lambda: stock(talker={"enforce_eagre": True})),
    ("unknown-key", "warning", "max_tokens", lambda: stock(24, talker={"max_tokens": 9})),
    ("cuda-only", "warning", "code_predictor_kv_cache", lambda: stock(32, extra={"code_predictor_kv_cache": True})),
    ("needs-inductor", "warning", "enable_loc_dit_fused_qkv", lambda: stock(28, VOXCPM2, talker=RUNTIME)),
    ("talker-graphs", "error", "enforce_eager", lambda: old(16, talker={"enforce_eager": None})),
    ("talker-graphs", "error", "enforce_eager", lambda: stock(22, talker={"enforce_eager": False})),
    ("eager-talker", "warning", "enforce_eager", lambda: stock(24, top=on_npu(EAGER))),
    ("full-graph", "error", "cudagraph_mode", lambda: stock(28, talker=FULL)),
    ("full-graph", "error", "cudagraph_mode", lambda: stock(26, talker={"compilation_config": None})),
    ("full-graph", "warning", "cudagraph_mode", lambda: stock(flags=Flags(FULL))),
    ("vocoder-graphs", "error", "enforce_eager", lambda: old(vocoder={"enforce_eager": False})),
    ("vocoder-graphs", "warning", "enforce_eager", lambda: stock(vocoder={"enforce_eager": False})),
    ("voxcpm-graphs", "warning", "enforce_eager", lambda: stock(30, VOXCPM2, talker={"enforce_eager": False})),
    ("unknown-graph-mode", "error", "cudagraph_mode", lambda: stock(talker=mode("PIECE"))),
    (
        "capture-sizes",
        "warning",
        "cudagraph_capture_sizes",
        lambda: stock(flags=Flags({"compilation_config": {"cudagraph_capture_sizes": [8]}})),
    ),
    ("stage-variable", "error", "TASK_QUEUE_ENABLE", lambda: ours(talker={"env": {"TASK_QUEUE_ENABLE": 2}})),
    ("unknown-dtype", "error", "dtype", lambda: stock(top={"dtype": "bf16"})),
    ("chip-dtype", "error", "dtype", lambda: ours(P310, talker={"max_num_seqs": 2})),
    ("chip-dtype", "error", "dtype", lambda: ours(P310, talker={"max_num_seqs": 2}, top={"dtype": None})),
    ("talker-dtype", "error", "dtype", lambda: stock(28, top={"dtype": "half"})),
    ("fp8", "error", "kv_cache_dtype", lambda: stock(talker={"kv_cache_dtype": "fp8_e4m3"})),
    ("devices", "error", "devices", lambda: stock(talker={"devices": "0-7"})),
    ("devices", "error", "devices", lambda: ours(BUSY, talker={"devices": "2"})),
    ("replicas", "error", "devices", lambda: ours(talker={"devices": "0,1", "num_replicas": 3})),
    ("replicas", "warning", "devices", lambda: ours(talker={"devices": "0,1"})),
    ("memory-shares", "error", SHARE, lambda: stock(talker={SHARE: 0.7}, vocoder={SHARE: 0.5})),
    ("memory-shares", "error", SHARE, lambda: stock(talker={SHARE: None})),
    ("memory-shares", "error", SHARE, lambda: stock(cards=BUSY, talker={SHARE: 0.35})),
    ("memory-shares", "warning", SHARE, lambda: stock(talker={SHARE: 0.7}, vocoder={SHARE: 0.28})),
    ("too-little-memory", "error", SHARE, lambda: stock(talker={SHARE: 0.03})),
    (
        "too-many-slots",
        "error",
        "max_num_seqs",
        lambda: ours(talker={"max_num_seqs": 200, "hf_overrides": {"cache_positions": 800_000}}),
    ),
    ("frame-cap", "warning", "max_tokens", lambda: stock(sampling={"max_tokens": None})),
    ("frame-cap", "warning", "max_model_len", lambda: ours(talker={"max_model_len": 512})),
    ("vocoder-cap", "warning", "max_model_len", lambda: stock(vocoder={"max_model_len": 4096})),
    ("vocoder-context", "warning", CONTEXT, lambda: old(extra={CONTEXT: 25})),
    ("chunk-gap", "warning", "initial_codec_chunk_frames", lambda: stock(extra={RAMP: None})),
    ("chunk-gap", "warning", RAMP, lambda: stock(extra={RAMP: [1, 2]})),
    ("ignored-chunks", "warning", RAMP, lambda: stock(24, extra={RAMP: [4, 25]})),
    ("ignored-chunks", "warning", RAMP, lambda: stock(extra={RAMP: [0, 4], "initial_codec_chunk_frames": 20})),
    ("ramp-breaks-rope", "warning", RAMP, lambda: stock(26, extra={RAMP: chunks.ramp()})),
    ("default-seed", "warning", "seed", lambda: stock(24, sampling={"seed": 42})),
    ("prefix-caching", "error", "enable_prefix_caching", lambda: stock(20, talker={"enable_prefix_caching": True})),
    ("our-release", "error", "pipeline", lambda: lint(deploy_text(stock=False), 24)),
    ("our-settings", "error", "async_scheduling", lambda: ours(talker={"async_scheduling": None})),
    ("our-settings", "error", "quantization", lambda: ours(top={"quantization": "ascend"})),
    ("our-limits", "error", "chunk_frames", lambda: ours(talker={"hf_overrides": {"chunk_frames": 33}})),
    ("our-options", "error", "int_8", lambda: ours(talker={"hf_overrides": {"int_8": True}})),
    ("lora", "error", "lora", lambda: stock(talker={"hf_overrides": {"lora": "adapter"}})),
    ("stock-unread", "warning", "int8", lambda: stock(talker={"hf_overrides": {"int8": True}})),
    ("our-unread", "warning", "max_tokens", lambda: ours(sampling={"max_tokens": 100})),
]
NOTED = [
    ("old-schema", lambda: lint(legacy_text(), 20)),
    ("interpolated", lambda: old(talker={"enforce_eager": "${oc.decode:${oc.env:EAGER}}"})),
    ("unsupported-chip", lambda: stock(cards=hardware.named("310B4").with_free(64))),
    ("unknown-model", lambda: lint("stages: [{stage_id: 0}]", model=None)),
    ("no-streaming", lambda: stock(top={"async_chunk": False}, extra={RAMP: None})),
    ("cloning-fails", lambda: lint(legacy_text(), 18, models.find("Qwen3-TTS-12Hz-0.6B-Base"))),
]


@pytest.mark.parametrize(("rule", "severity", "key", "run"), PLANTED, ids=[row[0] for row in PLANTED])
def test_a_planted_fault(rule, severity, key, run):
    findings = run()
    assert faults(findings) == [(rule, severity, key)]
    assert key in findings[0].message
    assert findings[0].place.line or findings[0].place.file == "the command line"


@pytest.mark.parametrize(("rule", "run"), NOTED, ids=[row[0] for row in NOTED])
def test_a_note(rule, run):
    assert [(f.rule, f.severity) for f in run()] == [(rule, "note")]


def test_each_rule_is_tested():
    assert {row[0] for row in (*PLANTED, *NOTED)} | {"undone-by-base"} == {rule.name for rule in omni.RULES.rules}


@pytest.mark.parametrize(
    "run",
    [
        lambda: stock(top={"model_runner": "v2", "platforms": {"npu": {"model_runner": "v1"}}}),
        lambda: stock(talker=FULL, top=on_npu({"stage_id": 0} | mode("piecewise"))),
        lambda: stock(vocoder={"enforce_eager": False, "compilation_config": {"cudagraph_mode": "PIECEWISE"}}),
        lambda: stock(talker={SHARE: 0.8}, vocoder={SHARE: 0.8, "devices": "1"}),
        lambda: stock(talker={"enable_prefix_caching": True}),
        lambda: stock(extra={CONTEXT: 25, "code_predictor_prefix_graphs": False}),
        lambda: stock(extra={RAMP: None, "initial_codec_chunk_frames": 1, "codec_chunk_adaptive": True}),
        lambda: stock(extra={RAMP: "4,4,8,16,25", "initial_codec_chunk_frames": 1}),
        lambda: stock(30, VOXCPM2, talker=RUNTIME, sampling={"seed": 42}),
        lambda: ours(talker={"num_replicas": 4}),
    ],
)
def test_what_only_looks_like_a_fault(run):
    assert faults(run()) == []


def test_caps_are_stated_in_seconds_by_the_models_own_rate():
    assert "28.8 seconds" in stock(sampling={"max_tokens": 360})[0].message
    assert "57.6 seconds" in stock(30, VOXCPM2, sampling={"max_tokens": 360})[0].message


def test_a_finding_names_the_file_and_line_that_set_the_value(tmp_path):
    base = deploy_text(
        sampling={"seed": 1}, top={"platforms": {"npu": {"stages": [{"stage_id": 0, "enforce_eager": False}]}}}
    )
    (tmp_path / "base.yaml").write_text(base)
    (tmp_path / "my.yaml").write_text("base_config: base.yaml\nstages:\n  - stage_id: 0\n    enforce_eager: true\n")
    found = {f.rule: str(f.place) for f in omni.lint(document.read(tmp_path / "my.yaml"), QWEN, A2, 30)}
    line = [text.strip() for text in base.splitlines()].index("seed: 1") + 1
    assert found == {"undone-by-base": f"{tmp_path}/my.yaml:4", "default-seed": f"{tmp_path}/base.yaml:{line}"}


def test_with_no_model_the_file_may_tell_it():
    assert faults(lint(legacy_text(talker={"enforce_eager": False}), 16, None))[0][0] == "talker-graphs"


ODD = [
    None,
    True,
    -1,
    0,
    2,
    1e400,
    10**30,
    float("nan"),
    "",
    "x",
    "0,1",
    "${a}",
    [],
    [1, "x"],
    [{}],
    {},
    {1: 2},
    {"stage_id": 0},
]


def _mutate(node, rng):
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.15:
            break
        node = node[key]
    if isinstance(node, dict) and rng.random() < 0.3:
        key = rng.choice(
            ["runtime", "engine_args", "env", "pipeline", "platforms", "num_replicas", "hf_overrides", 3, None]
        )
    node[key] = copy.deepcopy(rng.choice(ODD))


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_file_gets_findings_or_a_message(seed):
    rng, judged = random.Random(seed), 0
    block = on_npu(EAGER | FULL)
    samples = [yaml.safe_load(text) for text in (legacy_text(), deploy_text(top=block), deploy_text(stock=False))]
    for _ in range(150):
        config, release = copy.deepcopy(rng.choice(samples)), rng.choice([16, 18, 20, 24, 26, 30, 32])
        for _ in range(rng.randint(1, 3)):
            _mutate(config, rng)
        file = document.parse(dump(config, sort_keys=False), "my.yaml")
        try:
            judged += omni.lint(file, rng.choice([QWEN, VOXCPM2, None]), A2, release) is not None
            complete(file, QWEN, A2, release, Flags(), omni.Overrides())
            omni.migrate(file, None, A2, 30, "new")
        except InputError as error:
            assert str(error)
    assert judged > 75


def test_each_rule_is_in_the_manual():
    page = (ROOT / "docs/lint-rules.md").read_text()
    assert [rule.name for rule in omni.RULES.rules if f"`{rule.name}`" not in page] == []
