"""Speaks a text while it is still being written. The Python API and the server's WebSocket both use these classes.

The text is cut into pieces, and each piece is a job of its own. So an utterance holds no slot while it waits for text.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from npu_tts.engine.dictionary import Dictionary
from npu_tts.engine.parts import Opening, PromptSequence, plan
from npu_tts.engine.rewriting import is_chinese
from npu_tts.engine.sentences import CLOSERS, Cutter, ends_before
from npu_tts.errors import InputError
from npu_tts.models import Frontend, Request

# Lengths are in bytes of UTF-8, because a Chinese character takes about as long to say as three letters.
_LONG_CLAUSE = 120  # from this length on, a piece ends with its clause even if the sentence goes on
_LONGEST = 400  # a piece with no punctuation is cut when it reaches this
_STOPS, _PAUSES = "。！？｡!?\n", ",，;；：…"
_IN_NUMBERS = ",，：。"  # after a digit, only the next character shows whether the number has ended
_CLOSING = re.compile(rf"(?:[{CLOSERS}!?。！？｡…,，;；]|\.(?!\d))*")
_OPEN_TAG = re.compile(r"(?:<[^\s<>][^<>]{0,80}|\[[^\[\]]{0,80}|\{[^{}]{0,80})\Z")
_ADDRESS = re.compile(r"(?:://|www\.)[!-~]{0,200}\Z")


class Piece(NamedTuple):
    text: str  # it is blank only if the utterance ends with nothing to speak
    ends_sentence: bool
    closing: str = ""  # marks that belong to the piece before this one, and came after that had been spoken


class PieceCutter:
    """Where it cuts depends only on the text, and not on how that arrives. So a seed gives the same speech again.

    The first piece ends with the first clause. A later one ends with its sentence, or with a clause once it is as
    long as all the text before it: the listener has that much to hear meanwhile. `clauses=False` waits for sentences.
    """

    def __init__(self, dictionary: Dictionary, clauses: bool = True) -> None:
        self._dictionary, self._clauses = dictionary, clauses
        self._text, self._spoken = "", 0

    def feed(self, text: str) -> Iterator[Piece]:
        if not isinstance(text, str):
            raise InputError(f"Each piece of the text must be a string, not {type(text).__name__}.")
        for character in text:
            yield from self._cut(*self._ends_before(character))
            self._text += character
            if not (character in _IN_NUMBERS and self._text[-2:-1].isdigit()):
                yield from self._cut(character in _STOPS, character in _PAUSES)
            if len(self._text) > _LONGEST // 4 and _size(self._text) >= _LONGEST:
                yield from self._cut_anywhere()

    def finish(self) -> Iterator[Piece]:
        if any(map(str.isalnum, self._text)):
            yield self._take(len(self._text), True)
        elif self._text.strip():
            yield Piece("", True, self._text.rstrip())

    def _ends_before(self, following: str) -> tuple[bool, bool]:
        """Whether a sentence, and whether a clause, has ended with a mark that was in doubt until now."""
        text = self._text
        if following.isspace():  # a digit is the next character that would leave the most doubt, as in "No. 5"
            sentence = ends_before(text + following, "1")
        else:
            sentence = not re.match(f"[.{CLOSERS}]", following) and ends_before(text, following)
        in_doubt = text[-2:-1].isdigit() and text[-1] in _IN_NUMBERS and not following.isdigit()
        return sentence, in_doubt or (text.endswith(":") and following.isspace())

    def _cut(self, sentence: bool, clause: bool) -> Iterator[Piece]:
        text = self._text
        if not (sentence or (clause and self._clauses and _size(text) >= min(self._spoken, _LONG_CLAUSE))):
            return
        inside = _OPEN_TAG.search(text) or self._dictionary.may_continue(text)
        if any(map(str.isalnum, text)) and not inside and not (text[-1] in "!?,;" and _ADDRESS.search(text)):
            yield self._take(len(text), sentence)

    def _cut_anywhere(self) -> Iterator[Piece]:
        start = Cutter(self._text, _size).take(_LONGEST * 3 // 4)
        piece = self._take(len(start), False)
        if any(map(str.isalnum, start)):
            yield piece

    def _take(self, length: int, ends_sentence: bool) -> Piece:
        text, self._text = self._text[:length], self._text[length:]
        closing = match[0] if self._spoken and (match := _CLOSING.match(text)) else ""
        self._spoken += _size(text)
        return Piece(text[len(closing) :], ends_sentence, closing)


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


class Utterance:
    """Plans each piece so that it is spoken in the voice of the first. Call `plan` and `spoken` in turn."""

    def __init__(self) -> None:
        self._opening = Opening()
        self._seed: int | None = None  # of the next pass

    def plan(self, frontend: Frontend, request: Request, capacity: int) -> PromptSequence:
        seed = request.draw_seed() if self._seed is None else self._seed
        self._opening = replace(self._opening, chinese=self._opening.chinese or is_chinese(request.text))
        sequence = plan(frontend, replace(request, seed=seed), capacity, self._opening)
        self._seed = seed + len(sequence.prompts)
        return sequence

    def spoken(self, sequence: PromptSequence, first_pass: np.ndarray | None) -> None:
        """`first_pass` holds that pass's latents, if the sequence asked for them."""
        opening = self._opening
        if first_pass is not None and sequence.adds_to_opening:
            latents = first_pass if opening.latents is None else np.concatenate([opening.latents, first_pass])
            opening = replace(opening, text=opening.text + sequence.adds_to_opening, latents=latents)
        # An opening is one stretch of speech, so it cannot grow after a pass that was left out of it.
        self._opening = replace(opening, complete=len(sequence.prompts) > 1 or not sequence.adds_to_opening)
