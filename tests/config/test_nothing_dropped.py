"""Each setting is honoured or refused, wherever it is given. tests/serving/test_loaders.py has the real servers."""

import json
from dataclasses import replace

import pytest
import yaml

from npu_tts.config import document, omni, ports
from npu_tts.config.omni import Flags, Overrides, schema
from npu_tts.config.omni.startup import Startup
from npu_tts.errors import InputError
from tests.config.samples import A2, QWEN, VOXCPM2, deploy_text, faults, lint
from tests.support import ROOT

RUNTIME = "voxcpm2_runtime_config"


def start(model=VOXCPM2, text=None, release=30, profile="latency", **settings):
    own = text and document.parse(text, "my.yaml")
    return Startup(model, Overrides(profile), own).config(A2, release, Flags.among(settings))


def thin(stage):
    return yaml.safe_dump({"stages": [{"stage_id": 0} | stage]})


def whole(stage, model=VOXCPM2, stock=False, release=30):
    return deploy_text(release, model, stock, talker=stage)


def stock_file(stage, **more):
    return start(text=whole(stage, stock=True, release=28), **more)


WAYS = {
    "flag": lambda stage, **more: start(**stage, **more),
    "stage overrides": lambda stage, **more: start(stage_overrides=json.dumps({"0": stage}), **more),
    "our file": lambda stage, **more: start(text=whole(stage), **more),
    "thin file": lambda stage, **more: start(text=thin(stage), **more),
}
REFUSED = [
    ({"hf_overrides": {"int_8": True}}, "int_8", "Did you mean int8?"),
    ({"hf_overrides": {"chunk-frames": 4}}, "chunk-frames", "Did you mean chunk_frames?"),
    ({"hf_overrides": {"lora_path": "x"}}, "lora_path", "Did you mean lora?"),
    ({"hf_overrides": {"batch_size": 4}}, "batch_size", "Set max_num_seqs"),
    (
        {"hf_overrides": {"rope_theta": 1}},
        "rope_theta",
        "VoxCPM takes: autotune, cache_positions, chunk_frames, flow_steps",
    ),
    ({"hf_overrides": {"chunk_frames": -1}}, "chunk_frames", "from 1 to 32"),
    ({"hf_overrides": {"chunk_frames": True}}, "chunk_frames", "from 1 to 32"),
    ({"hf_overrides": {"flow_steps": "4"}}, "flow_steps", "from 2 to 100"),
    ({"hf_overrides": {"off": 3}}, "off", "a name or a list of names"),
    ({"hf_overrides": {"graphs": "false"}}, "graphs", "true or false"),
    ({"hf_overrides": {"lora": ["a", "b"]}}, "lora", "a path"),
    ({"hf_overrides": {RUNTIME: {"startup_lora_path": ""}}}, "startup_lora_path", "a path"),
    ({"hf_overrides": {RUNTIME: "/adapter"}}, RUNTIME, "keys and values"),
    ({"hf_overrides": {"lora": "a", RUNTIME: {"startup_lora_path": "b"}}}, "lora", "two adapters"),
    ({"enable_lora": True}, "enable_lora", "lora"),
    ({"load_format": "dummy"}, "load_format", "checkpoint's files"),
    ({"download_dir": "/models"}, "download_dir", "HF_HUB_CACHE"),
    ({"seed": 42}, "seed", "default_sampling_params"),
    ({"tokenizer": "other"}, "tokenizer", "Remove it."),
    ({"enable_sleep_mode": True}, "enable_sleep_mode", "cannot sleep"),
    ({"additional_config": {"weight_nz_mode": 2}}, "weight_nz_mode", "Remove it."),
    ({"subtalker_sampling_params": {"top_k": 5}}, "subtalker_sampling_params", "Remove it."),
]


@pytest.mark.parametrize(("stage", "key", "advice"), REFUSED, ids=[row[1] for row in REFUSED])
def test_it_is_refused_however_it_is_given(stage, key, advice):
    for way in WAYS.values():
        with pytest.raises(InputError, match=f"error: {key} ") as refusal:
            way(stage)
        assert advice in str(refusal.value) and str(refusal.value).count(": error: ") == 1
    for text in (whole(stage), thin(stage)):
        (found,) = (f for f in lint(text, model=VOXCPM2) if f.severity == "error" and f.key == key)
        assert found.place.line and advice in f"{found.message} {found.fix}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (whole({"int8": True}), "int8 .*\n.*Move it under hf_overrides"),
        (whole({}) + "lora: adapter", "lora is ignored at the top level.*\n.*Move it under hf_overrides"),
        ("hf_overrides: {int8: true}", "hf_overrides is ignored at the top level"),
        (whole({}) + "connectors: {codes: {name: SharedMemoryConnector}}", "connectors is not supported"),
        (whole({"default_sampling_params": {"temperature": 0.0}}), "temperature .*\n.*VoxCPM takes: seed"),
        (whole({"runtime": {"max_num_seqs": 2}}), "max_num_seqs is ignored under runtime"),
        ("stages: [{stage_id: 0, hf_overrides: {off: swiglu}}]", 'Write "off", in quotes'),
        (whole({"kv_cache_dtype": "int8"}), "kv_cache_dtype is not supported"),
        (whole({"hf_overrides": {RUNTIME: {"cfg_cutoff_ratio": 0.5}}}), "cfg_cutoff_ratio is not read"),
        (whole({"hf_overrides": {RUNTIME: {"startup_lora": "a"}}}), "Did you mean startup_lora_path?"),
        (whole({"hf_overrides": {RUNTIME: {"lora_path": "a"}}}, stock=True), "no adapter would be merged"),
        (whole({"hf_overrides": {"lora": "/no/such/adapter"}}), "/no/such/adapter does not exist"),
    ],
    ids=lambda value: "",
)
def test_a_files_key_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        start(text=text)


