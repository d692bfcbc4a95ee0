"""The scheduler, for every model: requests wait for a slot, share each step, and leave when they end."""

import logging
import threading
import time
from collections import deque
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from npu_tts.engine.device import on_device
from npu_tts.engine.job import Job
from npu_tts.engine.parts import PromptSequence
from npu_tts.engine.summary import describe, setup
from npu_tts.errors import InputError, SynthesisError
from npu_tts.graph import Buckets, GraphPool
from npu_tts.models import Chunk, Family, Prompt
from npu_tts.ops import Target
from npu_tts.options import Options
from npu_tts.tracing import ranges

logger = logging.getLogger(__name__)

_LENGTH_STEP = 256  # a slot's capacity is a multiple of this


class Engine:
    """Everything is allocated and captured here, at start-up. Threads may share an engine, and so its steps."""

    def __init__(self, family: Family, folder: Path, target: Target, options: Options) -> None:
        started = time.perf_counter()
        self.family, self.target, self._model_options = family, target, options.for_model
        if unknown := self._model_options.keys() - set(family.decoder_options):
            raise InputError(f"{family.title} has no start-up option {', '.join(sorted(unknown))}.")
        self.pool = GraphPool(target.device, None if options.graphs else 0, options.stage_graphs, target.policy)
        capacity = -(-options.max_length // _LENGTH_STEP) * _LENGTH_STEP
        self.buckets = Buckets.plan(options.batch_size, capacity, options.chunk_frames, self.pool.limit)
        self._waiting: deque[Job] = deque()
        self._running: dict[int, Job] = {}
        self._cancelled: deque[Job] = deque()  # these leave when the step under way is over
        self._lock, self._in_step, self._facts_recorded = threading.RLock(), False, False
        with on_device(target.device):
            self._decoder = decoder = family.decoder(folder, target, self.pool, self.buckets, **self._model_options)
        self.title, self.sample_rate = decoder.title or family.title, decoder.sample_rate
        self.frame_samples, self.has_token_loop = decoder.frame_samples, decoder.has_token_loop
        self.prompt_stage = decoder.prompt_stage
        self.cold_start = self.pool.phases(time.perf_counter() - started)  # seconds, for each phase that ran
        logger.info("%s", self.describe())

    def describe(self) -> str:
        """Which operator implementations and graphs are in use, and the reason for each that is not."""
        return describe(self.title, self.target, self.pool, self.buckets)

    def facts(self) -> dict[str, Any]:
        """What a recording says about this engine, as JSON values."""
        return {
            "model": self.title,
            "options": self._model_options,
            "sample_rate": self.sample_rate,
            "weight_bytes": self._decoder.weight_bytes,
            "cold_start": self.cold_start,
            **setup(self.target, self.pool, self.buckets),
        }

    @property
    def jobs(self) -> int:
        """How many requests hold a slot or wait for one."""
        return len(self._running) + len(self._waiting)

    def submit(self, prompt: Prompt | PromptSequence, first_chunk: int | None = None) -> Job:
        """Queue a request. A stream asks for a small `first_chunk`; its chunks then double up to the steady size."""
        sequence = prompt if isinstance(prompt, PromptSequence) else PromptSequence(prompt.split())
        for each in sequence.prompts:
            each.check_fits(self.buckets.capacity)
        with self._lock:
            self._facts_recorded = False  # a new recording may have begun since the last step
            self._waiting.append(job := Job(sequence, first_chunk, self.buckets.capacity))
        return job

    def cancel(self, *jobs: Job) -> None:
        """Free each job's slot or place in the queue. A finished job is left as it is."""
        with self._stepping():
            self._cancelled += jobs

    def finished(self, jobs: Collection[Job]) -> list[Job]:
        """Those of `jobs` that have ended. If none has, the engine takes one step first."""
        with self._lock:
            if not any(job.finish for job in jobs):
                self.step()
            return [job for job in jobs if job.finish]

    def stream(self, job: Job) -> Generator[np.ndarray, None, None]:
        """Steps the engine for each next chunk of `job`. Closing the iterator cancels the job."""
        try:
            ended = False
            while not ended:
                with self._lock:
                    if not job.chunks and not job.finish:
                        self.step()
                    ended = bool(job.finish)
                while job.chunks:
                    yield job.chunks.popleft()
        finally:
            self.cancel(job)
        if job.error:
            raise SynthesisError(job.error)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Holds the lock, and carries out the cancellations when the outermost such block ends.

        The garbage collector may close an abandoned stream at any allocation, on the thread that is in a step and holds
        the lock. To free that stream's slot at once would shift the rows of the batch.
        """
        with self._lock, on_device(self.target.device):
            nested, self._in_step = self._in_step, True
            try:
                yield
            finally:
                try:
                    while self._cancelled and not nested:
                        if (job := self._cancelled.popleft()).finish is None:
                            self._end(job, "cancelled")
                finally:
                    self._in_step = nested

    def step(self) -> None:
        """Admit the requests that fit, then give every running job its next chunk, with one wait for the device."""
        with self._stepping():
            self._admit()
            if not self._running:
                return
            try:
                frames = self._step_size()
                chunks = self._decoder.step(frames)
            except BaseException as error:  # part of the step has changed the slots, so no job can continue
                for job in list(self._running.values()):
                    self._end(job, "error", f"The step that this request was part of failed: {error!r}")
                raise
            self._note_step(frames, chunks)
            for slot, chunk in chunks.items():
                self._deliver(self._running[slot], chunk)

    def _admit(self) -> None:
        """A prompt that cannot be read fails alone, or with those that were in one batch of the prompt stage."""
        joined = []
        while self._waiting and len(self._running) < self.buckets.slots:
            slot, job = self._idle_slot(), self._waiting[0]
            with self._reading([job]):
                self._decoder.join(slot, job.prompt)
                self._running[slot] = self._waiting.popleft()
                joined.append(job)
        with self._reading(joined):
            self._decoder.read_prompts()

    @contextmanager
    def _reading(self, jobs: list[Job]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            for job in jobs:
                self._end(job, "error", f"The prompt could not be read: {error!r}")
            if not isinstance(error, Exception):  # an interrupt
                raise
            logger.exception("A prompt could not be read.")
            device = self.target.device
            torch.get_device_module(device).synchronize(device)  # this raises again if the device has failed

    def _step_size(self) -> int:
        """All slots move together, by as many frames as suit the stream that has got the least audio so far.

        A token loop takes a replay for each frame, so its chunk is rounded down. Without one, a chunk costs about the
        same at any size, and rounding up saves whole steps.
        """
        buckets, decoder, steady = self.buckets, self._decoder, self.buckets.chunks[-1]
        jobs = [(slot, decoder.lead(slot), job) for slot, job in self._running.items()]
        wanted = min(lead + job.frames + (job.first_chunk or steady) for _, lead, job in jobs)
        left = max(decoder.frames_left(slot, lead + job.limit - job.frames) for slot, lead, job in jobs)
        if not decoder.has_vocoder:  # only the vocoder's graphs have fixed chunk sizes
            return min(wanted, left, steady)
        rounded = buckets.chunk_within(wanted) if decoder.has_token_loop else buckets.chunk_covering(wanted)
        return min(rounded, buckets.chunk_covering(left))

    def decode(self, latents: np.ndarray) -> np.ndarray:
        """Runs the vocoder alone. It needs a slot, so running jobs are stepped until one is idle."""
        with self._lock:
            while len(self._running) == self.buckets.slots:
                self.step()
            with self._stepping():
                return self._decoder.decode(self._idle_slot(), latents)

    def _idle_slot(self) -> int:
        return next(slot for slot in range(self.buckets.slots) if slot not in self._running)

    def _note_step(self, frames: int, chunks: dict[int, Chunk]) -> None:
        """Tells a profiler how many frames and how much audio the step made."""
        recorded, self._facts_recorded = self._facts_recorded, self._decoder.has_vocoder and ranges.recording()
        if not self._facts_recorded:
            return
        if not recorded:
            ranges.note("engine", **self.facts())
        jobs = self._running
        samples = sum(
            min(chunk.audio.size - chunk.padding, (jobs[slot].limit - jobs[slot].frames) * self.frame_samples)
            for slot, chunk in chunks.items()
        )
        ranges.note("step", frames=frames, rows=len(chunks), audio_seconds=samples / self.sample_rate)

    def _deliver(self, job: Job, chunk: Chunk) -> None:
        if not chunk.finite:
            advice = " float16 overflows easily: try another dtype." if self.target.dtype == torch.float16 else ""
            self._end(job, "error", f"The model produced NaN or infinity after {job.frames} frames.{advice}")
            return
        ended = job.add(chunk)
        if not ended and job.frames < job.limit:
            return
        # Audio that a stream has handed out cannot be taken back.
        if job.first_chunk is None and (again := job.prompt.retry(job.pass_frames)):
            logger.warning("A speech of %d frames is too long for its text, so it is made again.", job.pass_frames)
            job.again(again)
            self._requeue(job)
        elif ended and self._decoder.has_vocoder and not job.audible:
            self._end(job, "error", "The model produced no sound. Check that the text has words, or try another seed.")
        elif ended and job.part + 1 == job.parts:
            self._end(job, "stop")
        elif job.capped and (ended or not job.ran_away):
            self._end(job, "max_frames")
        elif ended:
            self._next_part(job)
        else:
            self._end(job, "error", self._overrun(job, job.pass_frames * self.frame_samples / self.sample_rate))

    def _next_part(self, job: Job) -> None:
        job.next_part()
        if job.limit > job.frames:
            self._requeue(job)
        else:
            self._end(job, "error", "The first part left no room for this one in the slot. Raise the maximum length.")

    def _requeue(self, job: Job) -> None:
        """The job goes to the head of the queue, so its next pass begins with the next step and a stream has no gap."""
        self._release(job)
        self._waiting.appendleft(job)

    def _overrun(self, job: Job, seconds: float) -> str:
        so_far = f"The speech had not ended after {job.pass_frames} frames ({seconds:.0f} s)"
        if job.prompt.overhead + job.pass_frames == self.buckets.capacity:
            return f"{so_far}, which filled its slot. Try another seed, or raise the maximum length."
        return f"{so_far}, far too long for its text. Try another seed."

    def _end(self, job: Job, finish: str, error: str | None = None) -> None:
        job.finish, job.error = finish, error
        if error and job.parts > 1:
            job.error = f"Part {job.part + 1} of {job.parts}: {error}"
        self._release(job)

    def _release(self, job: Job) -> None:
        slot = next((slot for slot, running in self._running.items() if running is job), None)
        if slot is None:
            self._waiting.remove(job)
        else:
            del self._running[slot]
            self._decoder.leave(slot)
