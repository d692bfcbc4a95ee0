"""Loads tokenizers so that a chat marker in a user's text, such as <|im_end|>, stays plain text."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from npu_tts.errors import InputError
from npu_tts.models.checkpoint import parsing
from npu_tts.platform.model_files import read_json, require
from npu_tts.platform.text import decode

_MARKER = re.compile(r"<\|.*\|>")
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer(path: Path) -> Tokenizer:
    """Read a tokenizer.json."""
    text = decode(require(path).read_bytes(), path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the Rust library raises the base class
        raise InputError(f"{path} is not a tokenizer: {error}") from None
    added = tokenizer.get_added_tokens_decoder().values()  # a file may leave some markers without the special flag
    tokenizer.add_special_tokens([token.content for token in added if _MARKER.fullmatch(token.content)])
    tokenizer.encode_special_tokens = True
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def added_tokens(folder: Path) -> dict[str, int]:
    """Read the added tokens from each file that lists them. transformers 5 saves only tokenizer.json."""

    def read(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    with parsing(folder):
        fast = {token["content"]: token["id"] for token in read("tokenizer.json").get("added_tokens", ())}
        listed = read("tokenizer_config.json").get("added_tokens_decoder", {}).items()
        every = read("added_tokens.json") | fast | {token["content"]: number for number, token in listed}
        return {content: int(number) for content, number in every.items()}


def read_qwen2_tokenizer(folder: Path, words: Mapping[str, int]) -> Tokenizer:
    """Read byte-level BPE from vocab.json and merges.txt, or else from tokenizer.json.

    `words` are the only added tokens that it gets.
    """
    path, fast = folder / "merges.txt", folder / "tokenizer.json"
    if fast.exists() and not (path.exists() and (folder / "vocab.json").exists()):
        with parsing(folder):
            path, model = fast, read_json(fast)["model"]
            vocab, lines = model["vocab"], model["merges"]
    else:
        vocab, text = read_json(folder / "vocab.json"), decode(require(path).read_bytes(), path)
        lines = [line for line in re.split("[\r\n]+", text) if line and not line.startswith("#version")]
    try:
        merges = [tuple(line.split(" ") if isinstance(line, str) else line) for line in lines]
        tokenizer = Tokenizer(models.BPE(vocab | dict(words), merges))
    except Exception as error:  # the Rust library raises the base class
        raise InputError(f"{path} does not fit its vocab.json, or is damaged: {error}") from None
    tokenizer.add_tokens([*words])
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer
