"""The checks on whole speeches. The voices here are stand-ins, so that what they say is known."""

import shutil

import numpy as np
import pytest
import soundfile

from npu_tts.bench.work import TEXTS
from npu_tts.errors import InputError
from npu_tts.models import Request
from npu_tts.verify import words
from npu_tts.verify.speeches import Speeches
from tests.support import run

TONE = np.full(1000, 0.1, np.float32)


class Voice:
    def __init__(self, say, sample_rate=24000):
        self.stream, self.sample_rate = lambda request: [say(request.text)], sample_rate


class Counter:
    """Hears a text of 100 words, with as many wrong as the audio has samples over 1,000."""

    def score(self, audio, rate, text):
        return words.Score(len(audio) - 1000, 100, "something")


def outcomes(folder, fast, plain, texts, listener=None):
    speeches = Speeches({"fast": fast, "plain": plain}, [Request(text) for text in texts], folder, listener)
    return {case.name: case.run() for case in speeches.cases()}, speeches.facts()["words"]


@pytest.mark.parametrize(
    ("audio", "status"),
    [(TONE[:600], "passed"), (TONE[:400], "failed"), (np.tile(TONE, 3), "failed"), (TONE * 0, "failed")],
)
def test_cut_long_and_silent_speech(tmp_path, audio, status):
    found, _ = outcomes(tmp_path, Voice(lambda text: audio), Voice(lambda text: TONE), ["Hello"])
    assert found["text 1"].status == status


@pytest.mark.parametrize(("fast", "plain", "status"), [(12, 2, "passed"), (36, 2, "failed"), (99, 98, "skipped")])
def test_word_errors_are_judged_against_the_plain_path(tmp_path, fast, plain, status):
    voices = (Voice(lambda text, wrong=wrong: np.resize(TONE, 1000 + wrong)) for wrong in (fast, plain))
    found, scores = outcomes(tmp_path, *voices, ["Hello", "你好"], Counter())
    assert found["English"].status == found["Chinese"].status == status
    assert (scores["Chinese"]["unit"], scores["Chinese"]["fast"]["rate"]) == ("character", fast / 100)


@pytest.mark.parametrize(
    ("said", "heard", "count"), [("kitten", "sitting", 3), ("abc", "", 3), ("", "ab", 2), ("abcd", "bcde", 2)]
)
def test_edits(said, heard, count):
    assert words.edits(said, heard) == count


@pytest.mark.slow
def test_whisper_on_real_speech(tmp_path):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    try:
        listener = words.Listener("openai/whisper-tiny")
    except InputError:
        pytest.skip("run `hf download openai/whisper-tiny` first")

    def say(text, voice="en-us"):
        run("espeak-ng", "-v", voice, "-s", 140, "-w", tmp_path / "said.wav", text)
        return soundfile.read(tmp_path / "said.wav", dtype="float32")[0]

    texts, right = [TEXTS[0], TEXTS[3]], Voice(say, 22050)
    other_words = Voice(lambda text: say(text.replace("morning", "evening")), 22050)
    found, scores = outcomes(tmp_path, other_words, right, texts, listener)
    assert found["English"].status == "passed"
    assert scores["English"]["plain"]["rate"] < 0.15
    assert scores["English"]["fast"]["errors"] > scores["English"]["plain"]["errors"]
    assert "evening" in (tmp_path / "1.txt").read_text()

    garbled = Voice(lambda text: say(" ".join(reversed(text.split()))), 22050)
    assert outcomes(tmp_path, garbled, right, texts, listener)[0]["English"].status == "failed"

    # espeak-ng's Mandarin is only partly understood. Each character counts, and no punctuation does.
    score = listener.score(say(TEXTS[1], "cmn-latn-pinyin"), 22050, TEXTS[1])
    assert score.errors < score.length == 26
    assert "普通话" not in score.heard