def test_every_other_key_of_a_stage_is_refused():
    for key in schema.STAGE_KEYS - schema.READ_BY_OURS - {*VOXCPM2.kind.stage_keys}:
        if not key.startswith(("disable_", "skip_")):
            case = omni.effective.build(document.parse("pipeline: npu_tts_voxcpm", "my.yaml"), VOXCPM2, A2, 30)
            case.stages[0].put(key, "something", case.top.place)
            assert [fault.key for fault in omni.rules.our_pipeline.our_unread.check(case)] == [key]


def test_what_asks_for_nothing_or_is_read_passes():
    idle = {"load_format": "auto", "enable_lora": False, "seed": 0, "disable_custom_all_reduce": True}
    read = {"allowed_media_domains": ["a.example"], "trust_remote_code": True, "task_type": "Base", "port": 1}
    assert faults(start(QWEN, **idle, **read, hf_overrides={"int8": True, "nz": None}).findings) == []


@pytest.mark.parametrize("way", ["flag", "stage overrides", "our file"])
def test_tensor_parallel_is_refused_by_its_name(way):
    with pytest.raises(InputError, match=r"has no tensor parallelism.*\n.*NPU_TTS_DEVICES") as refusal:
        WAYS[way]({"tensor_parallel_size": 2})
    assert "replica" not in str(refusal.value)


def test_tensor_parallel_on_stock_is_told_its_devices():
    with pytest.raises(InputError, match=r"tensor_parallel_size takes 2.*\n.*List 2 devices"):
        start(profile="safe", tensor_parallel_size=2)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["ours", "stock's"])
def test_a_lora_reaches_each_pipeline_under_the_name_that_it_reads(tmp_path, way, name):
    ours, stocks = {"lora": str(tmp_path)}, {RUNTIME: {"startup_lora_path": str(tmp_path)}}
    stage = {"hf_overrides": ours if name == "ours" else stocks}
    assert WAYS[way](stage).config["stages"][0]["hf_overrides"] == {"chunk_frames": 8} | ours
    on_stock = stock_file if way == "our file" else WAYS[way]
    assert on_stock(stage, profile="safe").config["stages"][0]["hf_overrides"] == stocks
    for more in ({"release": 28}, {"release": 24}, *[{"model": QWEN}] * (way != "our file")):
        with pytest.raises(InputError, match="cannot merge"):
            on_stock(stage, profile="safe", **more)


def test_the_three_places_for_overrides_are_merged():
    stage = {"hf_overrides": {"graphs": False, "chunk_frames": 2}, "default_sampling_params": {"seed": 5}}
    config = start(
        text=thin({"hf_overrides": {"int8": True, "chunk_frames": 4}}),
        hf_overrides={"flow_steps": 4, "chunk_frames": 3},
        stage_overrides={"0": stage},
    ).config["stages"][0]
    assert config["hf_overrides"] == {"int8": True, "flow_steps": 4, "graphs": False, "chunk_frames": 2}
    assert config["default_sampling_params"] == {"seed": 5}


def test_a_model_that_takes_no_adapter_says_so(tmp_path):
    with pytest.raises(InputError, match="takes none"):
        start(replace(VOXCPM2, port=replace(VOXCPM2.port, options={})), hf_overrides={"lora": str(tmp_path)})


def test_the_reported_file(tmp_path):
    path = ROOT.parent / "shared/data/reported-faults/voxcpm2_lora.yaml"
    if not path.exists():
        pytest.skip("../shared/data is absent")
    assert [(f.rule, f.key) for f in omni.lint(document.read(path), None, A2, 30)] == [("lora", "startup_lora_path")]
    text = path.read_text().replace("/models/my-voice-lora", str(tmp_path))
    assert start(text=text).config["stages"][0]["hf_overrides"] == {"chunk_frames": 8, "lora": str(tmp_path)}


def test_each_port_lists_the_options_of_its_decoder():
    from npu_tts.models.families import family_in

    for port in ports.registered():
        assert set(port.options) == set(family_in(port).decoder_options), port.name
