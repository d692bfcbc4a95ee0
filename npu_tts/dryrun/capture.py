"""Graph capture and replay, as on a card. A capture computes nothing, and a replay uses the captured addresses."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from npu_tts.dryrun import accounts, faults, injection
from npu_tts.dryrun.findings import Progress
from npu_tts.dryrun.frozen_values import CapturedInputs
from npu_tts.dryrun.hooks import after_call
from npu_tts.dryrun.keyed_counts import STEP
from npu_tts.dryrun.runtime import library
from npu_tts.tracing.ranges import TIMING

Step = Callable[[], object]


class _TaskGroup(list[Step]):
    """Captured steps that the host may swap for others between replays."""

    awaits_update = False  # True if the graph waits for an external event first, which the host records after updating
    updated = False


class _Recorder(threading.local):
    steps: list[Any] | None = None
    outer: list[Any] | None = None
    saw_wait = False
    inputs: CapturedInputs | None = None


_recorder = _Recorder()
_groups: dict[Any, _TaskGroup] = {}
_stream: deque[Any] = deque()


def capturing() -> bool:
    return _recorder.steps is not None


def inputs() -> CapturedInputs | None:
    """What the graph that is being captured has taken from the host."""
    return _recorder.inputs


def issue(step: Step) -> None:
    """Run `step` now, or at each replay of the graph being captured."""
    if _recorder.steps is None:
        step()
    else:
        _recorder.steps.append(step)


def _drain() -> None:
    with _disable_current_modes(), torch.inference_mode():
        while _stream:
            step = _stream[0]
            if isinstance(step, _TaskGroup) and step.awaits_update and not step.updated:
                return
            _stream.popleft()
            if isinstance(step, _TaskGroup):
                step.updated = False
                _stream.extendleft(reversed(step))
                continue
            try:
                step()
            except BaseException:
                _stream.clear()
                raise


def _capture_begin(_: None, graph: Any, *args: Any) -> None:
    graph.dry_run_steps = _recorder.steps = []
    graph.dry_run_inputs = _recorder.inputs = CapturedInputs()


def _replay(_: None, graph: Any) -> None:
    if _stream:
        raise RuntimeError("dry run: the last replay still waits for its task update, so a card would hang here")
    graph.dry_run_inputs.replayed()
    Progress.operations += 1
    steps = [] if (STEP, TIMING) in accounts.thread.open else graph.dry_run_steps
    _stream.extend(steps[: len(steps) // 2] if injection.inject(faults.REPLAY, len(steps)) else steps)
    _drain()


def _external_wait(*args: Any) -> None:
    _recorder.saw_wait = capturing()


def _group_begin(*args: Any) -> None:
    assert _recorder.steps is not None and _recorder.inputs
    group, _recorder.inputs.is_updated = _TaskGroup(), True
    group.awaits_update, _recorder.saw_wait = _recorder.saw_wait, False
    _recorder.steps.append(group)
    _recorder.outer, _recorder.steps = _recorder.steps, group


def _group_end(handle: Any, *args: Any) -> None:
    assert isinstance(_recorder.steps, _TaskGroup)
    _groups[handle], _recorder.steps = _recorder.steps, _recorder.outer


def _update_begin(_: None, stream: Any, handle: Any) -> None:
    _groups[handle].clear()
    _recorder.steps = _groups[handle]


def _update_end(*args: Any) -> None:
    assert isinstance(_recorder.steps, _TaskGroup)
    _recorder.steps.updated, _recorder.steps = True, None
    _drain()


def attach(npu: Any, on_end: Callable[[], None]) -> None:
    begin, end = npu.NPUGraph.capture_begin, npu.NPUGraph.capture_end

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        injection.inject(faults.CAPTURE, library.standin_graphs_held())
        begin(graph, *args, **kwargs)

    def capture_end(graph: Any) -> None:
        _recorder.steps = _recorder.inputs = None  # also when ending fails
        on_end()
        end(graph)

    npu.NPUGraph.capture_begin, npu.NPUGraph.capture_end = capture_begin, capture_end
    after_call(npu.NPUGraph, "capture_begin", _capture_begin)
    after_call(npu.NPUGraph, "replay", _replay)
    after_call(npu.ExternalEvent, "wait", _external_wait)
    for hook in (_group_begin, _group_end, _update_begin, _update_end):
        for owner in (npu, npu.graphs):
            after_call(owner, f"graph_task{hook.__name__}", hook)
