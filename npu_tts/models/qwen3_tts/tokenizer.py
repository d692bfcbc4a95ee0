"""Qwen2's byte-level BPE, from the two files that the releases ship."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from npu_tts.errors import InputError
from npu_tts.models.checkpoint import read_json, require

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer(folder: Path) -> Tokenizer:
    """It knows no special tokens, so a chat marker in the user's text stays text."""
    vocab, path = read_json(folder / "vocab.json"), require(folder / "merges.txt")
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
        tokenizer = Tokenizer(models.BPE(vocab, merges))
    except Exception as error:  # the Rust library raises the base class
        raise InputError(f"{path} does not fit its vocab.json, or is damaged: {error}") from None
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer
