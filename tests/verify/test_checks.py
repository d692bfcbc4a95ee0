"""Each check passes on a right engine, and fails on a fault of its kind that is planted in the fast path alone."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch

from npu_tts.models.probe import Choice
from npu_tts.ops import Target
from npu_tts.platform.host import in_dry_run
from npu_tts.verify.checks import Checks
from npu_tts.verify.measures import Outcome, of_audio, of_steps, tolerance_of
from npu_tts.verify.paths import Recorded, plain_beside
from npu_tts.verify.work import Work

FAULTS = {}  # by operator: what is done to the result of its fast implementation
BOTH = pytest.mark.parametrize("name", ["base", "voxcpm2"])


def faulty(target, operator, *args, choose=Target.choose, **sizes):
    kernel = choose(target, operator, *args, **sizes)
    return lambda *given, **named: FAULTS.get(operator.name, lambda result: result)(kernel(*given, **named))


@pytest.fixture(scope="module")
def checks_of(checkpoint):
    @functools.cache
    def build(name, device="cpu", batch_size=4, max_length=512):
        folder = checkpoint(name, frames=0)
        options = {"device": device, "batch_size": batch_size, "max_length": max_length, "chunk_frames": 2}
        options |= {"flow_steps": 3} if name.startswith("voxcpm") else {}
        with mock.patch.object(Target, "choose", faulty):
            fast = Recorded(folder, **options)
        work = Work(fast.synthesizer.frontend, {}, 0)
        return Checks(fast, plain_beside(folder, **options), work, tolerance_of(fast.engine.target), 2, 4)

    return build


def failures(outcome):
    return {name for name, measure in outcome.measures.items() if not measure.holds}


def decoder_of(checks):
    return checks.fast.engine._decoder


@BOTH
@pytest.mark.heavy
def test_a_right_engine_passes_every_case(checks_of, name):
    outcomes = {(case.check, case.name): case.run() for case in checks_of(name).cases()}
    voices = ["usual voice", "cloned", "cloned, other clip length"]
    assert list(outcomes) == [
        *(("steps", f"batch of {size}") for size in (1, 2, 3, 4, 5)),
        ("steps", "KV length 512"),
        *(("stream", voice) for voice in voices),
        *(("repeat", voice) for voice in voices[:2]),
    ]
    assert {outcome.status for outcome in outcomes.values()} == {"passed"}, outcomes
    assert not any(outcome.note for outcome in outcomes.values())


def test_rows_have_their_own_texts_and_seeds(checks_of):
    rows = checks_of("base").work.rows(257, 2)
    assert len({row.text[:12] for row in rows}) == len({row.seed for row in rows}) == 257


@BOTH
def test_an_operator_that_is_one_percent_off(checks_of, monkeypatch, name):
    monkeypatch.setitem(FAULTS, "swiglu", lambda result: result * 1.01)
    assert "steps" in failures(checks_of(name).batch(1))


def test_a_fault_of_the_vocoder_alone(checks_of, monkeypatch):
    monkeypatch.setitem(FAULTS, "conv", lambda result: result * 1.01)
    assert failures(checks_of("base").batch(1)) == {"audio"}


def test_a_sampler_that_picks_wrongly_from_right_scores(checks_of, monkeypatch):
    monkeypatch.setitem(FAULTS, "next_token", lambda ids: (ids + 1) % 2048)
    assert failures(checks_of("base").batch(1)) == {"picks"}


@BOTH
def test_a_fault_at_one_batch_size(checks_of, monkeypatch, name):
    """In the bucket of 4, the third row gets the first one's result."""
    monkeypatch.setitem(FAULTS, "swiglu", lambda x: x[[0, 1, 0, 3]] if x.shape[:2] == (4, 1) else x)
    checks = checks_of(name)
    assert checks.batch(2).status == "passed"
    outcome = checks.batch(3)
    assert "steps" in failures(outcome)
    assert outcome.measures["steps"].where.startswith("row 3, ")


@pytest.mark.heavy
def test_a_fault_at_one_kv_length(checks_of, monkeypatch):
    checks = checks_of("base")
    (cache,) = decoder_of(checks)._caches
    view = cache.view
    monkeypatch.setattr(cache, "view", lambda slots, at, length: view(slots, at % 256, length))
    assert checks.batch(1).status == "passed"
    assert "steps" in failures(checks.length(256, 512))


