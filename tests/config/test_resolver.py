import math
from dataclasses import replace

import pytest
import yaml

from npu_tts.config import document, models, omni, stock_pipelines
from npu_tts.config.omni import Overrides, chunks, memory
from npu_tts.config.resolution import PROFILES
from npu_tts.errors import InputError
from npu_tts.models.qwen3_tts import config as qwen_config
from npu_tts.models.qwen3_tts import releases as qwen_releases
from npu_tts.models.qwen3_tts import tensors as qwen_tensors
from npu_tts.models.voxcpm import config as vox_config
from npu_tts.models.voxcpm import releases as vox_releases
from npu_tts.models.voxcpm import tensors as vox_tensors
from npu_tts.platform import chips, hardware, releases
from tests.config.samples import A2, QWEN, VOXCPM2, faults, shipped_config

WITH_STOCK = [model for model in models.every_model() if model.stock_pipeline]
BIG = models.find("Qwen3-TTS-12Hz-1.7B-Base")
VOXCPM15 = models.find("VoxCPM1.5")


@pytest.mark.parametrize("chip", [*chips.names(), "910B4", "Ascend910B", "310B4"])
@pytest.mark.parametrize("model", [QWEN, BIG, VOXCPM15, VOXCPM2], ids=lambda model: model.name)
@pytest.mark.heavy
def test_whatever_it_writes_lints_clean(model, chip):
    cards = hardware.named(chip).with_free(24) if chip == "310B4" else hardware.named(chip)
    for release in releases.KNOWN:
        for profile, devices in zip(PROFILES, [(0,), (0, 1, 2), (5,)], strict=True):
            if release not in (*model.kind.stock_releases, *releases.WITH_OUR_PIPELINE):
                with pytest.raises(InputError, match="lack"):
                    omni.resolve(model, cards, release)
                continue
            resolution = omni.resolve(model, cards, release, Overrides(profile, devices))
            file = document.parse(resolution.yaml, "resolved")
            assert file == resolution.config
            assert faults(omni.lint(file, model, cards, release)) == [], (release, profile)


@pytest.mark.parametrize(
    ("model", "chip", "release", "profile", "pipeline", "said"),
    [
        (QWEN, "910B", 30, "latency", "ours", ""),
        (QWEN, "310P", 30, "throughput", "ours", ""),
        (QWEN, "A3", 30, "safe", "stock", ""),
        (QWEN, "910B", 24, "latency", "stock", "This is the stock pipeline"),
        (QWEN, "310P", 18, "latency", "stock", "may not start"),
        (QWEN, "310B4", 30, "latency", "ours", "plain path"),
        (VOXCPM15, "910B", 30, "safe", "ours", "eager and unfused"),
        (VOXCPM2, "310P", 30, "safe", "ours", "eager and unfused"),
    ],
)
def test_which_pipeline(model, chip, release, profile, pipeline, said):
    resolution = omni.resolve(model, hardware.named(chip), release, Overrides(profile))
    assert resolution.pipeline == pipeline
    assert said in " ".join(resolution.notes) and bool(said) == bool(resolution.notes)
    if pipeline == "ours":
        engine_options = resolution.config["stages"][0]["hf_overrides"]
        assert engine_options.get("graphs", True) is engine_options.get("fused", True) is (not said)
        assert resolution.config["dtype"] == ("float16" if chip.startswith("310") else "bfloat16")


def test_slots_follow_the_free_memory():
    def slots(free):
        (stage,) = omni.resolve(BIG, A2.with_free(free), 30, Overrides("throughput")).config["stages"]
        weights_and_cache = BIG.parameters * 2 + max(4096, 512 * stage["max_num_seqs"]) * 112 * 1024
        assert weights_and_cache / 2**30 + 2 < stage["gpu_memory_utilization"] * 64 <= free - 6.4
        return stage["max_num_seqs"]

    assert [slots(free) for free in (64, 40, 23, 14)] == [256, 256, 16, 1]
    with pytest.raises(InputError, match=r"needs 6\.8 GiB for one stream.*Device 0 has 9\.0 of 64 GiB free"):
        slots(9)


