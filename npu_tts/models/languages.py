"""Models know a language by its English name, and programs know it by its code (BCP 47)."""

_NAMES = {
    "cmn": "Chinese",
    "de": "German",
    "en": "English",
    "es": "Spanish",
    "fr": "French",
    "it": "Italian",
    "ja": "Japanese",
    "ko": "Korean",
    "pt": "Portuguese",
    "ru": "Russian",
    "yue": "Cantonese",
    "zh": "Chinese",
    "zh-yue": "Cantonese",
}


def language_name(language: str) -> str:
    """`zh`, `zh-CN` and `zh_Hans_CN` give Chinese. A name, or a code that is not in the table, stays as it is."""
    tags = language.strip().lower().replace("_", "-").split("-")
    return _NAMES.get("-".join(tags[:2])) or _NAMES.get(tags[0], language)
