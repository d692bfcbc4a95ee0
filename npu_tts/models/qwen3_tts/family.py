"""The classes that the engine builds for Qwen3-TTS."""

from pathlib import Path

from npu_tts.models.interface import Family
from npu_tts.models.qwen3_tts import PORT, tensors
from npu_tts.models.qwen3_tts.config import read_config
from npu_tts.models.qwen3_tts.decoder import Qwen3Decoder
from npu_tts.models.qwen3_tts.frontend import Qwen3Frontend, read_tokenizer
from npu_tts.models.qwen3_tts.prompt import Qwen3Prompt
from npu_tts.models.qwen3_tts.releases import RELEASES
from npu_tts.models.qwen3_tts.synthetic import write_checkpoint, write_configs


def check_tensors(folder: Path) -> None:
    config = read_config(folder)
    read_tokenizer(folder, config)
    tensors.open_model(folder, config)
    tensors.open_talker(folder, config, None)
    tensors.open_codec(folder, config)


FAMILY = Family(
    name=PORT.name,
    title=PORT.title,
    frontend=Qwen3Frontend,
    decoder=Qwen3Decoder,
    decoder_options=("lora",),
    long_prompt_options={"whole_text": True},  # otherwise the text is fed frame by frame
    prompt=Qwen3Prompt,
    releases=RELEASES,
    synthesise_checkpoint=write_checkpoint,
    write_configs=write_configs,
)
