"""Qwen3-TTS 12Hz: a talker picks each frame's first code, a predictor the other 15, and a codec makes the sound."""

from npu_tts.models.interface import Family
from npu_tts.models.qwen3_tts.config import recognises
from npu_tts.models.qwen3_tts.decoder import Qwen3Decoder
from npu_tts.models.qwen3_tts.frontend import Qwen3Frontend
from npu_tts.models.qwen3_tts.prompt import Qwen3Prompt
from npu_tts.models.qwen3_tts.releases import RELEASES
from npu_tts.models.qwen3_tts.synthetic import write_checkpoint

FAMILY = Family(
    name="qwen3_tts",
    title="Qwen3-TTS 12Hz",
    recognises=recognises,
    frontend=Qwen3Frontend,
    decoder=Qwen3Decoder,
    decoder_options=(),
    prompt=Qwen3Prompt,
    releases={name: release.alias for name, release in RELEASES.items()},
    synthesise_checkpoint=write_checkpoint,
)
