"""A port with all four stages, each of which is late or remembers something, against the same sums on the host."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from npu_tts.dryrun import counting
from npu_tts.engine import Engine, Synthesizer
from npu_tts.errors import SynthesisError
from npu_tts.layers.streaming import History, StreamState
from npu_tts.models import Decoder, Family, Frontend, Prompt
from npu_tts.options import Options
from npu_tts.platform.host import in_dry_run

pytestmark = pytest.mark.device
TEXTS = ["7", "31415", "27182818284590452", "11", "1618033988"]


@dataclass(frozen=True)
class DigitsPrompt(Prompt):
    digits: list[float]


class Digits(Frontend):
    def prepare(self, request):
        digits = [float(digit) if digit.isdigit() else np.nan for digit in request.text]
        return DigitsPrompt(0, 0, request.max_frames, len(digits) + 1, digits)


class Reverser:
    """The prompt stage gives the host each digit's distance from 10."""

    lengths = (4, 32)

    def length(self, prompt):
        return len(prompt.digits)

    def inputs(self, rows, length):
        given = [row.stream.prompt.digits if row.stream else [] for row in rows]
        return (torch.tensor([digits + [0.0] * (length - len(digits)) for digits in given]),)

    def __call__(self, slots, digits):
        return 10 - digits

    def finish(self, stream, result):
        stream.notes = result.tolist()


class Doubler:
    """The token loop. A token of 0 is silence, and the first one ends the speech."""

    caches, weight_bytes, status_width, blank_frame = (), {}, 1, torch.zeros(1)

    def frame(self, values, length):
        return 2 * values, values


class Difference:
    """The chunk stage gives each token and the one after it, so it is a frame late."""

    lookahead, blank_frame = 1, torch.zeros(2)

    def __init__(self, state):
        self.state, self._history = state, History(state, 1, 1)

    def inputs(self, rows, count):
        return (torch.tensor([[row.frame + n - 1.0 for n in range(count)] for row in rows]),)

    def __call__(self, slots, frames, places):
        tokens = self._history(frames.mT, slots)[:, 0]
        return torch.stack([tokens[:, :-1] + places, tokens[:, 1:]], 2)


class Echo:
    """The vocoder is two frames late."""

    sample_rate, frame_samples, lookahead = 8000, 2, 2

    def __init__(self, state):
        self.state, self._history = state, History(state, 2, 2)

    def __call__(self, slots, positions, frames):
        return self._history(frames.mT, slots)[:, :, :-2].mT / 64


class FourStages(Decoder):
    def __init__(self, folder, target, pool, buckets):
        first, second = (StreamState(target, buckets.slots) for _ in range(2))
        super().__init__(Doubler(), Echo(first), pool, buckets, prompt_stage=Reverser(), chunk_stage=Difference(second))

    def _frame_inputs(self, rows):
        notes = [(row.stream and row.stream.notes) or [] for row in rows]
        return (
            torch.tensor([values[row.frame : row.frame + 1] or [0.0] for row, values in zip(rows, notes, strict=True)]),
        )

    def _spoken(self, stream, frames, status):
        return next((index for index, token in enumerate(frames[:, 0]) if not token), None)


def expected(text):
    tokens = [2 * (10 - int(digit)) for digit in text] + [0]
    return np.ravel([(tokens[n] + n, tokens[n + 1]) for n in range(len(text))]) / 64


@pytest.fixture(scope="module")
def model(target):
    family = Family(name="four", title="Four", frontend=Digits, decoder=FourStages, prompt=DigitsPrompt)
    options = Options(batch_size=4, max_length=256, chunk_frames=4)
    engine = Engine(family, None, replace(target, dtype=torch.float32, choices=[]), options)
    return Synthesizer(Digits(), engine)


def test_whole_streamed_and_in_a_batch_that_reuses_slots(model):
    for text, speech in zip(TEXTS * 2, model.speak_many(TEXTS * 2), strict=True):
        np.testing.assert_array_equal(speech.audio, expected(text))
        np.testing.assert_array_equal(speech.latents.ravel() / 64, expected(text))
        np.testing.assert_array_equal(np.concatenate(list(model.stream(text))), expected(text))
    np.testing.assert_array_equal(model.decode(speech.latents), speech.audio)
    np.testing.assert_array_equal(model.speak(TEXTS[2], max_frames=3).audio, expected(TEXTS[2])[:6])


def test_while_requests_wait_the_next_step_is_launched_early_and_a_cancel_waits_for_it(model):
    engine, texts = model.engine, [TEXTS[2], TEXTS[4]] * 5
    jobs = [engine.submit(model.plan(text), first_chunk=1) for text in texts]
    engine.step()
    assert (engine._in_flight is None) == (engine.target.device.type == "cpu")
    np.testing.assert_array_equal(model.decode(expected("12").reshape(2, 2) * 64), expected("12"))
    engine.cancel(jobs[0])
    while engine.jobs:
        engine.step()
    assert jobs[0].finish == "cancelled" and engine._in_flight is None
    for job, text in zip(jobs[1:], texts[1:], strict=True):
        np.testing.assert_array_equal(np.concatenate(job.chunks), expected(text))


def test_nan_in_the_prompt_stage_fails_only_its_own_request(model):
    results = dict(model.as_completed(["12", "3x", "456"]))
    assert isinstance(results[1], SynthesisError) and "NaN" in str(results[1])
    np.testing.assert_array_equal(results[2].audio, expected("456"))


def test_prompts_that_come_together_share_one_wait(model, monkeypatch):
    """Three in the first bucket, which a batch of four holds, and one in the second."""
    engine, shapes = model.engine, []
    read = engine._decoder._prompts._read
    run_for = read.run_for
    monkeypatch.setattr(read, "run_for", lambda who, *inputs: shapes.append(inputs[1].shape) or run_for(who, *inputs))
    jobs = [engine.submit(model.plan(text)) for text in ("1", "22", "55555", "333")]
    if in_dry_run():
        with counting() as counts:
            engine.step()
        assert counts["syncs"] == 2  # the other is the step's own
    while engine.jobs:
        engine.step()
    assert shapes == [(4, 4), (1, 32)]
    assert [job.frames for job in jobs] == [1, 2, 5, 3]
