"""Counts word errors, or character errors for Chinese, with a Whisper model that runs on the CPU."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from npu_tts.bench.traces import Json
from npu_tts.errors import InputError
from npu_tts.models.checkpoint import PICKLES_ARE_SAFE, refuse_pickled
from npu_tts.models.clips import resample

UNITS = {"English": "word", "Chinese": "character"}
ADDED_ERRORS = 0.15  # above the plain path's rate. Two correct runs sample differently, and the texts are short
UNDERSTOOD = 0.5  # if the plain path's error rate is above this, a comparison means nothing
_SIMPLIFIED = "以下是普通话的句子。"  # without a prompt in simplified characters, Whisper often writes traditional ones
_MAX_TOKENS = 200


class Score(NamedTuple):
    errors: int
    length: int
    heard: str


def language_of(text: str) -> str:
    return "Chinese" if re.search("[\u4e00-\u9fff]", text) else "English"


def edits(said: Sequence[str], heard: Sequence[str]) -> int:
    """The edit distance: the smallest number of substitutions, insertions and deletions."""
    row = list(range(len(heard) + 1))
    for i, wanted in enumerate(said, 1):
        above, row = row, [i]
        for j, got in enumerate(heard):
            row.append(min(above[j] + (wanted != got), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def summary(scores: dict[int, Score]) -> Json:
    """The keys of `scores` are the texts' numbers. One bad speech can dominate the rate, so the worst is named."""
    errors, length = sum(s.errors for s in scores.values()), sum(s.length for s in scores.values())
    worst_rate, worst = max((score.errors / score.length, number) for number, score in scores.items())
    return {"errors": errors, "length": length, "rate": errors / length, "worst_rate": worst_rate, "worst_text": worst}


class Listener:
    def __init__(self, model: str) -> None:
        """`model` is a folder or a Hugging Face id."""
        from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor

        try:
            if (kind := AutoConfig.from_pretrained(model).model_type) != "whisper":
                raise ValueError(f"it is a {kind} model")
            if Path(model).is_dir():
                refuse_pickled(Path(model))
            self._processor = WhisperProcessor.from_pretrained(model)
            self._model = WhisperForConditionalGeneration.from_pretrained(
                model, dtype=torch.float32, use_safetensors=None if PICKLES_ARE_SAFE else True
            )
        except Exception as error:  # the hub, the HTTP client and each file format raise their own types of error
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{model} cannot be loaded as a Whisper model: {cause}") from error
        if not getattr(self._model.generation_config, "is_multilingual", False):
            raise InputError(f"{model} knows only English, and some texts are Chinese. Use openai/whisper-small.")

    def score(self, audio: np.ndarray, rate: int, text: str) -> Score:
        language, features = language_of(text), self._processor.feature_extractor
        windows = resample(audio, rate, features.sampling_rate).split(
            features.n_samples
        )  # Whisper takes 30 s at a time
        heard = " ".join(self._transcribe(window.numpy(), language) for window in windows)
        said = self._units(text, language)
        return Score(edits(said, self._units(heard, language)), len(said), heard)

    @torch.inference_mode()
    def _transcribe(self, audio: np.ndarray, language: str) -> str:
        processor = self._processor
        rate = processor.feature_extractor.sampling_rate
        inputs = processor(audio, sampling_rate=rate, return_tensors="pt", return_attention_mask=True)
        prompt = processor.get_prompt_ids(_SIMPLIFIED, return_tensors="pt") if language == "Chinese" else None
        ids = self._model.generate(
            **inputs, language=language.lower(), task="transcribe", prompt_ids=prompt, max_new_tokens=_MAX_TOKENS
        )
        return processor.decode(ids[0], skip_special_tokens=True).strip()

    def _units(self, text: str, language: str) -> list[str]:
        """Drop case and punctuation. Whisper's normaliser for English also treats "twelve" and "12" as one word."""
        if language == "English":
            return self._processor.tokenizer.normalize(text).split()
        return [character for character in unicodedata.normalize("NFKC", text).lower() if character.isalnum()]
