"""A request's cap, which is a server's `max_new_tokens`, leaves the guard against runaways and the retry in place."""

from dataclasses import replace

import numpy as np
import pytest

import npu_tts
from tests.support import assert_same_audio


def under(cap, model, text, **settings):
    job = model.engine.submit(replace(model.plan(text, **settings), cap=cap))
    while not job.finish:
        model.engine.step()
    return job


@pytest.fixture(scope="module")
def endless(checkpoint):
    return npu_tts.load(checkpoint("voxcpm2", frames=0), device="cpu", batch_size=1, max_length=256, flow_steps=2)


@pytest.mark.heavy
def test_a_runaway_is_an_error_under_any_cap_that_it_reaches(endless):
    guard = endless.plan("Hi").prompts[0].runaway_frames
    for cap in (guard, guard + 1, 400):
        job = under(cap, endless, "Hi", attempts=1)
        assert job.finish == "error" and f"had not ended after {guard} frames" in job.error
    job = under(guard - 1, endless, "Hi", attempts=1)
    assert (job.finish, job.frames) == ("max_frames", guard - 1)
    assert endless.speak("Hi", max_frames=guard + 1).frames == guard + 1


@pytest.mark.heavy
def test_a_suspect_speech_is_made_again_under_a_cap(on_cpu, caplog):
    model = on_cpu("voxcpm2")
    job = under(400, model, "Hey", seed=3)
    assert job.finish == "stop" and caplog.text.count("is made again") == 2
    assert_same_audio(np.concatenate(job.chunks), model.speak("Hey", seed=3).audio)


@pytest.fixture(scope="module")
def in_parts(checkpoint):
    model = npu_tts.load(checkpoint(frames=6), device="cpu", batch_size=1, max_length=256)
    text = "Dr. Li came in. It cost 3.5 yuan. Then he left us. It was late."
    return model, text, model.speak(text, seed=1)


@pytest.mark.parametrize("cap", [4, 6, 7, 12])
def test_a_cap_counts_over_all_parts(in_parts, cap):
    model, text, whole = in_parts
    job = under(cap, model, text, seed=1)
    assert whole.parts > 2 and (job.finish, job.frames) == ("max_frames", cap)
    assert_same_audio(np.concatenate(job.chunks), whole.audio[: cap * 1920])
