"""Telling GBK from the other old encodings, most of which also decode as GBK, into nonsense."""

import re

_COMMON_SHARE = 0.8
_PUNCTUATION, _COMMON = range(0xA1, 0xA4), range(0xB0, 0xD8)  # rows of GB 2312; its 3,755 everyday characters
_HANGUL = range(0xB0, 0xC9)  # the rows of those that EUC-KR fills with all of Korean
_FEWEST_HANGUL = 4  # fewer fall into those rows by chance
_HAN_PAIR = re.compile("[\u4e00-\u9fff]{2}")


def _is_utf8_chinese(line: bytes) -> bool:
    try:
        return bool(_HAN_PAIR.search(line.decode()))
    except UnicodeDecodeError:
        return False


def is_gbk(data: bytes) -> bool:
    """Whether `data` reads as everyday simplified Chinese. Anything less sure is left for the user to name.

    GB 18030 is the codec, since it includes GBK. Statistical detectors need more text than a few lines hold.
    """
    try:
        text = data.decode("gb18030")
    except UnicodeDecodeError:
        return False
    codes = {character: character.encode("gb18030") for character in set(text) if not character.isascii()}
    rows = {character: code[0] if len(code) == 2 and code[1] > 0xA0 else 0 for character, code in codes.items()}
    wide = len(text) - len(text.encode("ascii", "ignore"))
    common = {character for character, row in rows.items() if row in _COMMON or row in _PUNCTUATION}
    korean = wide >= _FEWEST_HANGUL and all(row in _HANGUL for row in rows.values())
    return (
        sum(map(common.__contains__, text)) >= _COMMON_SHARE * wide
        and not korean
        and not any(map(_is_utf8_chinese, data.splitlines()))  # two files of different encodings, joined
    )
