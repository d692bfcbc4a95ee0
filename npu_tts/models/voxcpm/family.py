"""The parts that the engine builds."""

from npu_tts.models.interface import Family
from npu_tts.models.voxcpm import PORT
from npu_tts.models.voxcpm.decoder import VoxDecoder
from npu_tts.models.voxcpm.frontend import VoxFrontend, VoxPrompt
from npu_tts.models.voxcpm.releases import RELEASES
from npu_tts.models.voxcpm.synthetic import write_checkpoint

FAMILY = Family(
    name=PORT.name,
    title=PORT.title,
    frontend=VoxFrontend,
    decoder=VoxDecoder,
    decoder_options=("flow_steps",),
    prompt=VoxPrompt,
    releases=RELEASES,
    synthesise_checkpoint=write_checkpoint,
)
