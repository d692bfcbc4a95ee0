"""Continuous batching for a language model alone: one replay for each token, and one wait for each chunk of them."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from npu_tts.engine.device import on_device
from npu_tts.engine.sizes import check_sizes, plan_graphs
from npu_tts.engine.steps import BetweenSteps, survive
from npu_tts.engine.summary import describe
from npu_tts.graph import Graphed
from npu_tts.graph.transfer import download
from npu_tts.layers.sampler import Sampling
from npu_tts.models.language import Backbone, Head, Turn, open_weights, read_config
from npu_tts.models.lora import find_adapter
from npu_tts.ops import Target
from npu_tts.tracing import stage

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class TokenJob:
    """Its tokens are rows of the head."""

    prompt: Tensor  # (positions, width), on the host
    seen: Sequence[int]
    sampling: Sampling
    seed: int
    least: int  # tokens before it may stop
    most: int
    streamed: bool
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None  # at the end: "stop", "length", "cancelled" or "error"
    error: str | None = None


class TokenLoop:
    """It chooses among `tokens` of the checkpoint, or all of them, or the rows of `head`. `stops` are such choices."""

    def __init__(
        self,
        folder: Path,
        target: Target,
        *,
        slots: int,
        max_length: int,
        chunk: int,
        graphs: bool,
        stops: Sequence[int],
        tokens: Tensor | None,
        head: Head | None,
        lora: str | None = None,
    ) -> None:
        started = time.perf_counter()
        check_sizes(slots, max_length, chunk)
        self.target, self.config, self._stops = target, read_config(folder), frozenset(stops)
        self.pool, self.buckets = plan_graphs(target, slots, max_length, chunk, graphs)
        self._waiting: deque[TokenJob] = deque()
        self._running: dict[int, TokenJob] = {}
        self._between = BetweenSteps()
        with on_device(target.device):
            read = open_weights(folder, self.config, find_adapter(lora, folder))
            head = head or Head.of(self.config, read, tokens)
            allowed = torch.ones(2, len(head.weight), dtype=torch.bool)  # while it may not stop, and once it may
            allowed[0, list(stops)] = False
            self.model = Backbone(target, self.config, read, self.buckets, head, allowed)
            del read, head
            self._capture()
        self.cold_start = self.pool.phases(time.perf_counter() - started)
        logger.info("%s", self.describe())

    def _capture(self) -> None:
        batches, lengths = self.buckets.batches[::-1], self.buckets.lengths[::-1]
        # A chunk's tokens gather here with their checksums, by batch size. fp32 holds every id below 2 ** 24.
        self._made = {n: self.target.zeros(self.buckets.chunks[-1], n, 2, dtype=torch.float32) for n in batches}
        idle = {n: self.model.inputs([Turn(slot) for slot in range(n)]) for n in batches}
        steps = [(torch.tensor([0]), *idle[n], length) for n in batches for length in lengths]
        self._step = Graphed(self._token_step, steps, pool=self.pool, name="token")
        self.model.capture_prefill(self.pool)

    def _token_step(self, index: Tensor, control: Tensor, settings: Tensor, uniform: Tensor, length: int) -> None:
        chosen, checksum = self.model.step(control, settings, uniform, length)
        self._made[len(chosen)].index_copy_(0, index, torch.cat([chosen[:, None].float(), checksum], 1)[None])

    def describe(self) -> str:
        """Which operator forms and graphs are in use, and why any is not."""
        return describe(self.config.title, self.target, self.pool, self.buckets)

    def submit(self, job: TokenJob) -> None:
        self._waiting.append(job)

    def cancel(self, job: TokenJob) -> None:
        self._between.run(partial(self._cancel, job))

    def _cancel(self, job: TokenJob) -> None:
        if job.finish is None:
            job.finish = "cancelled"
            self._waiting = deque(each for each in self._waiting if each is not job)
            self._drop_finished()

    def step(self) -> None:
        """Admit whoever fits, then give every running job its next chunk of tokens."""
        with self._between.step(), on_device(self.target.device):
            try:
                self._admit()
                if self._running:
                    self._advance()
            except BaseException as error:  # half a step has moved the slots on, so none of them can continue
                for job in self._running.values():
                    job.finish, job.error = "error", f"The step that this prompt was part of failed: {error!r}"
                raise
            finally:
                self._drop_finished()

    @stage("prefill")
    def _admit(self) -> None:
        for slot in range(self.buckets.slots):
            if self._waiting and slot not in self._running:
                job = self._waiting.popleft()
                try:
                    self.model.start(slot, job.prompt, job.seen, job.sampling, job.seed)
                    self._running[slot] = job
                except BaseException as error:
                    job.finish, job.error = "error", f"The prompt could not be read: {error!r}"
                    survive(error, self.target.device)

    def _advance(self) -> None:
        buckets, jobs = self.buckets, self._running.values()
        # A stream's chunks double from one token. Nothing runs past the end of its slot, or for nobody.
        count = min(buckets.chunks[-1], *(job.most - len(job.tokens) for job in jobs))
        count = min([count, *(len(job.tokens) + 1 for job in jobs if job.streamed)])
        slots = buckets.rows(self._running)
        for index in range(count):  # replays do not block, so the next noise is drawn while this token is made
            with stage("token inputs"):
                turns = [self._turn(slot, index) for slot in slots]
                inputs = self.model.inputs(turns)
            self._step(torch.tensor([index]), *inputs, buckets.length(max(turn.position for turn in turns) + 1))
        (made,) = download([self._made[len(slots)][:count]], self.target.device)
        for (slot, job), row in zip(self._running.items(), made.numpy().swapaxes(0, 1), strict=False):
            self._deliver(job, row)
            if not np.isfinite(row).all():
                self.model.cache.wipe(slot)

    def _turn(self, slot: int, index: int) -> Turn:
        if (job := self._running.get(slot)) is None:
            return Turn(slot)
        made = len(job.tokens) + index
        return Turn(slot, len(job.prompt) + made, made >= job.least)

    def _deliver(self, job: TokenJob, row: np.ndarray) -> None:
        for token, checksum in row:
            if not np.isfinite(checksum):
                job.finish, job.error = "error", f"The model produced NaN or infinity after {len(job.tokens)} tokens."
                return
            job.tokens.append(int(token))
            if int(token) in self._stops or len(job.tokens) == job.most:
                job.finish = "stop" if int(token) in self._stops else "length"
                return

    def _drop_finished(self) -> None:
        self._running = {slot: job for slot, job in self._running.items() if not job.finish}
