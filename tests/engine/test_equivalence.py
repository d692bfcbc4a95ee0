"""However a request is run, its audio is the same. Free runs are in fp32: in half precision, sampling drifts apart."""

import functools

import numpy as np
import pytest

import npu_tts
from npu_tts import Request, SynthesisError
from npu_tts.engine.synthesizer import prepare
from tests.support import assert_same_audio, differ

pytestmark = pytest.mark.device

VOICES = ("ryan", "eric", "vivian")
OPTIONS = ({}, {"temperature": 1.4, "top_k": 5}, {"top_k": 0, "top_p": 0.7}, {"predictor_temperature": 0.3})


@pytest.fixture(scope="module")
def load(checkpoint):
    @functools.cache
    def loaded(name="customvoice-1b7", batch_size=8, **options):
        return npu_tts.load(checkpoint(name), dtype="float32", max_length=768, batch_size=batch_size, **options)

    return loaded


@pytest.fixture(scope="module")
def alone(load):
    """A request by itself on the plain path: no graphs, no fused operators, one slot, on the CPU."""
    plain = functools.partial(load, batch_size=1, graphs=False, fused=False, device="cpu")
    return functools.cache(lambda number: plain().speak(request(number)).audio), plain


def request(number):
    settings = {"voice": VOICES[number % 3], "seed": number, "greedy": number == 4, **OPTIONS[number % 4]}
    return Request.of(f"Text {'number ' * number}{number}", max_frames=20 - number % 3, **settings)


def audio_of(job):
    assert job.finish == "max_frames"
    return np.concatenate(job.chunks).ravel()


def test_replay_equals_eager_and_streamed_equals_whole(load, target):
    graphed, eager = load(), load(graphs=False, batch_size=1)
    assert bool(graphed.engine.pool.grants[0].graphs) == (target.device.type != "cpu")
    assert not any(grant.graphs for grant in eager.engine.pool.grants)
    whole = graphed.speak("Hello there", seed=3)
    assert whole.finish == "stop"
    assert whole.frames > 72
    assert_same_audio(whole.audio, eager.speak("Hello there", seed=3).audio)
    chunks = list(graphed.stream("Hello there", seed=3))
    assert [len(chunk) // 1920 for chunk in chunks[:5]] == [1, 2, 4, 8, 8]
    assert_same_audio(np.concatenate(chunks), whole.audio)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 8, 9])
def test_a_staggered_batch_equals_its_requests_alone(load, alone, count):
    """Every batch bucket and one past it. The ninth request waits, then takes over a used slot."""
    model, jobs = load(), []
    for number in range(count):
        jobs.append(model.engine.submit(prepare(model.frontend, request(number)), first_chunk=1))
        model.engine.step()
        assert jobs[-1].frames >= (number < 8), "a request that finds a slot has audio after one step"
    assert model.engine.jobs == count
    while model.engine.jobs:
        model.engine.step()
    for number, job in enumerate(jobs):
        assert_same_audio(audio_of(job), alone[0](number))


@pytest.mark.parametrize("positions", [64, 65, 250, 256, 257, 506, 512, 513])
def test_every_prefill_and_length_bucket_and_one_past_it(load, alone, positions):
    """A short request shares the batch, and so is read in the long one's buckets."""
    model = load()
    long = Request(("abcdefg" * 80)[: positions - 10], seed=positions, max_frames=10)
    assert prepare(model.frontend, long).length == positions
    speeches = model.speak_many([long, request(1)])
    assert_same_audio(speeches[0].audio, alone[1]().speak(long).audio)
    assert_same_audio(speeches[1].audio, alone[0](1))


def test_clones_join_a_running_batch(load, alone, clip):
    model, plain = load("base", batch_size=4), alone[1]("base")
    requests = [
        Request("From the vector", ref_audio=clip, seed=1, max_frames=16),
        Request("With a transcript, and text that runs on", ref_audio=clip, ref_text="Words", seed=2, max_frames=12),
        Request("The same clip again", ref_audio=clip, ref_text="Words", seed=3, max_frames=12),
    ]
    jobs = []
    for cloned in requests:
        jobs.append(model.engine.submit(prepare(model.frontend, cloned), first_chunk=1))
        model.engine.step()
    while model.engine.jobs:
        model.engine.step()
    for cloned, job in zip(requests, jobs, strict=True):
        assert_same_audio(audio_of(job), plain.speak(cloned).audio)


def test_seeds_matter(load):
    first, second = load().speak_many([Request("Hello", seed=seed, max_frames=4) for seed in (1, 2)])
    assert differ(first.audio, second.audio)


def test_nan_fails_one_request_and_leaves_no_trace(checkpoint, poisoned):
    """In the device's usual dtype too, so that the fused attention meets the stale cache."""
    model = npu_tts.load(poisoned(checkpoint()), batch_size=2, max_length=256)
    healthy = Request("Hi", seed=1, max_frames=12)
    before = model.speak_many([healthy, healthy])
    bad = Request.of("Fails midway~", whole_text=False)
    results = dict(model.as_completed([bad, healthy]))
    assert isinstance(results[0], SynthesisError)
    assert "NaN or infinity after 8 frames" in str(results[0])
    assert_same_audio(results[1].audio, before[1].audio)
    for speech, earlier in zip(model.speak_many([healthy, healthy]), before, strict=True):
        assert_same_audio(speech.audio, earlier.audio)
