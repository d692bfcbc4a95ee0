"""The tokens that the language model can generate, and which of them are allowed at each step.

The reference implementation samples from all 166,000 tokens, and then extracts BiCodec's tokens from the decoded text.
We enforce the order of the kinds of token. So the host knows each step's kind without waiting for the device, and the
head is twelve times smaller.
"""

from collections.abc import Iterable
from itertools import count, takewhile
from pathlib import Path

import torch

from npu_tts.errors import InputError
from npu_tts.models.language import LanguageConfig
from npu_tts.models.spark_tts.config import Config
from npu_tts.models.spark_tts.prompt import KINDS, SPEECH, VOICE
from npu_tts.models.text import added_tokens

_ENDS = ("im_end", "endoftext", "end_semantic_token")  # the release ends with the first, and fine-tunes with any


class Choices:
    def __init__(self, folder: Path, language: LanguageConfig, config: Config) -> None:
        self._name = f"The tokenizer in {folder}"
        self._ids = {token[2:-2]: n for token, n in added_tokens(folder).items() if n < language.vocabulary}
        groups = {kind: self._kind(kind) for kind in KINDS}
        for kind, size in ((SPEECH, config.codes), (VOICE, config.voice_codes)):
            if len(groups[kind]) != size:
                raise InputError(f"{self._name} has {len(groups[kind]):,} {kind} tokens, and BiCodec has {size:,}.")
        ends = sorted({*language.stop_tokens, *(self._ids[name] for name in _ENDS if name in self._ids)})

        self.end = config.codes + 1  # the code of a frame after the speech
        rows = [(token, rule, code) for rule, kind in enumerate(KINDS) for code, token in enumerate(groups[kind])]
        rows += [(token, KINDS.index(SPEECH), self.end) for token in ends]
        self.tokens, rules, self.codes = torch.tensor(rows).T.contiguous()
        self.allowed = rules == torch.arange(len(KINDS))[:, None]
        self._choices = {row[0]: choice for choice, row in enumerate(rows)}

    def ids(self, tokens: Iterable[int | str]) -> list[int]:
        try:
            return [self._ids[token] if isinstance(token, str) else token for token in tokens]
        except KeyError as error:
            raise InputError(f"{self._name} lacks the token <|{error.args[0]}|>.") from None

    def among(self, ids: Iterable[int]) -> list[int]:
        return [self._choices[each] for each in ids if each in self._choices]

    def _kind(self, kind: str) -> list[int]:
        numbered = [*takewhile(self._ids.__contains__, (f"{kind}_{number}" for number in count()))]
        return self.ids(numbered or [kind])
