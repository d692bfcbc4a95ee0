"""Replay as on a card: a capture computes nothing, and a replay reruns its steps on the addresses captured."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from npu_tts.dryrun import faults, sabotage
from npu_tts.dryrun.findings import Progress
from npu_tts.dryrun.frozen import Watch
from npu_tts.dryrun.hooks import follow
from npu_tts.dryrun.runtime import library

Step = Callable[[], object]


class _TaskGroup(list[Step]):
    """Captured steps that the host may swap for others between replays."""

    awaits_update = False  # True if the graph waits for an external event first, which the host records after updating
    updated = False


class _Recorder(threading.local):
    tape: list[Any] | None = None
    outer: list[Any] | None = None
    saw_wait = False
    watch: Watch | None = None


_recorder = _Recorder()
_groups: dict[Any, _TaskGroup] = {}
_stream: deque[Any] = deque()


def capturing() -> bool:
    return _recorder.tape is not None


def watch() -> Watch | None:
    """That of the graph being captured."""
    return _recorder.watch


def issue(step: Step) -> None:
    """Run `step` now, or at each replay of the graph being captured."""
    if _recorder.tape is None:
        step()
    else:
        _recorder.tape.append(step)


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
    graph.dry_run_tape = _recorder.tape = []
    graph.dry_run_watch = _recorder.watch = Watch()


def _replay(_: None, graph: Any) -> None:
    if _stream:
        raise RuntimeError("dry run: the last replay still waits for its task update, so a card would hang here")
    graph.dry_run_watch.replayed()
    Progress.work += 1
    tape = graph.dry_run_tape
    _stream.extend(tape[: len(tape) // 2] if sabotage.strike(faults.REPLAY, len(tape)) else tape)
    _drain()


def _external_wait(*args: Any) -> None:
    _recorder.saw_wait = capturing()


def _group_begin(*args: Any) -> None:
    assert _recorder.tape is not None and _recorder.watch
    group, _recorder.watch.is_updated = _TaskGroup(), True
    group.awaits_update, _recorder.saw_wait = _recorder.saw_wait, False
    _recorder.tape.append(group)
    _recorder.outer, _recorder.tape = _recorder.tape, group


def _group_end(handle: Any, *args: Any) -> None:
    assert isinstance(_recorder.tape, _TaskGroup)
    _groups[handle], _recorder.tape = _recorder.tape, _recorder.outer


def _update_begin(_: None, stream: Any, handle: Any) -> None:
    _groups[handle].clear()
    _recorder.tape = _groups[handle]


def _update_end(*args: Any) -> None:
    assert isinstance(_recorder.tape, _TaskGroup)
    _recorder.tape.updated, _recorder.tape = True, None
    _drain()


def attach(npu: Any, on_end: Callable[[], None]) -> None:
    begin, end = npu.NPUGraph.capture_begin, npu.NPUGraph.capture_end

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        sabotage.strike(faults.CAPTURE, library.standin_graphs_held())
        begin(graph, *args, **kwargs)

    def capture_end(graph: Any) -> None:
        _recorder.tape = _recorder.watch = None  # also when ending fails
        on_end()
        end(graph)

    npu.NPUGraph.capture_begin, npu.NPUGraph.capture_end = capture_begin, capture_end
    follow(npu.NPUGraph, "capture_begin", _capture_begin)
    follow(npu.NPUGraph, "replay", _replay)
    follow(npu.ExternalEvent, "wait", _external_wait)
    for hook in (_group_begin, _group_end, _update_begin, _update_end):
        for owner in (npu, npu.graphs):
            follow(owner, f"graph_task{hook.__name__}", hook)