def test_the_dry_run_gets_few_slots_and_says_why():
    resolution = omni.resolve(QWEN, replace(A2, simulated=True), 30)
    assert resolution.config["stages"][0]["max_num_seqs"] == 16 and "A card gets up to 256" in resolution.yaml


def test_devices_get_replicas_sized_for_the_fullest():
    cards = replace(A2, free_gib=(64, 64, 15, 64))
    (stage,) = omni.resolve(QWEN, cards, 30, Overrides(devices=(1, 2, 3))).config["stages"]
    assert (stage["devices"], stage["num_replicas"], stage["max_num_seqs"]) == ("1,2,3", 3, 8)
    with pytest.raises(InputError, match="no device 4"):
        omni.resolve(QWEN, cards, 30, Overrides(devices=(4,)))
    older = omni.resolve(QWEN, A2, 18, Overrides(devices=(2, 3, 4)))
    assert [stage["runtime"] for stage in older.config["stage_args"]] == [{"devices": "2"}, {"devices": "3"}]
    assert "only two devices" in older.notes[-1]


@pytest.mark.parametrize("release", [16, 22, 26, 28, 32])
def test_playback_has_no_gap_at_the_planned_pace(release):
    config = omni.resolve(QWEN, A2, release, Overrides("safe")).config
    _, sizes = chunks.schedule(config.get("runtime", config)["connectors"]["codes"]["extra"], release)
    clock, plays_until = 0.0, None
    for frames in [*sizes, 25, 25]:
        clock += frames * chunks.PLANNED_RTF
        assert plays_until is None or clock <= plays_until
        plays_until = (plays_until or clock) + frames
    assert sizes[0] == 4 or release < 28


def test_a_reason_for_each_choice():
    resolution = omni.resolve(QWEN, A2, 30, served_as="my model\nstages: []")
    reasons = {choice["key"]: choice["reason"] for choice in resolution.choices}
    assert "14.0 for KV cache" in reasons["stages[0].gpu_memory_utilization"]
    assert {"pipeline", "dtype", "stages[0].max_num_seqs", "stages[0].enforce_eager"} < reasons.keys()
    assert yaml.safe_load(resolution.yaml) == resolution.config


@pytest.mark.parametrize("model", [BIG, VOXCPM2], ids=lambda model: model.name)
@pytest.mark.parametrize("chip", ["910B4", "310P"])
def test_the_shipped_files_are_the_resolvers(model, chip):
    """For the largest model and the smallest card that each is for. `config resolve MODEL --chip CHIP` rewrites one."""
    cards = hardware.named(chip)
    assert shipped_config(model.port.name, cards.chip).read_text() == omni.resolve(model, cards, 30).yaml


@pytest.mark.parametrize("model", WITH_STOCK, ids=lambda model: model.name)
def test_the_table_holds_the_models_real_sizes(model):
    if model.kind is stock_pipelines.QWEN3_TTS:
        files = qwen_releases.config_files(model.name, "real")
        raw, config = files["config.json"], qwen_config.parse(*list(files.values())[:3])
        tensors = qwen_tensors.model_tensors(config), qwen_tensors.codec_tensors(config.codec)
        stacks, rate = [config.talker], 24000 / files["speech_tokenizer/config.json"]["decode_upsample_rate"]
    else:
        config = vox_config.parse(raw := vox_releases.config_file(model.name, "real"))
        tensors = vox_tensors.model_tensors(config), vox_tensors.vae_tensors(config.vae)
        vae = raw.get("audio_vae_config", {"sample_rate": 16000, "encoder_rates": [2, 5, 8, 8]})
        stacks, rate = (
            [config.base, config.residual],
            vae["sample_rate"] / math.prod(vae["encoder_rates"]) / raw["patch_size"],
        )
    assert models.described({"config.json": raw}.get) == model
    assert [sum(map(math.prod, part.values())) for part in tensors] == [model.parameters, model.vocoder_parameters]
    assert sum(2 * stack.layers * stack.kv_heads * stack.head_dim for stack in stacks) == model.kv_values
    assert rate == model.frame_rate
    assert memory.ours(model, "float32", 1, 4096, 8)[0].cache == 4096 * model.kv_values * 4 / 2**30
