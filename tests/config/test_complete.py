"""What the server makes of a user's file. tests/serving/test_loaders.py runs the same on real releases."""

import pytest
import torch

from npu_tts.config import document, models, omni
from npu_tts.config.omni import Flags, Overrides
from npu_tts.config.omni.complete import complete
from tests.config.samples import A2, QWEN, VOXCPM2, deploy_text, faults, legacy_text


def served(text, release=30, model=QWEN, flags=None, **overrides):
    file = text and document.parse(text, "my.yaml")
    return complete(file, model, A2, release, flags or Flags(), Overrides(**overrides))


@pytest.mark.parametrize(
    ("text", "model", "on_ours"),
    [
        ("stages: [{stage_id: 0, max_num_seqs: 2}]", QWEN, True),
        ("dtype: float16", QWEN, True),
        ("pipeline: npu_tts_qwen3_tts", QWEN, True),
        ("stages: [{stage_id: 0, devices: '2'}]", models.find("VoxCPM1.5"), True),
        ("pipeline: qwen3_tts", QWEN, False),
        ("async_chunk: true", QWEN, False),
        ("stages: [{stage_id: 1, max_num_seqs: 2}]", QWEN, False),
        ("stages: [{stage_id: 0, async_scheduling: true}]", VOXCPM2, False),
    ],
)
def test_a_thin_file_is_completed_for_the_pipeline_that_it_was_written_for(text, model, on_ours):
    result = served(text, model=model)
    assert (result.ours, faults(result.findings)) == (on_ours, [])
    assert len(result.config["stages"]) == (1 if on_ours else len(model.kind.architectures))


def test_the_users_sizes_decide_our_share():
    few, many = (served(f"stages: [{{stage_id: 0, max_num_seqs: {n}}}]").config["stages"][0] for n in (1, 256))
    assert (many["gpu_memory_utilization"] - few["gpu_memory_utilization"]) * 64 > (256 * 512 - 4096) * 112 / 2**20, (
        "the KV cache"
    )


def test_the_servers_devices_yield_to_the_files():
    def placement(text):
        return [(s["devices"], s.get("num_replicas")) for s in served(text, devices=(2, 3)).config["stages"]]

    assert placement(None) == placement("dtype: bfloat16") == [("2,3", 2)]
    assert placement("stages: [{stage_id: 0, devices: '5'}]") == [("5", None)]
    assert placement("stages: [{stage_id: 1, devices: '5'}]") == [("2,3", 2), ("5", None)]


def test_the_arguments_that_are_judged():
    settings = {"dtype": torch.float16, "port": 1, "max_num_seqs": None, "stage_1_seed": 3, "hf_overrides": print}
    flags = Flags.among(settings | {"stage_overrides": '{"0": {"enforce_eager": true}}'})
    assert flags == Flags({"dtype": "float16"}, {0: {"enforce_eager": True}, 1: {"seed": 3}})


def test_no_choice_is_undone_by_one_of_ours():
    config = served("""
dtype: bfloat16
connectors: {mine: {name: SharedMemoryConnector, extra: {initial_codec_chunk_frames: 20}}}
stages:
  - {stage_id: 0, devices: "3", enforce_eager: true, default_sampling_params: {temperature: 0.1}}
  - {stage_id: 1}
platforms: {npu: {stages: [{stage_id: 1, compilation_config: {cudagraph_mode: PIECEWISE}}]}}
""").config
    talker, vocoder = config["stages"]
    assert talker["enforce_eager"] and "compilation_config" not in talker
    assert "enforce_eager" not in vocoder and vocoder["compilation_config"] == {"cudagraph_mode": "PIECEWISE"}
    assert (talker["default_sampling_params"]["temperature"], talker["default_sampling_params"]["max_tokens"]) == (
        0.1,
        4096,
    )
    assert (vocoder["devices"], vocoder["input_connectors"]) == ("3", {"from_stage_0": "mine"})
    extra = config["connectors"]["mine"]["extra"]
    assert "codec_chunk_ramp" not in extra and extra["codec_left_context_frames"] == 72


def test_a_whole_file_is_left_as_it_is():
    text = deploy_text(talker={"devices": "${oc.env:CARD}"})
    assert served(text).config == document.parse(text, "my.yaml")


def test_what_the_loader_would_drop_is_still_reported():
    result = served("stages: [{stage_id: 0}]\nplatforms: {ascend: {stages: []}}\nenforce_eager: true")
    assert sorted(key for _, _, key in faults(result.findings)) == ["ascend", "enforce_eager"]


def test_flags_are_written_into_an_old_file_where_it_is_silent():
    text = legacy_text(talker={"max_model_len": None})
    result = served(text, 18, flags=Flags(by_stage={0: {"max_model_len": 2048, "enforce_eager": False}}))
    talker = result.config["stage_args"][0]["engine_args"]
    assert (talker["max_model_len"], talker["enforce_eager"]) == (2048, True)
    assert faults(result.findings) == [("ignored-flag", "warning", "enforce_eager")]


@pytest.mark.parametrize(
    ("text", "release", "model", "rule"),
    [
        (legacy_text(), 30, QWEN, "old-schema"),
        (deploy_text(), 18, QWEN, "new-schema"),
        ("pipeline: npu_tts_qwen3_tts", 24, QWEN, "our-release"),
        ("pipeline: npu_tts_voxcpm", 30, QWEN, "other-model"),
        ("pipeline: qwen3_tts_fused", 32, QWEN, "unknown-pipeline"),
        ("stages: [{stage_id: 1}]", 30, models.find("VoxCPM1.5"), "missing-model"),
        ("model_runner: v2", 30, QWEN, "gpu-runner"),
        (
            "stages: [{stage_id: 0, max_num_seqs: 250, hf_overrides: {cache_positions: 999999}}]",
            30,
            QWEN,
            "too-many-slots",
        ),
    ],
    ids=lambda value: "",
)
def test_errors(text, release, model, rule):
    assert (rule, "error") in [found[:2] for found in faults(served(text, release, model).findings)]


def test_no_file_gives_the_resolvers_config():
    for release in (16, 24, 30):
        assert served(None, release, profile="safe").config == omni.resolve(QWEN, A2, release, Overrides("safe")).config
