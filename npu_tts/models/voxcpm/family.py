"""The classes that the engine builds for VoxCPM."""

from pathlib import Path

from npu_tts.models.interface import Family
from npu_tts.models.voxcpm import PORT, tensors
from npu_tts.models.voxcpm.decoder import VoxDecoder
from npu_tts.models.voxcpm.frontend import VoxFrontend, VoxPrompt
from npu_tts.models.voxcpm.releases import RELEASES
from npu_tts.models.voxcpm.synthetic import write_checkpoint, write_configs


def check_tensors(folder: Path) -> None:
    tensors.open_model(folder, VoxFrontend(folder).config)


FAMILY = Family(
    name=PORT.name,
    title=PORT.title,
    frontend=VoxFrontend,
    decoder=VoxDecoder,
    decoder_options=("flow_steps", "lora"),
    prompt=VoxPrompt,
    releases=RELEASES,
    synthesise_checkpoint=write_checkpoint,
    write_configs=write_configs,
)
