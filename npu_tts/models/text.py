"""A tokenizer for users' text."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from npu_tts.errors import InputError
from npu_tts.models.checkpoint import parsing, read_json, require

_MARKER = re.compile(r"<\|.*\|>")
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer(path: Path) -> Tokenizer:
    """From a tokenizer.json. A marker such as <|im_end|> in the text stays text."""
    require(path)
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the Rust library raises the base class
        raise InputError(f"{path} is not a tokenizer: {error}") from None
    added = tokenizer.get_added_tokens_decoder().values()  # a file need not call each marker special
    tokenizer.add_special_tokens([token.content for token in added if _MARKER.fullmatch(token.content)])
    tokenizer.encode_special_tokens = True
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def added_tokens(folder: Path) -> dict[str, int]:
    """From whichever files list them. transformers 4 saves all three, and 5 only tokenizer.json."""

    def read(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    with parsing(folder):
        fast = {token["content"]: token["id"] for token in read("tokenizer.json").get("added_tokens", ())}
        listed = read("tokenizer_config.json").get("added_tokens_decoder", {}).items()
        every = read("added_tokens.json") | fast | {token["content"]: number for number, token in listed}
        return {content: int(number) for content, number in every.items()}


def read_qwen2_tokenizer(folder: Path, words: Mapping[str, int]) -> Tokenizer:
    """Byte-level BPE, from vocab.json and merges.txt or else from tokenizer.json.

    Of the added tokens it knows only `words`, so a chat marker in the user's text stays text.
    """
    path, fast = folder / "merges.txt", folder / "tokenizer.json"
    if fast.exists() and not (path.exists() and (folder / "vocab.json").exists()):
        with parsing(folder):
            path, model = fast, read_json(fast)["model"]
            vocab, lines = model["vocab"], model["merges"]
    else:
        vocab, lines = read_json(folder / "vocab.json"), None
        require(path)
    try:
        if lines is None:
            lines = [line for line in path.read_text("utf-8-sig").split("\n") if line and line[:8] != "#version"]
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
