"""Qwen2's tokenizer, with any tags that a fine-tune has added to it."""

from pathlib import Path

from tokenizers import Tokenizer

from npu_tts.errors import InputError
from npu_tts.models.qwen3_tts.config import Config
from npu_tts.models.text import added_tokens, read_qwen2_tokenizer

_LAST_MARKER = 151_675  # the releases' own added tokens end here, and stay text


def read_tokenizer(folder: Path, config: Config) -> Tokenizer:
    tags = {tag: number for tag, number in added_tokens(folder).items() if number > _LAST_MARKER}
    if beyond := [tag for tag, number in tags.items() if number >= config.text_vocab]:
        raise InputError(f"The tokenizer in {folder} adds {beyond[0]}, for which the model has no embedding.")
    return read_qwen2_tokenizer(folder, tags)
