"""Tries static kernels and super kernels on an engine that has passed. Each candidate gets its own trial process."""

import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from npu_tts.engine.selfcheck.journal import Entry
from npu_tts.engine.selfcheck.verdicts import Verdicts, what_happened
from npu_tts.graph import static_kernels
from npu_tts.ops.policy import Compiled, FastPathPolicy
from npu_tts.options import Options, switched_off

GAIN = 0.03  # the least for which a candidate is kept
SECONDS = 300  # that all candidates together may add to a first start, unless the user has asked for them

Trial = Callable[[FastPathPolicy, float | None], Entry]  # takes a policy, and the most seconds that it may run


def obstacle(options: Options) -> str | None:
    """Why no candidate is tried, or None."""
    if options.static_kernels is False:
        return switched_off("static_kernels")
    if not (options.graphs and options.autotune) or options.stage_graphs:
        return "they need whole graphs, and autotuning"
    return static_kernels.obstacle(torch.device(str(options.device)))


def _candidates(function: str, uses_triton: bool) -> Iterator[Compiled]:
    """A Triton kernel is never compiled again, and it ends a super kernel. So the best may have none."""
    for triton in (True, False)[: 1 + uses_triton]:
        for joined in (False, True)[: 1 + static_kernels.has_super_kernels()]:
            yield Compiled(function, f"{'super' if joined else 'static'}{'-no-triton' * (not triton)}", joined, triton)


def choose(
    verdicts: Verdicts, passed: Entry, known: FastPathPolicy, trial: Trial, folder: Path, unlimited: bool
) -> None:
    """Leaves the fastest candidate in `verdicts`, and its kernels in `folder`. A fault only rules its candidate out."""
    if not passed.step_us:
        verdicts.compiled_remark = "not used: the model's step has no graphs"
        return
    deadline, fastest, remarks = time.monotonic() + SECONDS, passed.step_us, []
    for candidate in _candidates(passed.function, passed.uses_triton):
        shutil.rmtree(folder / candidate.folder, ignore_errors=True)
        # Without Triton other implementations compete, so only the layouts of the weights stay as they were picked.
        picks = {key: each for key, each in passed.picks.items() if candidate.triton or key.startswith("weights")}
        entry = trial(
            replace(known, picks=picks).using(candidate, folder), None if unlimited else deadline - time.monotonic()
        )
        gain = 1 - entry.step_us / fastest
        if entry.outcome == "passed" and gain >= GAIN:
            if verdicts.compiled:
                shutil.rmtree(folder / verdicts.compiled.folder, ignore_errors=True)
            verdicts.compiled, verdicts.picks, fastest = candidate, entry.picks, entry.step_us
            continue
        shutil.rmtree(folder / candidate.folder, ignore_errors=True)
        if not unlimited and time.monotonic() >= deadline:
            remarks.append(f"{candidate} would add over {SECONDS} s to a first start, which --static-kernels allows")
            break
        remarks.append(f"{candidate} {f'gained {gain:.1%}' if entry.outcome == 'passed' else what_happened(entry)}")
    used = f"{verdicts.compiled}, timed {1 - fastest / passed.step_us:.1%} faster" if verdicts.compiled else "not used"
    verdicts.compiled_remark = ": ".join(filter(None, (used, "; ".join(remarks))))
