"""Turns a text into phoneme ids for each sentence. It uses piper-tts's phonemizer, on which the voices were trained."""

import re
from collections.abc import Iterator

from npu_tts.errors import InputError
from npu_tts.models.piper.voice import Voice, require_extra
from npu_tts.platform.host import cache_folder

MAX_IDS = 1024  # in one pass. A phoneme takes two, so this is half a minute of speech
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f\x7f]")  # espeak-ng takes some of these for commands
_CJK = re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]")
_CJK_VOICES = ("cmn", "hak", "ja", "yue", "zh")  # those of espeak-ng that read such characters
_BREAKS = (",;:", " ")  # where a sentence that is too long may be cut, the best first


class Phonemizer:
    def __init__(self, voice: Voice) -> None:
        require_extra()
        from piper import PiperConfig, PiperVoice

        self._name = voice.file.name
        try:
            config = PiperConfig.from_dict(voice.json | {"phoneme_id_map": voice.settings.phoneme_id_map})
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"piper-tts cannot read {voice.file}.json: {error}. A newer release may.") from None
        self._reads_cjk = config.phoneme_type != "espeak" or config.espeak_voice.split("-")[0] in _CJK_VOICES
        self._piper = PiperVoice(session=None, config=config)  # only its phonemizer is used
        self._piper.download_dir = cache_folder() / "piper"  # for the few languages that need a model of their own

    def __call__(self, text: str) -> list[list[int]]:
        """Return nothing if there is no word. espeak-ng would name each punctuation mark, or say "Chinese letter"."""
        if not any(map(str.isalnum, text if self._reads_cjk else _CJK.sub("", text))):
            return []
        try:
            sentences = self._piper.phonemize(_CONTROL.sub(" ", text))
        except (ImportError, RuntimeError) as error:
            raise InputError(f"piper-tts cannot make phonemes for {self._name}: {error}") from None
        return [ids for sentence in sentences for ids in self._passes(sentence)]

    def _passes(self, phonemes: list[str]) -> Iterator[list[int]]:
        known = self._piper.config.phoneme_id_map
        if not any(phoneme in known and any(map(str.isalnum, phoneme)) for phoneme in phonemes):
            return
        if len(ids := self._piper.phonemes_to_ids(phonemes)) <= MAX_IDS:
            yield ids
            return
        middle = len(phonemes) // 2
        near = sorted(range(middle // 2, middle + middle // 2), key=lambda at: abs(at - middle))
        cut = next((at + 1 for marks in _BREAKS for at in near if phonemes[at] in marks), middle)
        yield from self._passes(phonemes[:cut])
        yield from self._passes(phonemes[cut + (phonemes[cut] == " ") :])
