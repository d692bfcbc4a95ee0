"""A request gets only its own audio and its own failure."""

import gc

import numpy as np
import pytest

import npu_tts
from tests.support import assert_same_audio

SETTINGS = {"seed": 1, "max_frames": 6}


def abandon(stream):
    """Leaves a started stream to the garbage collector."""
    next(stream)
    cycle = [stream]
    cycle.append(cycle)


def collecting(function):
    def run(*args, **kwargs):
        result = function(*args, **kwargs)
        gc.collect(0)
        return result

    return run


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="module")
def language_model(checkpoint):
    return npu_tts.load_language_model(checkpoint("spark-tts") / "LLM", device="cpu", batch_size=2, max_length=256)


def test_a_stream_that_is_collected_in_mid_step_shifts_no_row(on_cpu, no_collection, monkeypatch):
    tts = on_cpu()
    want = tts.speak("The bystander.", **SETTINGS).audio
    abandon(tts.stream("Somebody else.", seed=2))
    vocode = tts.engine._decoder._graphs._vocode
    monkeypatch.setattr(vocode, "start_fetch", collecting(vocode.start_fetch))
    assert_same_audio(tts.speak("The bystander.", **SETTINGS).audio, want)
    assert tts.engine.jobs == 0


def test_the_same_for_a_language_model(language_model, no_collection, monkeypatch):
    settings = {"seed": 1, "max_new_tokens": 6, "min_new_tokens": 6}
    want = language_model.generate([5, 6, 7], **settings).tokens
    abandon(language_model.stream([70, 80], seed=2, max_new_tokens=50, min_new_tokens=50))
    monkeypatch.setattr(frame := language_model.loop._decoder._graphs._frame, "run_for", collecting(frame.run_for))
    assert language_model.generate([5, 6, 7], **settings).tokens == want


def failing(function, is_bad):
    def run(*args):
        if is_bad(*args):
            raise IndexError("planted")
        return function(*args)

    return run


def test_a_prefill_that_raises_fails_alone(on_cpu, monkeypatch):
    tts = on_cpu()
    want, decoder = tts.speak("The bystander.", **SETTINGS).audio, tts.engine._decoder
    monkeypatch.setattr(decoder, "_start", failing(decoder._start, lambda slot, prompt: prompt.seed == 13))
    running = tts.stream("The bystander.", **SETTINGS)
    heard = [next(running)]
    results = dict(tts.as_completed([npu_tts.Request("Bad.", seed=13), npu_tts.Request("The bystander.", **SETTINGS)]))
    assert isinstance(results[0], npu_tts.SynthesisError) and "planted" in str(results[0])
    assert_same_audio(results[1].audio, want)
    assert_same_audio(np.concatenate([*heard, *running]), want)
    assert tts.engine.jobs == 0


def test_a_prefill_that_kills_the_device_is_not_hidden(on_cpu, monkeypatch):
    """The server must go down then, so that its supervisor can start another."""
    tts = on_cpu()
    monkeypatch.setattr(tts.engine._decoder, "_start", failing(None, lambda *args: True))
    monkeypatch.setattr("torch.cpu.synchronize", failing(None, lambda *args: True))
    tts.engine.submit(tts.plan("Bad."))
    with pytest.raises(IndexError):
        tts.engine.step()
    assert tts.engine.jobs == 0


def test_a_language_models_prefill_fails_alone(language_model, monkeypatch):
    settings, model = {"seed": 1, "max_new_tokens": 6, "min_new_tokens": 6}, language_model.loop._decoder.backbone
    want = language_model.generate([5, 6, 7], **settings).tokens
    monkeypatch.setattr(model, "start", failing(model.start, lambda *args: args[-1] == 13))
    running = language_model.stream([5, 6, 7], **settings)
    first = next(running)
    with pytest.raises(npu_tts.SynthesisError, match="planted"):
        language_model.generate([8], seed=13)
    assert [first, *running] == want
