"""VoxCPM 0.5B, 1.5 and 2: two language models steer a flow solver, whose patches of latents a VAE turns into sound."""

from npu_tts.models.interface import Family
from npu_tts.models.voxcpm.config import recognises
from npu_tts.models.voxcpm.decoder import VoxDecoder
from npu_tts.models.voxcpm.frontend import VoxFrontend, VoxPrompt
from npu_tts.models.voxcpm.releases import RELEASES
from npu_tts.models.voxcpm.synthetic import write_checkpoint

FAMILY = Family(
    name="voxcpm",
    title="VoxCPM",
    recognises=recognises,
    frontend=VoxFrontend,
    decoder=VoxDecoder,
    decoder_options=("flow_steps",),
    prompt=VoxPrompt,
    releases=RELEASES,
    synthesise_checkpoint=write_checkpoint,
)
