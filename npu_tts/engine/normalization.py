"""Spells out numbers, dates, money and units in Chinese and English, with WeTextProcessing's grammars."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from npu_tts.engine.sentences import Cutter
from npu_tts.errors import InputError

LANGUAGES = {"chinese": "zh", "english": "en"}
_LONGEST = 200  # characters in one call, during which the library holds the interpreter's lock
_DIGIT = re.compile(r"\d")
# The library must not see a model's own tags: <|zh|>, <strong>, [AA1], {ni3}, [[ phonemes ]]. It would also put a
# backslash before a quotation mark or a backslash, and drop a line end.
_KEPT = re.compile(
    r"(<[/|]?[a-zA-Z][^<>\s]{0,60}>|\[\[[^\[\]]{1,200}\]\]|\[[a-zA-Z\xe0-\u01dc][^\[\]\s]{0,60}\]|\{[a-zA-Z][^{}]{0,200}\}"
    r'|["\\\n\r]|[\x00-\x08\x0e-\x1f])'
)
_CLAUSE = re.compile(r"(?<=[。！？；])|(?<=，)(?!\d{3})|(?<=[;!?] )")
# The English grammar has no reading for a digit beside some symbols, as in **5**. It is then given less at a time.
_SMALLER = (re.compile(r"[a-zA-Z0-9 .,:/%$€£¥°℃'-]+"), re.compile("[0-9]{1,12}"))
_CODE = "验证码|校验码|取件码|密码|订单号|单号|工号|编号|卡号|账号|邮编"
_COINS = {"$": "cents", "€": "cents", "£": "pence"}
_NUMBER_WORDS = (
    "a|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]{3,5}teen|[a-z]{3,5}ty|hundred|oh|zero"
)


def _digit_by_digit(match: re.Match[str]) -> str:
    return match[1] + "".join("零幺二三四五六七八九"[int(digit)] for digit in match[2])


def _with_coins(match: re.Match[str]) -> str:
    sign, whole, coins = match[1], match[2], int(match[3])
    small = f"{coins} {_COINS[sign]}" if coins != 1 else "1 penny" if sign == "£" else "1 cent"
    return sign + whole if not coins else f"{sign}{whole} and {small}" if whole != "0" else small


Repair = tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]
# What wetext 0.1.8 gets wrong, each with its example. These are applied before it runs...
_BEFORE: dict[str, list[Repair]] = {
    "zh": [
        # ¥1,234.50 would become 一元,两百三十四点五零.
        (
            re.compile(r"([$€£¥￥-] ?\d{1,3})((?:[,，]\d{3}){1,5})(?!\d)"),
            lambda match: match[1] + "".join(filter(str.isdecimal, match[2])),
        ),
        (re.compile(r"(?<=[a-zA-Z])-(?=\d)"), " "),  # COVID-19 would get a minus
        (re.compile(r"(?<![\d.第/:~-])2(?=[次位天周张件笔])"), "两"),  # 2次 would become 二次
        # 验证码4829 and A1234567 would be read as amounts.
        (re.compile(rf"((?:{_CODE})[是为:： ]{{0,3}}[a-zA-Z]{{0,8}})(\d{{3,32}})(?![\d个位元])"), _digit_by_digit),
        (re.compile(r"([A-Z])(\d{5,32})(?![\d.元])"), _digit_by_digit),
    ],
    "en": [  # $12.05 would become twelve point oh five dollars
        (re.compile(r"([$€£])(\d[\d,]{0,20})\.(\d\d)(?!\w| (?:thousand|[mb]illion|trillion))"), _with_coins),
    ],
}
# ...and these afterwards.
_AFTER: dict[str, list[Repair]] = {
    "zh": [
        (re.compile("(?<=月)两(?=[日号])"), "二"),  # 2月2日
        (re.compile("(?<=[午晨])二(?=点)"), "两"),  # 下午2点
    ],
    "en": [],
}
_THOUSAND = re.compile(rf"\b((?:{_NUMBER_WORDS}) )?thousand\b")  # 1,234 comes back with no "one"


@functools.cache
def normalizer(language: str) -> Any:
    try:
        from wetext import Normalizer
    except ImportError as error:
        raise InputError(
            f"Text normalisation needs the `normalize` extra ({error}). Install it with: "
            'pip install "npu-tts[normalize]". Or switch it off with normalize=False or --no-normalize.'
        ) from None
    return Normalizer(lang=language, operator="tn")


def _repaired(text: str, repairs: list[Repair]) -> str:
    for pattern, replacement in repairs:
        text = pattern.sub(replacement, text)
    return text


def _spelt(text: str, language: str, smaller: Sequence[re.Pattern[str]] = _SMALLER) -> str:
    """A text with no digit stays as it is: the model reads it better than a grammar does."""
    if not _DIGIT.search(text):
        return text
    try:
        words = _repaired(normalizer(language).normalize(_repaired(text.strip(), _BEFORE[language])), _AFTER[language])
    except AssertionError:  # this is how the library says that it found no reading
        return smaller[0].sub(lambda part: _spelt(part[0], language, smaller[1:]), text) if smaller else text
    if language == "en" and "thousand" not in text:
        words = _THOUSAND.sub(lambda match: f"{match[1] or 'one '}thousand", words)
    return text.replace(text.strip(), words or text.strip(), 1)


def normalize(text: str, language: str) -> str:
    """`language` is zh or en."""
    spoken = []
    for index, stretch in enumerate(_KEPT.split(text)):
        if index % 2 or not _DIGIT.search(stretch):
            spoken.append(stretch)
            continue
        for clause in _CLAUSE.split(stretch):
            cutter = Cutter(clause, len)
            while cutter:
                spoken.append(_spelt(cutter.take(_LONGEST), language))
    return "".join(spoken)
