"""Speed, sample rate and G.711, on signals whose right answer is known."""

import io
import random

import numpy as np
import pytest
import soundfile

from npu_tts import InputError, Request, Speech
from npu_tts.engine.audio import encode
from npu_tts.engine.conversion import Converter, Output
from tests.support import assert_same_audio


def tone(hertz, rate=24000, seconds=1.0):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)).astype("f4")


def converted(audio, rate=24000, **output):
    return Converter(Output(**output), rate)(audio, last=True)


@pytest.mark.parametrize("stretch", [0.5, 0.8, 1, 1.3, 2])
@pytest.mark.parametrize(("rate", "wanted"), [(24000, 8000), (22050, 8000), (16000, 44100), (48000, None)])
def test_a_streamed_conversion_equals_the_whole_one(stretch, rate, wanted):
    audio, chance = np.random.default_rng(0).normal(0, 0.1, rate + 7).astype("f4"), random.Random(rate)
    whole = converted(audio, rate, stretch=stretch, sample_rate=wanted)
    assert len(whole) == round(len(audio) * (wanted or rate) / rate / stretch)
    cuts = sorted([1, 2, *chance.sample(range(len(audio)), 30)])
    chunks = list(Converter(Output(stretch, wanted), rate).stream(np.split(audio, cuts)))
    assert len(chunks) > 10 and all(map(len, chunks))
    np.testing.assert_array_equal(np.concatenate(chunks), whole)


@pytest.mark.parametrize("stretch", [0.5, 0.8, 1.3, 2])
def test_speed_keeps_the_pitch_and_the_place_of_each_sound(stretch):
    audio = converted(np.concatenate([tone(220), 0 * tone(220), tone(220)]), stretch=stretch)
    assert np.abs(np.fft.rfft(audio[: int(20000 / stretch)], 24000)).argmax() == 220
    loud = np.flatnonzero(np.abs(audio) > 0.15) / 24000
    gap = np.diff(loud).argmax()
    assert [loud[0], loud[gap], loud[gap + 1], loud[-1]] == pytest.approx(np.arange(4) / stretch, abs=0.05)


@pytest.mark.parametrize("rate", [16000, 22050, 24000, 48000])
def test_the_telephone_band_passes_on_time_and_nothing_folds_into_it(rate):
    for hertz in (300, 3400):
        audio = converted(tone(hertz, rate), rate, sample_rate=8000)
        assert_same_audio(audio[200:-200], tone(hertz, 8000)[200:-200], 1e-3)
    assert np.abs(converted(tone(4400, rate), rate, sample_rate=8000)[200:-200]).max() < 1e-3
    assert len(Converter(Output(sample_rate=8000), rate)(tone(300, rate, 0.08))) >= 8 * 70, (
        "it holds back 10 ms at most"
    )


@pytest.mark.parametrize(("format", "codes"), [("mulaw", "ff 80 00 ce 4e"), ("alaw", "d5 aa 2a fa 7a")])
def test_g711_has_the_standards_codes(format, codes):
    assert encode(np.array([0, 32767, -32768, 1000, -1000]) / 32768, 8000, format) == bytes.fromhex(codes)


@pytest.mark.parametrize(
    ("name", "format", "kind"),
    [
        ("a.wav", "mulaw", ("WAV", "ULAW", 8000)),
        ("a.wav", "alaw", ("WAV", "ALAW", 8000)),
        ("a.opus", "opus", ("OGG", "OPUS", 24000)),
        ("a", "flac", ("FLAC", "PCM_16", 22050)),
    ],
)
def test_a_speech_is_saved_at_a_rate_that_its_format_has(tmp_path, name, format, kind):
    Speech(tone(220, 22050), 22050, 1, 0, "stop", np.zeros(1)).save(tmp_path / name, format)
    found = soundfile.info(io.BytesIO((tmp_path / name).read_bytes()))
    assert (found.format, found.subtype, found.samplerate, found.duration) == (*kind, 1)


def test_raw_files_and_names_that_contradict_the_format(tmp_path):
    speech = Speech(tone(220), 24000, 1, 0, "stop", np.zeros(1), format="mulaw")
    speech.save(tmp_path / "a.ulaw")
    assert (tmp_path / "a.ulaw").read_bytes() == speech.encode() and len(speech.encode()) == 8000
    for name in ("a.alaw", "a.mp3"):
        with pytest.raises(InputError, match="The format is mulaw"):
            speech.save(tmp_path / name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"speed": bad}, "speed must be a number from 0.5 to 2") for bad in (0.49, 2.01, float("nan"), True, "fast")),
        *(({"sample_rate": bad}, "sample_rate must be a whole number") for bad in (0, 16, 8000.0, "8k", 10**6)),
        ({"format": "gsm"}, "Unknown format 'gsm'. Use one of: wav"),
        ({"format": "mulaw", "sample_rate": 16000}, "mulaw has no sample rate of 16000 Hz. It has: 8000"),
        ({"format": "mp3"}, "A stream has no header"),
    ],
)
def test_refusals(on_cpu, settings, message):
    with pytest.raises(InputError, match=message):
        on_cpu().stream("Hi", **settings)


@pytest.mark.parametrize("name", ["customvoice", "voxcpm-0.5b", "spark-tts"])
@pytest.mark.heavy
def test_each_model_streams_what_it_speaks(on_cpu, name):
    model, plain = on_cpu(name, batch_size=1, max_length=256), {"seed": 1, "max_frames": 8}
    request = Request("Hello", speed=1.3, sample_rate=8000, **plain)
    speech, stream = model.speak(request), model.stream(request)
    assert speech.sample_rate == stream.sample_rate == 8000
    want = converted(model.speak("Hello", **plain).audio, model.sample_rate, stretch=1.3, sample_rate=8000)
    np.testing.assert_array_equal(speech.audio, want)
    assert_same_audio(np.concatenate([*stream]), want)
    data = b"".join(model.stream("Hello", speed=1.3, format="alaw", **plain))
    assert np.mean(np.frombuffer(data, "u1") == np.frombuffer(speech.encode("alaw"), "u1")) > 0.99
