"""Spark-TTS against the reference implementation, on the CPU in fp32."""

import numpy as np
import pytest

import npu_tts
from tests.models.spark_tts.reference import CASES, FILE, FRAMES, TEXT, settings_of
from tests.support import assert_same_audio

pytestmark = pytest.mark.heavy


def check(checkpoint, tmp_path, case):
    model = npu_tts.load(checkpoint("spark-tts", CASES[case][0], FRAMES), device="cpu", batch_size=1, max_length=512)
    speech = model.speak(TEXT, greedy=True, **settings_of(case, tmp_path))
    voice, codes, audio = (np.load(FILE)[f"{case}/{name}"] for name in ("voice", "codes", "audio"))
    assert len(set(codes)) > len(codes) / 4 and len(set(voice)) > 4, "a model that is stuck shows little"
    if f"{case}/clip" in np.load(FILE):
        heard = model.encode_clip(tmp_path / "clip.wav").arrays["speech"]
        assert heard.tolist() == np.load(FILE)[f"{case}/clip"].tolist() and len(set(heard)) > 4
    assert speech.finish == "stop"
    assert speech.latents.tolist() == [[code, *voice] for code in codes]
    assert_same_audio(speech.audio, audio / 32768)


@pytest.mark.parametrize("case", [case for case in CASES if case != "real size"])
def test_codes_and_audio_equal_the_reference(checkpoint, tmp_path, case):
    check(checkpoint, tmp_path, case)


@pytest.mark.slow
def test_real_size(checkpoint, tmp_path):
    check(checkpoint, tmp_path, "real size")
