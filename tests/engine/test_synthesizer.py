from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import npu_tts
from npu_tts import InputError, Request, SynthesisError
from npu_tts.models.qwen3_tts.talker import Talker
from tests.support import assert_same_audio, differ


@pytest.fixture(scope="module")
def endless(checkpoint):
    return npu_tts.load(checkpoint(frames=0), device="cpu", batch_size=2, max_length=256)


@pytest.mark.heavy
def test_runaway_speech_is_an_error_and_a_cap_replaces_the_guard(endless):
    guarded, capped, too_long = Request("Hi"), Request("Hi", max_frames=200), Request("a" * 30, max_frames=999)
    results = dict(endless.as_completed([guarded, capped, too_long]))
    assert isinstance(results[0], SynthesisError)
    assert "had not ended after 192 frames (15 s), far too long" in str(results[0])
    assert (results[1].frames, results[1].finish, results[1].seconds) == (200, "max_frames", 16)
    assert "after 216 frames (17 s), which filled its slot" in str(results[2])


@pytest.mark.heavy
def test_a_stream_that_fails_raises_after_its_audio(endless):
    chunks = endless.stream("a" * 30)
    assert len(next(chunks)) == 1920
    with pytest.raises(SynthesisError, match="filled its slot"):
        list(chunks)


@pytest.mark.parametrize("name", ["customvoice", "voxcpm-0.5b"])
def test_silence_is_an_error(checkpoint, monkeypatch, name):
    model = npu_tts.load(checkpoint(name, frames=6), device="cpu", batch_size=1, max_length=256)
    collect = model.engine._decoder.collect

    def muted():
        return {slot: replace(chunk, audio=chunk.audio * 1e-4) for slot, chunk in collect().items()}

    monkeypatch.setattr(model.engine._decoder, "collect", muted)
    for run in (model.speak, lambda text: list(model.stream(text))):
        with pytest.raises(SynthesisError, match="no sound"):
            run("Hello")
    assert model.speak("Hello", max_frames=1).finish == "max_frames", "a speech may begin with a pause"


def test_the_end_is_forbidden_for_two_frames(checkpoint, clip):
    """This checkpoint's clock has run out before the clip has."""
    model = npu_tts.load(checkpoint("base", frames=10), device="cpu", batch_size=1, max_length=256)
    speech = model.speak("Hello", ref_audio=clip, ref_text="Words", greedy=True)
    assert (speech.frames, speech.finish) == (2, "stop")


def test_the_reported_seed_repeats_an_unseeded_request(on_cpu):
    first, second = on_cpu().speak_many(["Hello"] * 2, max_frames=3)
    assert differ(first.audio, second.audio)
    assert_same_audio(on_cpu().speak("Hello", seed=first.seed, max_frames=3).audio, first.audio)


def test_closing_a_stream_frees_its_slot(on_cpu):
    chunks = on_cpu().stream("Hello")
    next(chunks)
    assert on_cpu().engine.jobs == 1
    chunks.close()
    assert on_cpu().engine.jobs == 0


def test_threads_share_a_model(on_cpu):
    model = on_cpu(batch_size=2)
    requests = [Request(f"Text {seed}", seed=seed, max_frames=9) for seed in range(5)]

    def speak(request):
        return np.concatenate(list(model.stream(request))) if request.seed % 2 else model.speak(request).audio

    with ThreadPoolExecutor(5) as pool:
        for request, audio in zip(requests, list(pool.map(speak, requests)), strict=True):
            assert_same_audio(audio, model.speak(request).audio)


def test_an_interrupted_step_fails_its_requests_and_the_engine_goes_on(on_cpu, monkeypatch):
    model = on_cpu(batch_size=2)
    before, bystander = model.speak("Hi", seed=1, max_frames=2), model.stream("Hello")
    next(bystander)
    with monkeypatch.context() as patch:
        patch.setattr(Talker, "frame", lambda *args: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.speak("Hi")
    with pytest.raises(SynthesisError, match="ZeroDivisionError"):
        next(bystander)
    assert_same_audio(model.speak("Hi", seed=1, max_frames=2).audio, before.audio)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number from 1 to 1024"),
        ({"max_length": 10**6}, "max_length must be a whole number from 1 to 32768"),
        ({"dtype": "int8"}, "cannot run the dtype int8"),
        ({"device": "tpu"}, "Unknown device"),
        ({"device": "npu:99"}, "npu-tts dry-run"),
    ],
)
def test_bad_load_options(checkpoint, options, message):
    with pytest.raises(InputError, match=message):
        npu_tts.load(checkpoint(), **options)


@pytest.mark.parametrize(("name", "other"), [("base", "base-1b7"), ("voxcpm2", "voxcpm-1.5")])
def test_an_encoded_clip_is_saved_and_reused(on_cpu, clip, tmp_path, name, other):
    path, settings = tmp_path / "voice.safetensors", {"seed": 1, "max_frames": 4}
    on_cpu(name).encode_clip(clip).save(path)
    for transcript in (None, "Words"):
        saved, fresh = (on_cpu(name).speak("Hi", ref_audio=a, ref_text=transcript, **settings) for a in (path, clip))
        assert_same_audio(saved.audio, fresh.audio)
    with pytest.raises(InputError, match="was encoded for"):
        on_cpu(other).speak("Hi", ref_audio=path, ref_text="Words")
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(InputError, match="cut short"):
        on_cpu(name).speak("Hi", ref_audio=path)


def test_a_clip_of_format_1_opens(tmp_path):
    """Built by hand, so that it stays what release 0.1 wrote."""
    header = b'{"__metadata__":{"npu_tts_clip":"1","made_for":"X"},'
    header += b'"speaker":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
    path = tmp_path / "old.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + np.float32(0.5).tobytes())
    clip = npu_tts.EncodedClip.load(path)
    assert (clip.made_for, clip.arrays["speaker"].tolist()) == ("X", [0.5])
    path.write_bytes(path.read_bytes().replace(b'"1"', b'"9"'))
    with pytest.raises(InputError, match="newer release"):
        npu_tts.EncodedClip.load(path)


@pytest.mark.parametrize("name", ["customvoice", "voxcpm-0.5b"])
def test_latents_decode_to_their_audio_beside_a_running_stream(on_cpu, name):
    model, request = on_cpu(name, batch_size=2), Request("Hello there", seed=2, max_frames=11)
    speech, stream = model.speak(request), model.stream(request)
    first = next(stream)
    assert len(speech.latents) == 11
    assert_same_audio(model.decode(speech.latents), speech.audio)
    assert_same_audio(np.concatenate([first, *stream]), speech.audio)
    for bad in (speech.latents[:, :1], speech.latents[:0], speech.latents + np.nan):
        with pytest.raises(InputError, match=r"shaped|codes from|NaN"):
            model.decode(bad)


def test_a_card_out_of_reach_is_not_silently_replaced(checkpoint, monkeypatch):
    monkeypatch.setattr("npu_tts.engine.device.has_card", lambda: True)
    with pytest.raises(InputError, match="card that this process cannot see"):
        npu_tts.load(checkpoint())
