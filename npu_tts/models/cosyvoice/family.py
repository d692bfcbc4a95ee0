"""The classes that the engine builds for CosyVoice."""

from pathlib import Path

from npu_tts.models import language
from npu_tts.models.cosyvoice import PORT, RELEASES, layout, tensors
from npu_tts.models.cosyvoice.config import read_config
from npu_tts.models.cosyvoice.decoder import CosyDecoder
from npu_tts.models.cosyvoice.frontend import OPTIONS, CosyFrontend
from npu_tts.models.cosyvoice.prompt import CosyPrompt
from npu_tts.models.cosyvoice.synthetic import write_checkpoint, write_configs
from npu_tts.models.cosyvoice.voices import saved_voices
from npu_tts.models.interface import Family


def check_tensors(folder: Path) -> None:
    config, qwen = read_config(folder), language.read_config(folder / layout.LANGUAGE)
    tensors.open_llm(folder, config, qwen)
    tensors.open_flow(folder, config)
    tensors.open_hift(folder, config)
    saved_voices(folder, config, qwen.vocabulary)


FAMILY = Family(
    name=PORT.name,
    title=PORT.title,
    frontend=CosyFrontend,
    decoder=CosyDecoder,
    decoder_options=("flow_steps",),
    prompt=CosyPrompt,
    request_options=OPTIONS,
    streaming_options={"causal": True},
    releases={release.name: f"cosyvoice{version}" for version, release in RELEASES.items()},
    synthesise_checkpoint=write_checkpoint,
    write_configs=write_configs,
)
