"""Notices a step that never ends. It runs in the API server, since a stage that hangs cannot report that itself."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from vllm.v1.engine.exceptions import EngineDeadError
from vllm_omni.engine.messages import ErrorMessage

from npu_tts.errors import InputError
from npu_tts.serving import logger, metrics

VARIABLE = "NPU_TTS_STEP_TIMEOUT"
_OUR_SECONDS, _STOCK_SECONDS = 30, 300  # the stock stages compile operators during their first requests
_TICK_SECONDS = 1

Replica = tuple[Any, int]  # a stage's pool, and a replica's index in it


def _deadline(default: float) -> float:
    text = os.environ.get(VARIABLE, "").strip()
    with suppress(ValueError):
        if (seconds := float(text or default)) > 0:
            return seconds
    raise InputError(f"{VARIABLE} must be a number of seconds above 0, not {text!r}.")


class Watchdog:
    """Pings each replica. A replica answers between two steps, so a late answer means that a step is late.

    The ping goes straight to the replica: the orchestrator would admit no request while it waited for the answer.
    On our pipeline the answer is the replica's load, for the metrics.
    """

    def __init__(self, engine: Any, our_pipeline: bool) -> None:
        self._engine, self._our_pipeline = engine, our_pipeline
        metrics.note_server(str(engine.model_config.served_model_name), our_pipeline)
        self._seconds = _deadline(_OUR_SECONDS if our_pipeline else _STOCK_SECONDS)
        self._pings: dict[Replica, tuple[Future[Any], float]] = {}  # each with the time at which it was sent
        self._hang: str | None = None
        self._profiler_calls = 0
        for name in ("start_profile", "stop_profile"):
            setattr(engine, name, self._unwatched(getattr(engine, name)))

    async def fault(self) -> str | None:
        """The reason why the server cannot take requests now, or None if it can."""
        try:
            await self._engine.check_health()
        except EngineDeadError:
            return "A stage of the server has died. Restart the server."
        return self._hang

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            pools = self._engine.engine.stage_pools
            late = [(pool, index) for pool in pools for index in pool.live_replica_ids() if self._is_late(pool, index)]
            names = ", ".join(f"stage {pool.stage_id}, replica {index}" for pool, index in late)
            hang = f"The server hangs: a step of {names} has not ended within {self._seconds:g} s ({VARIABLE})."
            if late and not self._hang:
                logger.error("%s", hang)
            elif self._hang and not late:
                logger.warning("The step that hung has ended, so the server takes requests again.")
            self._hang = hang if late else None
            for pool in pools:
                self._note_health(pool, late)
            for pool, index in late:
                self.fail(hang, lambda request, pool=pool, index=index: pool.get_bound_replica_id(request) == index)  # type: ignore[misc]

    def fail(self, message: str, chosen: Callable[[str], bool] = lambda request_id: True) -> None:
        """End requests with an error, in the way that the orchestrator does."""
        for request_id, state in self._engine.request_states.items():
            if chosen(request_id):
                state.queue.put_nowait(ErrorMessage(error=message, request_id=request_id))

    def _note_health(self, pool: Any, late: list[Replica]) -> None:
        live = pool.live_replica_ids()
        for index in range(len(pool.clients)):
            metrics.note_health(pool.stage_id, index, index in live and (pool, index) not in late)
            if self._our_pipeline and index not in live:
                metrics.note_load(index, {})

    async def _ping(self, client: Any, index: int) -> None:
        if self._our_pipeline:
            (load,) = await client.call_utility_async("collective_rpc", "npu_tts_load", None, (), None)
            metrics.note_load(index, load)
        else:
            await client.call_utility_async("is_sleeping")

    def _is_late(self, pool: Any, index: int) -> bool:
        now, client = time.monotonic(), pool.clients[index]
        ping, sent = self._pings.get((pool, index), (None, now))
        if ping and not ping.done():
            if self._profiler_calls:
                self._pings[pool, index] = ping, now
            return not self._profiler_calls and now - sent > self._seconds
        if client and (reader := client.resources.output_queue_task):  # its sockets belong to that task's loop
            ping = asyncio.run_coroutine_threadsafe(self._ping(client, index), reader.get_loop())
            self._pings[pool, index] = ping, now
        return False

    def _unwatched(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """A stage may take minutes to write a profile, and answers nothing meanwhile."""

        async def unwatched(*args: Any, **kwargs: Any) -> Any:
            self._profiler_calls += 1
            try:
                return await call(*args, **kwargs)
            finally:
                self._profiler_calls -= 1

        return unwatched
