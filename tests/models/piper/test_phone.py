"""A trained voice as a phone agent uses it, on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

import npu_tts
from benchmarks.phone import measure
from benchmarks.sentences import SENTENCES
from npu_tts.verify.words import Listener
from tests.support import piper_voice, whisper

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def model():
    return npu_tts.load(piper_voice(), device="cpu", batch_size=1)


def test_audio_comes_before_the_last_word(model):
    words = iter(f"{word} " for word in SENTENCES[0].split())
    stream = model.stream(words, format="mulaw", language="en-US")
    assert len(next(stream)) > 1000 and next(words) == "and "


@pytest.mark.parametrize("speed", [0.5, 1.3, 2])
def test_the_voice_changes_its_own_durations(model, speed):
    plain, other = (model.speak("Go on.", seed=1, speed=each) for each in (1, speed))
    assert other.seconds == pytest.approx(plain.seconds / speed, abs=0.012)
    assert other.frames == pytest.approx(plain.frames / min(speed, 1.15), abs=1), "only the rest is stretched"


@pytest.mark.parametrize("stretched", [False, True])
def test_subtitles_are_within_50_ms_of_the_joins(model, monkeypatch, tmp_path, stretched):
    """Each sentence is spoken again alone, and found in the whole speech by its loudness over time."""
    if stretched:  # as for a model with no speed of its own
        prepare = model.frontend.prepare
        monkeypatch.setattr(model.frontend, "controls_speed", False)
        monkeypatch.setattr(model.frontend, "prepare", lambda request: prepare(replace(request, speed=None)))
    texts, settings = ["Dr. Li is in.", "Come back.", "Thank you!"], {"speed": 0.8, "sample_rate": 8000}
    (speech := model.speak(" ".join(texts), seed=1, **settings)).save_subtitles(tmp_path / "a.srt")
    lines = (tmp_path / "a.srt").read_text().splitlines()
    assert lines[2::4] == texts

    def loudness(audio):
        return np.convolve(np.abs(audio), np.ones(80), "same")[::8]  # one value for each millisecond

    for number, (text, times) in enumerate(zip(texts, lines[1::4], strict=True)):
        alone = loudness(model.speak(text, seed=1 + number, **settings).audio)
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(loudness(speech.audio), (0, 99)), len(alone))
        start = np.abs(windows - alone).sum(1).argmin()
        cue = [int(time[6:].replace(",", "")) for time in times.split(" --> ")]
        assert cue == pytest.approx([start, start + len(alone)], abs=50)


@pytest.mark.slow
def test_whisper_understands_it_on_the_phone_and_at_other_speeds(model):
    rates = measure(model, Listener(whisper()), SENTENCES[:12], speeds=(0.8, 1.3))
    assert rates["plain"] < 0.05 and max(rates.values()) <= rates["plain"] + 0.05, rates
