"""However a request is run, its audio is the same. Free runs are in fp32: in half precision, sampling drifts apart."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import pytest

import npu_tts
from npu_tts import Request, SynthesisError
from npu_tts.engine.synthesizer import prepare
from tests.engine.reference import plain_speech
from tests.support import assert_same_audio, differ

pytestmark = [pytest.mark.device, pytest.mark.heavy]


@dataclass(frozen=True)
class Model:
    speaker: str
    cloner: str
    overhead: int  # prompt positions beside the text
    variety: tuple  # settings that the requests of a batch take in turn


MODELS = {
    "qwen3_tts": Model(
        "customvoice-1b7",
        "base",
        10,
        (
            {"voice": "ryan"},
            {"voice": "eric", "temperature": 1.4, "top_k": 5},
            {"top_k": 0, "top_p": 0.7},
            {"predictor_temperature": 0.3},
            {"greedy": True},
        ),
    ),
    "voxcpm": Model("voxcpm-0.5b", "voxcpm2", 2, ({}, {"guidance": 1.0}, {"guidance": 3.5})),
}


class Bench:
    def __init__(self, checkpoint, model):
        self.model, self._checkpoint = model, functools.partial(checkpoint, codebooks=4)
        self.load, self.numbered = functools.cache(self._load), functools.cache(self._numbered)

    def _load(self, name=None, batch_size=8, max_length=768, **options):
        folder = self._checkpoint(name or self.model.speaker)
        return npu_tts.load(folder, dtype="float32", max_length=max_length, batch_size=batch_size, **options)

    def alone(self, request, name=None):
        """The request to use, and its audio on the plain path."""
        request, speech = plain_speech(self._checkpoint(name or self.model.speaker), 768, request)
        return request, speech.audio

    def _numbered(self, number):
        settings = {"seed": 100 * number, "max_frames": 20 - number % 3}
        settings |= self.model.variety[number % len(self.model.variety)]
        return self.alone(Request.of(f"Text {'number ' * number}{number}", **settings))


@pytest.fixture(scope="module", params=MODELS)
def bench(request, checkpoint):
    return Bench(checkpoint, MODELS[request.param])


def assert_staggered_equals_alone(model, pairs):
    """The requests join in three groups, each one step after the one before."""
    jobs, size = [], -(-len(pairs) // 3)
    for start in range(0, len(pairs), size):
        for request, _ in pairs[start : start + size]:
            jobs.append(model.engine.submit(prepare(model.frontend, request), first_chunk=1))
        model.engine.step()
        assert all(job.frames for job in jobs[: model.engine.buckets.batch_size]), "a slot gives audio after one step"
    assert model.engine.jobs == len(jobs)
    while model.engine.jobs:
        model.engine.step()
    assert all(job.finish in ("max_frames", "stop") for job in jobs)
    for job, (_, audio) in zip(jobs, pairs, strict=True):
        assert_same_audio(np.concatenate(job.chunks).ravel(), audio)


def test_replay_equals_eager_and_streamed_equals_whole(bench, target):
    graphed, eager = bench.load(), bench.load(graphs=False, batch_size=1, max_length=256)
    assert bool(graphed.engine.pool.grants[0].graphs) == (target.device.type != "cpu")
    assert not any(grant.graphs for grant in eager.engine.pool.grants)
    request, audio = bench.alone(Request("Hello there", seed=3))
    whole = graphed.speak(request)
    assert whole.finish == "stop"
    assert_same_audio(whole.audio, audio)
    start = eager.speak(replace(request, max_frames=16)).audio  # two steps: an eager frame costs four replayed ones
    assert_same_audio(whole.audio[: len(start)], start)
    chunks = list(graphed.stream(request))
    assert [len(chunk) // len(chunks[0]) for chunk in chunks[:5]] == [1, 2, 4, 8, 8]
    assert_same_audio(np.concatenate(chunks), whole.audio)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 8, 9])
def test_a_staggered_batch_equals_its_requests_alone(bench, count):
    """Every batch bucket and one past it. The ninth request waits, then takes over a used slot."""
    assert_staggered_equals_alone(bench.load(), [bench.numbered(number) for number in range(count)])


@pytest.mark.parametrize("positions", [48, 49, 128, 129, 250, 256, 257, 506, 512, 513])
def test_every_prefill_and_length_bucket_and_one_past_it(bench, positions):
    """A short request shares the batch, and so is read in the long one's buckets."""
    model = bench.load(batch_size=2, chunk_frames=4)
    long = Request(("abcdefg" * 80)[: positions - bench.model.overhead], seed=positions, max_frames=10)
    assert prepare(model.frontend, long).length == positions
    requests, wanted = zip(bench.alone(long), bench.numbered(1), strict=True)
    for speech, audio in zip(model.speak_many(requests), wanted, strict=True):
        assert_same_audio(speech.audio, audio)


def test_clones_join_a_running_batch(bench, clip):
    requests = [
        Request("From the voice alone", ref_audio=clip, seed=1, max_frames=16),
        Request("With a transcript, and text that runs on", ref_audio=clip, ref_text="Words", seed=2, max_frames=12),
        Request("The same clip again", ref_audio=clip, ref_text="Words", seed=3, max_frames=12),
    ]
    cloner = bench.model.cloner
    assert_staggered_equals_alone(
        bench.load(cloner, batch_size=4, max_length=256), [bench.alone(each, cloner) for each in requests]
    )


def test_seeds_matter(bench):
    first, second = bench.load().speak_many([Request("Hello", seed=seed, max_frames=4) for seed in (1, 2)])
    assert differ(first.audio, second.audio)


@pytest.mark.parametrize(
    ("name", "bad", "frames"),
    [
        ("customvoice", Request.of("a" * 68 + "~", whole_text=False, max_frames=99), 64),
        ("customvoice", Request.of("a" * 72 + "~", whole_text=False, max_frames=72), 64),
        ("voxcpm2", Request("a" * 70 + "~", max_frames=99), 0),
    ],
    ids=["midway", "in its last pass", "in its prompt"],
)
def test_nan_fails_one_request_and_leaves_no_trace(checkpoint, poisoned, name, bad, frames):
    """The NaN lies beyond what the next prefill overwrites. In the usual dtype, the fused attention meets it too."""
    model = npu_tts.load(poisoned(checkpoint(name)), batch_size=2, max_length=256, chunk_frames=8 if frames else 2)
    healthy = Request("Hi", seed=1, max_frames=12)
    before = model.speak_many([healthy, healthy])
    results = dict(model.as_completed([bad, healthy]))
    assert isinstance(results[0], SynthesisError)
    assert f"NaN or infinity after {frames} frames" in str(results[0])
    assert_same_audio(results[1].audio, before[1].audio)
    for speech, earlier in zip(model.speak_many([healthy, healthy]), before, strict=True):
        assert_same_audio(speech.audio, earlier.audio)
