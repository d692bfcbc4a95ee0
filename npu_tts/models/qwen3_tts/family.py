"""The parts that the engine builds."""

from npu_tts.models.interface import Family
from npu_tts.models.qwen3_tts import PORT
from npu_tts.models.qwen3_tts.decoder import Qwen3Decoder
from npu_tts.models.qwen3_tts.frontend import Qwen3Frontend
from npu_tts.models.qwen3_tts.prompt import Qwen3Prompt
from npu_tts.models.qwen3_tts.releases import RELEASES
from npu_tts.models.qwen3_tts.synthetic import write_checkpoint

FAMILY = Family(
    name=PORT.name,
    title=PORT.title,
    frontend=Qwen3Frontend,
    decoder=Qwen3Decoder,
    long_prompt_options={"whole_text": True},  # otherwise the text is fed frame by frame
    prompt=Qwen3Prompt,
    releases={name: release.alias for name, release in RELEASES.items()},
    synthesise_checkpoint=write_checkpoint,
)
