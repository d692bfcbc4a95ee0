"""The classes that the engine builds for Piper."""

from npu_tts.models.interface import Family
from npu_tts.models.piper import PORT
from npu_tts.models.piper.blank import write_configs
from npu_tts.models.piper.decoder import PiperDecoder
from npu_tts.models.piper.frontend import OPTIONS, PiperFrontend, PiperPrompt

FAMILY = Family(
    name=PORT.name,
    title=PORT.title,
    frontend=PiperFrontend,
    decoder=PiperDecoder,
    prompt=PiperPrompt,
    request_options=OPTIONS,
    write_configs=write_configs,
)