@BOTH
def test_stream_state_that_is_stale_at_a_join(checks_of, monkeypatch, name):
    """A chunk of one frame, which only a stream has, leaves the vocoder's state as it found it."""
    checks = checks_of(name)
    decoder = decoder_of(checks)
    launch, state, slot = decoder.launch, decoder._states._vocoder.state, torch.tensor([0])

    def forgetful(slots, count, ahead):
        before = state.snapshot(slot)
        launch(slots, count, ahead)
        if count == 1:
            state.restore(slot, before)

    monkeypatch.setattr(decoder, "launch", forgetful)
    assert checks.batch(1).status == "passed"
    assert failures(checks.stream("cloned")) == {"audio"}


def test_a_stream_that_repeats_its_last_chunk(checks_of, monkeypatch):
    checks = checks_of("voxcpm2")
    stream = checks.fast.synthesizer.stream
    monkeypatch.setattr(checks.fast.synthesizer, "stream", lambda request: [*(all_ := [*stream(request)]), all_[-1]])
    assert failures(checks.stream("usual voice")) == {"samples"}


@BOTH
@pytest.mark.heavy
def test_vocoder_state_that_leaks_between_requests(checks_of, monkeypatch, name):
    checks = checks_of(name)
    monkeypatch.setattr(decoder_of(checks)._states, "_restore", lambda slots, key: None)
    assert failures(checks.repeat("usual voice")) == {"audio"}


def test_penalties_that_leak_between_requests(checks_of, monkeypatch):
    checks = checks_of("base")
    monkeypatch.setitem(checks.work.voices["usual voice"], "repetition_penalty", 100.0)
    monkeypatch.setattr(decoder_of(checks)._graphs._model._penalties, "reset", lambda slots: None)
    assert checks.repeat("usual voice").error.endswith("another choice of the first code.")


@pytest.mark.parametrize(("size", "status"), [(1e-6, "passed"), (0.05, "failed")])
def test_a_card_that_does_not_repeat_itself_is_judged_by_the_plain_path(checks_of, monkeypatch, size, status):
    noise = torch.Generator().manual_seed(0)
    monkeypatch.setitem(FAULTS, "swiglu", lambda x: x * (1 + size * torch.randn(x.shape, generator=noise)))
    outcome = checks_of("voxcpm2").stream("usual voice")
    assert outcome.status == status
    assert "not bit for bit" in outcome.note


def test_nan_and_an_empty_tape_do_not_pass():
    right = Choice("code", torch.ones(1, 4), torch.tensor([1]))
    outcome = Outcome()
    for got in (right, right._replace(scores=right.scores * torch.nan), right):
        outcome.add(of_steps([got], [right], 0.1))
    assert failures(outcome) == {"steps", "one_step"}
    with pytest.raises(RuntimeError, match="Only one of the two paths recorded"):
        of_steps([], [right], 0.1)


def test_one_click_fails_and_rounding_in_a_pause_does_not():
    speech = np.random.default_rng(0).normal(0, 0.1, 100 * 1920)
    clicked = speech.copy()
    clicked[50 * 1920] += 0.9
    assert of_audio(clicked, speech, 1920, 0.078)["audio"][1:] == (0.156, "frame 51")
    assert not of_audio(clicked, speech, 1920, 0.078)["audio"].holds
    assert of_audio(np.full(1920, 2e-4), np.full(1920, 1e-4), 1920, 0.078)["audio"].holds


@pytest.mark.device
@BOTH
@pytest.mark.heavy
def test_replayed_graphs_are_what_is_judged(checks_of, monkeypatch, name):
    """In the device's half precision. Under the dry run, a graph that replays stale inputs is then planted."""
    checks = checks_of(name, device=None, batch_size=2, max_length=256)
    outcome = checks.batch(3)
    assert outcome.status == "passed", outcome
    if in_dry_run():
        assert outcome.measures["steps"].value > 0
        for shapes, bucket in decoder_of(checks)._graphs._frame._buckets.items():
            assert bucket._graph is not None, shapes
            monkeypatch.setattr(bucket, "_fill", lambda args: None)
        assert "steps" in failures(checks.batch(1))
