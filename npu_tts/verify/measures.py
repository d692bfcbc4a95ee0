"""Measures of the difference between two runs, and their limits. docs/verify.md gives the reason for each limit."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from npu_tts.models.probe import Tape, paired
from npu_tts.ops import Target

# On trained weights, a correct bfloat16 path is about 5 roundings from float32. So two such paths are 7 apart.
_ROUNDINGS = 20
_FLOAT32_ON_CPU = 1e-3
_INT8 = 0.15  # its own error is 0.04 on trained weights, whatever the dtype
_ONE_STEP, _AUDIO = 5, 2  # times the tolerance
_PICKS = 0.02  # samplers may break a tie at the edge of top-k differently
_QUIET = 0.03  # RMS. An error in a pause is measured relative to this level of quiet speech
LENGTH_RATIO = 2.0


class Measure(NamedTuple):
    value: float
    limit: float
    where: str = ""

    @property
    def holds(self) -> bool:
        return self.value <= self.limit  # NaN does not


Measures = dict[str, Measure]


@dataclass
class Outcome:
    """The result of one case of a check."""

    measures: Measures = field(default_factory=dict)
    error: str | None = None
    note: str | None = None

    @property
    def status(self) -> str:
        if self.error or not all(measure.holds for measure in self.measures.values()):
            return "failed"
        return "passed" if self.measures else "skipped"

    def add(self, measures: Measures, where: str = "") -> None:
        """Keep the worst measure of each name."""
        for name, measure in measures.items():
            if name not in self.measures or _badness(measure) > _badness(self.measures[name]):
                self.measures[name] = measure._replace(where=", ".join(filter(None, (where, measure.where))))


def _badness(measure: Measure) -> float:
    return math.inf if math.isnan(measure.value) else measure.value - measure.limit


def is_precise(target: Target) -> bool:
    """Whether whole steps round so little that they show a small error in one operator."""
    return tolerance_of(target) == _FLOAT32_ON_CPU


def tolerance_of(target: Target) -> float:
    """The relative RMS error that the steps of a request may have."""
    if target.int8:
        return _INT8
    if target.dtype == torch.float32 and target.device.type == "cpu":
        return _FLOAT32_ON_CPU
    # A card's float32 convolutions keep only as many bits as float16 does: HF32 on Ascend, TF32 on CUDA.
    return _ROUNDINGS * torch.finfo(torch.float16 if target.dtype == torch.float32 else target.dtype).eps / 2


def of_steps(got: Tape, want: Tape, tolerance: float) -> Measures:
    """Compare the choices that both runs made. A tape ends with a whole chunk, so the two lengths may differ.

    A model that makes no choices gets no measure here. Its latents and its audio are still compared.
    """
    if bool(got) != bool(want):
        raise RuntimeError("Only one of the two paths recorded a step, so there is nothing to compare.")
    errors, differing = defaultdict(list), []
    for ours, theirs in paired(got, want):
        scores = theirs.scores.double()
        errors[ours.name].append(float((ours.scores.double() - scores).norm() / scores.norm()))
        if ours.picked is not None and theirs.picked is not None:
            differing.append(float((ours.picked != theirs.picked).double().mean()))
    worst = Outcome()
    if differing:
        worst.add({"picks": Measure(float(np.mean(differing)), max(_PICKS, 1 / len(differing)))})
    for name, each in errors.items():
        steps, one = float(np.sqrt(np.mean(np.square(each)))), float(np.max(each))
        worst.add({"steps": Measure(steps, tolerance), "one_step": Measure(one, _ONE_STEP * tolerance)}, name)
    return worst.measures


def of_latents(got: np.ndarray | None, want: np.ndarray | None, tolerance: float) -> Measures:
    """Compare the vocoder's input, unless that is codes. Channels are normalised, so a large one hides no other."""
    if got is None or want is None or want.dtype.kind != "f" or got.shape != want.shape:
        return {}
    gap, power = (np.square(x, dtype=np.float64).reshape(-1, x.shape[-1]).mean(0) for x in (got - want, want))
    return {"latents": Measure(float(np.sqrt(np.mean(gap / power.clip(np.median(power) or 1)))), tolerance)}


def of_audio(got: np.ndarray, want: np.ndarray, frame_samples: int, tolerance: float) -> Measures:
    """Compare the audio by its worst frame, because a mean over the whole speech would hide a click."""
    measures = {"samples": Measure(abs(got.size - want.size), 0)}
    if size := min(got.size, want.size):
        power, gap = (
            np.square(np.pad(x, (0, -size % frame_samples)), dtype=np.float64).reshape(-1, frame_samples).mean(1)
            for x in (want[:size], got[:size] - want[:size])
        )
        errors = np.sqrt(gap / power.clip(max(power.mean(), _QUIET**2)))
        measures["audio"] = Measure(float(errors.max()), _AUDIO * tolerance, f"frame {errors.argmax() + 1}")
    return measures


def of_lengths(first: int, second: int) -> Measures:
    """Compare the lengths of two speeches of one text that were sampled independently."""
    return {"length_ratio": Measure(max(first, second) / min(first, second), LENGTH_RATIO)}
