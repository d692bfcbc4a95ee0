"""CosyVoice's tokenizer, and the clean-up that its reference implementation gives a text."""

import re
from pathlib import Path

from tokenizers import Tokenizer

from npu_tts.models.text import added_tokens, read_qwen2_tokenizer

END_OF_PROMPT = "<|endofprompt|>"
# The checkpoint does not list these. Each gets the next free id, in this order.
_TAGS = (
    f"{END_OF_PROMPT} [breath] <strong> </strong> [noise] [laughter] [cough] [clucking] [accent] [quick_breath] "
    "<laughter> </laughter> [hissing] [sigh] [vocalized-noise] [lipsmack] [mn]"
)
_VOWELS, _STRESSES = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW", ("", "0", "1", "2")
_CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH"
_PINYIN = (
    "a ai an ang ao b c ch d e ei en eng f g h i ian in ing iu ià iàn iàng iào iá ián iáng iáo iè ié iòng ióng iù "
    "iú iā iān iāng iāo iē iě iōng iū iǎ iǎn iǎng iǎo iǒng iǔ j k l m n o ong ou p q r s sh t u uang ue un uo uà "
    "uài uàn uàng uá uái uán uáng uè ué uì uí uò uó uā uāi uān uāng uē uě uī uō uǎ uǎi uǎn uǎng uǐ uǒ vè w x y z "
    "zh à ài àn àng ào á ái án áng áo è èi èn èng èr é éi én éng ér ì ìn ìng í ín íng ò òng òu ó óng óu ù ùn ú ún "
    "ā āi ān āng āo ē ēi ēn ēng ě ěi ěn ěng ěr ī īn īng ō ōng ōu ū ūn ǎ ǎi ǎn ǎng ǎo ǐ ǐn ǐng ǒ ǒng ǒu ǔ ǔn ǘ ǚ ǜ "
)
_CHINESE = re.compile("[\u4e00-\u9fff]")
_IN_CHINESE = str.maketrans({"²": "平方", "³": "立方"} | dict.fromkeys("\n（）【】`", ""))
_SPACE_OUTSIDE_ENGLISH = re.compile("(?<![!-~]) | (?![!-~])")
_STOPS, _CLOSERS = "。？！；：、.?!;:", "\"”’'」』"


def added_words(version: int) -> list[str]:
    """Version 3 also reads pronunciations: phonemes of the CMU dictionary, and pinyin."""
    vowels = (vowel + stress for vowel in _VOWELS.split() for stress in _STRESSES)
    sounds = (f"[{sound}]" for sound in sorted([*vowels, *_CONSONANTS.split(), *_PINYIN.split()]))
    return _TAGS.split() + (["<|endofsystem|>", *sounds] if version == 3 else [])


def read_tokenizer(folder: Path, version: int) -> Tokenizer:
    """The chat markers get no token here, so they stay plain text."""
    tokenizer = read_qwen2_tokenizer(folder, {})
    known, words = tokenizer.get_vocab() | added_tokens(folder), added_words(version)
    for word in words:
        known.setdefault(word, len(known))
    return read_qwen2_tokenizer(folder, {word: known[word] for word in words})


def cleaned(text: str) -> str:
    """The model was trained on texts that end with a stop, and on Chinese with no spaces and no brackets."""
    text, stop = text.strip(), "."
    if _CHINESE.search(text):
        text, stop = _SPACE_OUTSIDE_ENGLISH.sub("", text).translate(_IN_CHINESE).replace("——", " "), "。"
        text = text.rstrip("，,、")
    return text if text.rstrip(_CLOSERS).endswith(tuple(_STOPS)) else text + stop
