"""A tokenizer for users' text."""

import re
from pathlib import Path

from tokenizers import Tokenizer

from npu_tts.errors import InputError
from npu_tts.models.checkpoint import require

_MARKER = re.compile(r"<\|.*\|>")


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
