"""VoxCPM 0.5B, 1.5 and 2: two language models condition a flow solver, and a VAE turns its latents into audio.

This file registers the port, so it imports no torch.
"""

from functools import partial
from pathlib import Path

from npu_tts.config.ports import Port, Reader, Release
from npu_tts.platform.model_files import WEIGHT_FILES

VAE_FILES = ("audiovae.safetensors", "audiovae.pth")
_FILES = ("config.json",), ("tokenizer.json",), WEIGHT_FILES, VAE_FILES
_release = partial(Release, files=_FILES, clones=True)
# A test compares these sizes with the model's tensor lists.
_SMALL = _release("openbmb/VoxCPM-0.5B", 652_287_296, 75_355_202, 7_680, 12.5, stock_pipeline="voxcpm")
_MIDDLE = _release("openbmb/VoxCPM1.5", 801_729_856, 86_483_330, 8_192, 6.25, stock_pipeline="voxcpm")
_SECOND = _release("openbmb/VoxCPM2", 2_290_004_544, 94_213_957, 18_432, 6.25, stock_pipeline="voxcpm2")


def _describes(read: Reader) -> Release | None:
    config = read("config.json") or {}
    first = _SMALL if config.get("patch_size", 2) == 2 else _MIDDLE
    unnamed = "voxcpm" if config.keys() >= {"lm_config", "encoder_config", "dit_config"} else None  # as `voxcpm` does
    return {"voxcpm": first, "voxcpm2": _SECOND}.get(str(config.get("architecture", unnamed)).lower())


PORT = Port(
    name="voxcpm",
    title="VoxCPM",
    family="npu_tts.models.voxcpm.family:FAMILY",
    adapter="npu_tts.models.voxcpm.adapter:VoxCPMAdapter",
    releases=(_SMALL, _MIDDLE, _SECOND),
    describes=_describes,
    check_tensors="npu_tts.models.voxcpm.family:check_tensors",
    options={"flow_steps": range(2, 101), "lora": Path},
    architecture="VoxCPM2TalkerForConditionalGeneration",  # its config class reads the earlier releases too
)
