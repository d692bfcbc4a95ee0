"""Seeded random arrivals, cancellations and slot reuse: whatever a request meets, it equals its solo run."""

import functools
import random

import numpy as np
import pytest

import npu_tts
from npu_tts import Request
from tests.engine.reference import plain_speech
from tests.support import assert_same_audio

pytestmark = pytest.mark.heavy

LONG = "We sat down. 你好世界。It was late, and he got up. We all left at last."
SLOTS = 3
THOROUGH = pytest.mark.slow, pytest.mark.device


def requests_for(name, clip):
    """Short and split, ended by the model and by a cap, with every way to set a voice that the checkpoint has."""
    clone = {"ref_audio": clip, "ref_text": "Words"}
    voices = {
        "base": [{"ref_audio": clip}, clone, clone | {"top_k": 5, "temperature": 1.3}],
        "voicedesign": [{"instruct": "Low"}, {"instruct": "Sad", "greedy": True}],
        "voxcpm2": [{}, clone, {"instruct": "Low", "guidance": 3.0}],
    }[name]
    kinds = [("Hello there", None), (LONG * 2, None), ("Hi you", 1), (LONG * 5, 13)]
    return [
        Request.of(text, max_frames=cap, seed=100 * number, **voices[number % len(voices)])
        for number, (text, cap) in enumerate([*kinds, *kinds[::3]])
    ]


@pytest.fixture(scope="module")
def stage(checkpoint, clip):
    @functools.cache
    def make(name):
        folder = checkpoint(name, frames=6)
        model = npu_tts.load(folder, dtype="float32", max_length=256, batch_size=SLOTS, chunk_frames=4)
        return model, [plain_speech(folder, 256, request) for request in requests_for(name, clip)]

    return make


@pytest.mark.parametrize("name", ["base", "voicedesign", "voxcpm2"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=THOROUGH) for seed in range(1, 5))])
def test_each_request_equals_its_solo_run(stage, name, seed):
    (model, cases), chance = stage(name), random.Random(f"{name} {seed}")
    engine, solo, heard, exposed = model.engine, {}, {}, []

    def step():
        engine.step()
        for job in solo:
            while job.first_chunk and job.chunks:  # as a stream's reader does
                heard[job].append(job.chunks.popleft())

    arrivals = [(*case, spared) for case in cases for spared in (True, False)]  # one of each is heard to its end
    for number, (request, speech, spared) in enumerate(chance.sample(arrivals, len(arrivals))):
        job = engine.submit(model.plan(request), chance.choice([1, 3]) if number % 2 else None)
        solo[job], heard[job] = speech, []
        exposed += [] if spared else [job]
        for _ in range(chance.randint(0, 3)):
            step()
        due = chance.random() < 0.5 or all(job.finish != "cancelled" for job in exposed)
        if due and (live := [job for job in exposed if not job.finish]):
            engine.cancel(chance.choice(live))
    while engine.jobs:
        step()

    for job, speech in solo.items():
        audio = np.concatenate([np.zeros(0), *(chunk.ravel() for chunk in (*heard[job], *job.chunks))])
        if job.finish != "cancelled":
            assert job.finish == speech.finish
            assert_same_audio(audio, speech.audio)
        elif len(audio):
            assert_same_audio(audio, speech.audio[: len(audio)])
    assert {job.finish for job in solo} == {"stop", "max_frames", "cancelled"}
    assert any(job.part and job.finish != "cancelled" for job in solo), "no split text took part"
