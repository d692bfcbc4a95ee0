"""Speaks whole texts on both paths independently. Each speech is timed, saved as WAV, and optionally transcribed."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from npu_tts.bench.traces import Json
from npu_tts.engine import Synthesizer
from npu_tts.engine.audio import wav_writer
from npu_tts.errors import SynthesisError
from npu_tts.models import Request
from npu_tts.platform.host import in_dry_run
from npu_tts.verify import words
from npu_tts.verify.checks import CheckCase
from npu_tts.verify.measures import Measure, Outcome, of_lengths

_SILENCE = 1e-3  # a peak below this, which is -60 dB
_WARM_UP = 15  # this many frames use every chunk size
NOT_A_CARD = "This time was measured on the host, under the dry run. It says nothing about a card."


@dataclass(frozen=True, eq=False)
class TimedSpeech:
    audio: np.ndarray
    seconds: float
    first_audio_seconds: float


def _timed(synthesizer: Synthesizer, request: Request) -> TimedSpeech:
    """The engine waits for the device before it yields a chunk, so the timing needs no further synchronisation."""
    started = time.perf_counter()
    chunks = [(chunk, time.perf_counter() - started) for chunk in synthesizer.stream(request)]
    if not chunks:
        raise SynthesisError("There was no audio.")
    return TimedSpeech(np.concatenate([chunk for chunk, _ in chunks]), chunks[-1][1], chunks[0][1])


@dataclass
class Speeches:
    paths: dict[str, Synthesizer]  # "fast" and "plain"
    requests: list[Request]
    folder: Path
    listener: words.Listener | None
    _pairs: dict[int, dict[str, TimedSpeech]] = field(default_factory=dict)  # by the text's number
    _scores: Json = field(default_factory=dict)

    def cases(self) -> Iterator[CheckCase]:
        for number in range(1, len(self.requests) + 1):
            yield CheckCase("speech", f"text {number}", partial(self._pair, number))
        if self.listener:
            for language in dict.fromkeys(words.language_of(request.text) for request in self.requests):
                yield CheckCase("words", language, partial(self._words, self.listener, language))

    def facts(self) -> Json:
        timing: Json = {"note": NOT_A_CARD if in_dry_run() else None, "speeches": len(self._pairs), "speedup": None}
        timing |= {path: self._timing(path) if self._pairs else None for path in self.paths}
        if self._pairs and not in_dry_run():
            timing["speedup"] = timing["plain"]["rtf"] / timing["fast"]["rtf"]
        return {"timing": timing, "words": self._scores if self.listener else None}

    def _timing(self, path: str) -> Json:
        takes = [pair[path] for pair in self._pairs.values()]
        seconds = sum(take.seconds for take in takes)
        audio_seconds = sum(len(take.audio) for take in takes) / self.paths[path].sample_rate
        return {
            "seconds": seconds,
            "audio_seconds": audio_seconds,
            "rtf": seconds / audio_seconds,
            "first_audio_seconds": float(np.median([take.first_audio_seconds for take in takes])),
        }

    def _pair(self, number: int) -> Outcome:
        request, pair, errors = self.requests[number - 1], {}, []
        (self.folder / f"{number}.txt").write_text(f"text: {request.text}\n", encoding="utf-8")
        for path, synthesizer in self.paths.items():
            try:
                if number == 1:
                    _timed(synthesizer, replace(request, max_frames=min(request.max_frames or _WARM_UP, _WARM_UP)))
                pair[path] = take = _timed(synthesizer, request)
            except SynthesisError as error:
                errors.append(f"On the {path} path: {error}")
                continue
            with wav_writer(self.folder / f"{number}-{path}.wav", synthesizer.sample_rate) as write:
                write(take.audio)
        if errors:
            return Outcome(error=" ".join(errors))
        self._pairs[number] = pair
        fast, plain = pair["fast"].audio, pair["plain"].audio
        silent = np.abs(fast).max() < _SILENCE <= np.abs(plain).max()
        return Outcome(of_lengths(len(fast), len(plain)), "The fast path's audio is silence." if silent else None)

    def _words(self, listener: words.Listener, language: str) -> Outcome:
        numbers = [n for n in self._pairs if words.language_of(self.requests[n - 1].text) == language]
        if not numbers:
            return Outcome(note="No text was spoken on both paths.")
        scores = {path: words.summary({n: self._heard(listener, n, path) for n in numbers}) for path in self.paths}
        self._scores[language] = {"unit": words.UNITS[language], **scores}
        fast, plain = scores["fast"]["rate"], scores["plain"]["rate"]
        if plain > words.UNDERSTOOD:
            return Outcome(note=f"Whisper gets {plain:.0%} of even the plain path wrong, so it cannot judge.")
        where = f"worst in text {scores['fast']['worst_text']}"
        return Outcome({"added_errors": Measure(fast - plain, words.ADDED_ERRORS, where)})

    def _heard(self, listener: words.Listener, number: int, path: str) -> words.Score:
        text = self.requests[number - 1].text
        score = listener.score(self._pairs[number][path].audio, self.paths[path].sample_rate, text)
        with (self.folder / f"{number}.txt").open("a", encoding="utf-8") as file:
            file.write(f"{path}: {score.heard}\n")
        return score
