"""Where a text may be cut, in Chinese and English. Only offsets are worked out, so no character can be lost."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator

_HAN = "\u3400-\u9fff"
CLOSERS = "\"'”’»)\\]）】》」』"
_STOP = re.compile(rf"(?P<marks>[.!?…。！？｡]+)[{CLOSERS}]*(?P<gap>\s*)")
_PARAGRAPH = re.compile(r"\n[^\S\n]*\n\s*|\u2029\s*")
_CLAUSE = re.compile(rf"(?:[,;:](?![0-9/])|[，；、—–\n]|：(?![0-9]))+[{CLOSERS}]*\s*")
_SPACE = re.compile(r"\s+")
_PAIRS = zip('“"「『（(《', '”"」』）)》', strict=True)
# A mark that is never closed must not quote all the text after it, so the length is bounded.
_QUOTE = re.compile("|".join(rf"\{opener}(?:(?!\n\s*\n)[^\{closer}]){{0,500}}\{closer}" for opener, closer in _PAIRS))

_SHORT_FORMS = (
    "mr|mrs|ms|mx|dr|prof|sr|jr|st|mt|ft|rev|hon|gen|col|capt|lt|sgt|gov|sen|rep|pres|messrs|vs|cf|etc|al|approx|"
    "inc|ltd|co|corp|dept|univ|ave|blvd|rd"
)
_BEFORE_NUMBERS = "no|nos|vol|pp?|ch|sec|fig|eq|art|ca|est|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec"
# Also an initial, a dotted form such as U.S. or Ph.D., and the number of a list's item.
_ABBREVIATION = re.compile(rf"(?:(?<![a-z'’])(?:{_SHORT_FORMS}|[a-z])|(?:^|\n)\s*\d{{1,3}})\Z", re.I)
_NUMBERED = re.compile(rf"(?<![a-z])(?:{_BEFORE_NUMBERS})\Z", re.I)
_LOOK_BACK = 12

_NUMERAL = r"[\d零〇一二三四五六七八九十百千万亿两壹贰叁肆伍陆柒捌玖拾佰仟萬億兩幺]"
_SIGN = r"第|百分之|负|零下|[$€£¥￥＋－（] ?"
_BETWEEN = r"[-.,:/–—~～．：。－／ \u00a0\u2009\u202f点年月日时分秒元角比至到]|分之|[)）] ?|，(?=\d{3}(?!\d))"
_MEASURES = (
    "[kcm]?m|[km]?g|m?l|m?s|h|min|[kmgt]b|[kmg]?hz|k?wh?|mph|lbs?|oz|ft|[ap]\\.?m|percent|dollars?|euros?|yuan|degrees?|"
    "hundred|thousand|[mb]illion|trillion"
)
# $3.50, 138 0013 8000, 5 kg, 2024年3月5日, 百分之三十. A Chinese measure is within the next two characters.
_MEASURE = rf"[%％‰°℃]|(?:{_MEASURES})(?![a-z])|[{_HAN}]{{1,2}}"
_QUANTITY = rf"(?:{_SIGN})?{_NUMERAL}+(?:(?:{_BETWEEN}){_NUMERAL}+)*(?: ?(?:{_MEASURE}))?"
_TITLED = rf"(?<![a-z])(?:(?:mrs?|ms|dr|prof|st)\. \w|(?:{_BEFORE_NUMBERS})\. \d)"
_WORD = r"(?:[^\s,;—…，；：！？（）\u3000-\u9fff\U00020000-\U000323af]|(?<=\d),(?=\d))+"  # or an address
# What is read as one unit, the widest first. A cut falls inside one only if it is longer than a whole piece.
_UNITS = [re.compile(unit, re.I) for unit in (_TITLED, _QUANTITY, _WORD, rf"{_NUMERAL}+(?:\.\d+)?")]


def _ends_sentence(text: str, stop: re.Match[str]) -> bool:
    """A doubtful mark does not end a sentence. If an end is missed, the cut only moves to the end before it."""
    marks, following = stop["marks"], text[stop.end() : stop.end() + 1]
    before = text[max(0, stop.start() - _LOOK_BACK) : stop.start()]
    if not following or following in ",;:，；：、":
        return False
    if re.search("[。！？｡]", marks):
        return not (marks == "。" and before[-1:].isdigit() and following.isdigit())
    if following.islower() or not (stop["gap"] or re.match(f"[{_HAN}]", following)):
        return False
    if marks != ".":
        return True
    return not (_ABBREVIATION.search(before) or (following.isdigit() and _NUMBERED.search(before)))


def ends_before(text: str, following: str) -> bool:
    """Whether a sentence ends with `text`, if `following` is the next character."""
    stops = _STOP.finditer(text, max(0, len(text) - _LOOK_BACK))
    return any(stop.end() == len(text) and _ends_sentence(text + following, stop) for stop in stops)


def _sentence_ends(text: str, openers: set[int]) -> Iterator[int]:
    for stop in _STOP.finditer(text):
        if _ends_sentence(text, stop):  # a straight quote after a Chinese stop may open the next sentence
            yield next((at for at in range(stop.end("marks"), stop.end()) if at in openers), stop.end())
    yield from (gap.end() for gap in _PARAGRAPH.finditer(text))


def sentences(text: str) -> list[str]:
    """The joined sentences equal the text. Punctuation alone has nothing to speak, so it stays with a sentence."""
    letters = [at for at, character in enumerate(text) if character.isalnum()]
    ends = _sentence_ends(text, {quote.start() for quote in _QUOTE.finditer(text)})
    by_letters_before = {bisect_left(letters, at): at for at in sorted(ends)}
    cuts = [at for before, at in by_letters_before.items() if 0 < before < len(letters)]
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def _inside(pattern: re.Pattern[str], text: str) -> set[int]:
    return {at for match in pattern.finditer(text) for at in range(match.start() + 1, match.end())}


def _joined(text: str, at: int) -> bool:
    """Whether the characters on both sides of `at` are drawn as one."""
    return unicodedata.category(text[at]).startswith("M") or "\u200d" in text[at - 1 : at + 1]


class Cutter:
    """Returns a text piece by piece. The joined pieces equal the text."""

    def __init__(self, text: str, count: Callable[[str], int]) -> None:
        """`count` gives a piece's size, which does not include the white space around it."""
        self._text, self._count, self._start = text, count, 0
        quoted = _inside(_QUOTE, text)
        ends = sorted(_sentence_ends(text, {quote.start() for quote in _QUOTE.finditer(text)}))
        self._ranks = [[at for at in ends if at not in quoted], ends]  # the best kind of place first
        within_sentences = [
            *([match.end() for match in pattern.finditer(text)] for pattern in (_CLAUSE, _SPACE)),
            [at for at in range(1, len(text)) if not _joined(text, at) and not text[at].isspace()],
        ]
        units = [_inside(unit, text) for unit in _UNITS]
        for widest in range(len(units) + 1):
            whole = set[int]().union(*units[widest:])
            self._ranks += [[at for at in places if at not in whole] for places in within_sentences]
        self._letters = [at for at, character in enumerate(text) if character.isalnum()]

    def __bool__(self) -> bool:
        return self._start < len(self._text)

    def take(self, size: int) -> str:
        """The next piece: as many whole sentences as `size` holds, or else as much of one as it does."""
        start, reach = self._start, self._reach(size)
        self._start = reach if reach == len(self._text) else self._best_cut(reach)
        return self._text[start : self._start]

    def _reach(self, size: int) -> int:
        """The end of the longest piece within `size`, which has at least one character."""
        text, start = self._text, self._start

        def measure(end: int) -> int:
            return self._count(text[start:end].strip())

        span = size
        while start + span < len(text) and measure(start + span) <= size:
            span *= 2
        ends = range(start + 1, min(start + span, len(text)) + 1)
        return ends[max(0, bisect_right(ends, size, key=measure) - 1)]

    def _best_cut(self, reach: int) -> int:
        """Both sides keep a letter where they can, since punctuation alone gives a model nothing to say."""
        letters = self._letters
        first = bisect_left(letters, self._start)
        spoken = (letters[first], min(reach, letters[-1])) if first < len(letters) else (reach, reach)
        for after, latest in (spoken, (len(self._text) - len(self._text[self._start :].lstrip()), reach)):
            for places in self._ranks:
                if (index := bisect_right(places, latest)) and places[index - 1] > after:
                    return places[index - 1]
        return reach
