"""Turns a text as people write it into the text that the model reads."""

import re
from dataclasses import replace
from typing import NamedTuple

from npu_tts.engine.dictionary import Dictionary, open_dictionary
from npu_tts.engine.normalization import LANGUAGES, normalize, normalizer
from npu_tts.engine.sentences import sentences
from npu_tts.errors import InputError
from npu_tts.models import Frontend, Request
from npu_tts.models.interface import MAX_TEXT_CHARACTERS

_ELEMENTS = (
    "audio|break|emphasis|lang|lexicon|mark|phoneme|prosody|say-as|sub|voice|(?:amazon|google|mstts):[a-z-]{1,30}"
)
# A bare <break> or <emphasis> is not SSML yet, and a fine-tune may have been trained on it.
_SSML = re.compile(
    rf"</?speak>|<\?xml|<(?:speak|{_ELEMENTS})(?:\s{{0,9}}/>|\s{{1,99}}[\w:-]{{1,30}} ?=)|</(?:{_ELEMENTS})>", re.I
)
_CHINESE = re.compile("[\u4e00-\u9fff，。！？；：、￥]")
_OTHER_SCRIPT = re.compile("[\u0400-\u06ff\u0900-\u0e7f\u3041-\u30fa\uac00-\ud7af]")  # from Cyrillic to Hangul


class Sentence(NamedTuple):
    written: str
    spoken: str


def is_chinese(text: str) -> bool:
    return bool(_CHINESE.search(text))


def _refuse_ssml(frontend: Frontend, text: str) -> None:
    for tag in _SSML.finditer(text):
        if frontend.count_tokens(tag[0]) > 1:  # a single token is one of the model's own tags
            raise InputError(
                f"The text holds SSML ({tag[0]!r} at character {tag.start() + 1}), which would be read aloud. "
                "Send plain text. Use speed for the pace, and a dictionary for a pronunciation."
            )


def _number_language(frontend: Frontend, request: Request, after_chinese: bool) -> str | None:
    """The language in which numbers are spelt out, or None if they are left to the model."""
    if not (getattr(frontend, "normalizes", False) if request.normalize is None else request.normalize):
        return None
    language = (request.language or getattr(frontend, "language", None) or "auto").lower()
    if language == "auto" and not _OTHER_SCRIPT.search(request.text):
        language = "chinese" if after_chinese or is_chinese(request.text) else "english"
    if language in LANGUAGES:
        normalizer(LANGUAGES[language])  # a missing extra is reported now, and not at the first number
    elif request.normalize:
        found = "this text is in another script" if language == "auto" else f"the language is {language.title()}"
        raise InputError(f"normalize knows Chinese and English, and {found}. Leave normalize out.")
    return LANGUAGES.get(language)


def _spoken(text: str, dictionary: Dictionary, language: str | None) -> str:
    """A replacement is not normalised, so it may hold pinyin with its tones."""
    return "".join((normalize(rest, language) if language else rest) + word for rest, word in dictionary.split(text))


def rewrite(frontend: Frontend, request: Request, after_chinese: bool = False) -> tuple[Request, list[Sentence]]:
    """The request for the frontend, and its sentences. `after_chinese` tells of the text before this one."""
    _refuse_ssml(frontend, request.text)
    dictionary, language = open_dictionary(request.dictionary), _number_language(frontend, request, after_chinese)
    written: list[str] = []
    for sentence in sentences(request.text):
        written.append(written.pop() + sentence if written and dictionary.may_continue(written[-1]) else sentence)
    script, length = [], 0
    for sentence in written:
        script.append(Sentence(sentence, _spoken(sentence, dictionary, language)))
        if (length := length + len(script[-1].spoken)) > MAX_TEXT_CHARACTERS:
            raise InputError(
                f"With its numbers spelt out and its words replaced, the text has over {MAX_TEXT_CHARACTERS:,} "
                "characters. Split it."
            )
    transcript = request.ref_text
    if transcript and language and not _OTHER_SCRIPT.search(transcript):
        transcript = normalize(transcript, "zh" if is_chinese(transcript) else "en")
    text = "".join(sentence.spoken for sentence in script)
    return replace(request, text=text, ref_text=transcript, normalize=False, dictionary=None), script
