"""Times contenders in turns, so that other work on the machine slows them all equally."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.parts import Part
from benchmarks.process import ContenderProcess
from npu_tts.bench.traces import Json
from npu_tts.errors import NpuTtsError

logger = logging.getLogger(__name__)

_SHARE_FOR_STARTING = 0.7  # of the time left, so that one slow compilation does not cost the others their rounds
_PROFILE_FRAMES, _PROFILE_ROWS = (1, 9), 8  # one chunk apart: reading a longer recording takes minutes


class Comparison:
    """`records` holds each process's `rounds`, or the `error` that ended it. The others continue."""

    def __init__(self, part: Part, processes: Sequence[ContenderProcess], deadline: float) -> None:
        self._part, self._deadline = part, deadline
        self.records: dict[ContenderProcess, Json] = {process: {"rounds": [], "error": None} for process in processes}

    def run(self, rounds: int) -> None:
        """Fewer rounds are run if another would not end in time."""
        ready_by = time.monotonic() + _SHARE_FOR_STARTING * (self._deadline - time.monotonic())
        pool = ThreadPoolExecutor(len(self.records))
        try:
            list(pool.map(lambda process: self._try(process, lambda e: self._warm_up(e, ready_by)), self.records))
        finally:
            pool.shutdown(wait=False)  # after an interrupt its threads end as the caller closes the processes
        for number in range(rounds):
            logger.info("  round %d of %d", number + 1, rounds)
            started = time.monotonic()
            for process in list(self.records)[:: -1 if number % 2 else 1]:
                self._try(process, self._round)
            if 2 * time.monotonic() - started > self._deadline and number + 1 < rounds:
                logger.warning("  no time is left for another round")
                return
        for process in self.records:
            if process.name == "ours" and self._part.device != "npu":
                self._try(process, self._profile, "profile_error")

    def _try(self, process: ContenderProcess, step: Callable[[ContenderProcess], None], key: str = "error") -> None:
        if self.records[process]["error"]:
            return
        try:
            step(process)
        except NpuTtsError as error:
            logger.error("  %s on %s: %s", process.name, process.model, error)
            self.records[process][key] = str(error)
            process.close()

    def _warm_up(self, process: ContenderProcess, deadline: float) -> None:
        """On a GPU it runs both lengths, since a peer may compile or tune for each."""
        self.records[process] |= process.reply(deadline)
        for frames in self._part.frames[: 1 + (self._part.device == "cuda")]:
            process.run(frames, deadline)

    def _round(self, process: ContenderProcess) -> None:
        short, long = (process.run(frames, self._deadline) for frames in self._part.frames)
        between = self._part.frames[1] - self._part.frames[0]
        per_frame = {key: (long[key] - short[key]) / between for key in long.keys() - {"samples"}}
        self.records[process]["rounds"].append(
            {"per_frame": per_frame, "short": short, "long": long, "load": os.getloadavg()[0]}
        )

    def _profile(self, process: ContenderProcess) -> None:
        short, long = (process.ask("profile", frames, self._deadline) for frames in _PROFILE_FRAMES)
        between = _PROFILE_FRAMES[1] - _PROFILE_FRAMES[0]
        rows: list[list[Any]] = [
            [name, *((more - less) / between for more, less in zip(cost, short.get(name, (0, 0)), strict=True))]
            for name, cost in long.items()
        ]
        self.records[process]["profile"] = sorted(rows, key=lambda row: -row[1])[:_PROFILE_ROWS]
