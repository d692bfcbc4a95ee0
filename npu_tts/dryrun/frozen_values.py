"""Finds values that a capture froze and that the program has changed since. A replay would use the old values.

Python numbers are found by name. Those that the user's lines read during the capture are read again at each replay.
"""

import dis
import functools
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from npu_tts.dryrun import frames
from npu_tts.dryrun.findings import note
from npu_tts.dryrun.frames import Location, Owner
from npu_tts.dryrun.values import leaves

Name = tuple[Any, ...]  # a variable, then attributes and constant subscripts, as in ("state", ".step", ("top_k",))

_VARIABLES = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
_LENGTHS = ("actual_seq_lengths", "actual_seq_lengths_kv", "actual_seq_kvlen")
_UPDATE = "Hide unused keys with a mask on the device, or capture with auto_dispatch_capture=True and call update."
_MISSING = object()

# A name that was captured with several values is a loop's counter or a bucket's size, and is meant to be fixed.
_captured_as: dict[tuple[Location, Name], Any] = {}


@functools.cache
def _names_on(code: CodeType, line: int) -> set[Name]:
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    steps = [step for step in dis.get_instructions(code) if any(step.offset in span for span in spans)]
    names: list[Name] = []
    is_open = False
    for step, after in zip(steps, [*steps[1:], None], strict=False):
        if step.opname.startswith(_VARIABLES):
            names += [(name,) for name in leaves(step.argval)]
            is_open = True
        elif is_open and step.opname == "LOAD_ATTR":
            names[-1] += (f".{step.argval}",)
        elif is_open and step.opname == "LOAD_CONST" and after and after.opname == "BINARY_SUBSCR":
            names[-1] += ((step.argval,),)
        elif step.opname != "BINARY_SUBSCR":
            is_open = False
    return set(names)


def _number(value: Any, path: Name) -> Any:
    """The number, or the numbers, at the end of `path`. It runs none of the user's code, such as a property."""
    for part in path:
        if isinstance(part, str):
            known = getattr(value, "__dict__", {})
            value = known.get(part[1:], known.get("_modules", {}).get(part[1:], _MISSING))
        elif type(value) is dict:
            value = value.get(part[0], _MISSING)
        else:
            return _MISSING
    if type(value) in (list, tuple) and value and all(type(item) in (int, float) for item in value):
        return list(value)
    return value if type(value) in (int, float, bool) and value == value else _MISSING


def _reader(frame: FrameType, name: Name) -> Callable[[], Any]:
    """A function that reads the name again. It holds no frame, because that would keep the frame's tensors alive."""
    variable, path, code = name[0], name[1:], frame.f_code
    if variable not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        scope = frame.f_globals
        return lambda: _number(scope.get(variable), path)
    if path:
        root = frame.f_locals.get(variable)
        try:
            held: Callable[[], Any] = weakref.ref(root)
        except TypeError:
            held = lambda: root  # noqa: E731
        return lambda: _number(held(), path)

    # A plain local can be read only while its function runs. A closure's belongs to the function around it.
    def holds_it(other: FrameType) -> bool:
        return variable in other.f_code.co_cellvars if variable in code.co_freevars else other.f_code is code

    home = next((id(each) for each in frames.stack() if holds_it(each)), None)
    return lambda: next(
        (_number(each.f_locals.get(variable), ()) for each in frames.stack() if id(each) == home and holds_it(each)),
        _MISSING,
    )


def _as_source(name: Name) -> str:
    return "".join(part if isinstance(part, str) else f"[{part[0]!r}]" for part in name)


def _held(tensor: Tensor) -> Callable[[], Any]:
    alive = weakref.ref(tensor)
    return lambda: _MISSING if (found := alive()) is None else found.item()


class CapturedInputs:
    """What one graph took from the host."""

    def __init__(self) -> None:
        self.is_updated = False  # the host rewrites this graph's arguments, so they may change
        self._outside = {id(frame): frame.f_code for frame in frames.stack()}
        self._numbers: dict[tuple[Location, Name], tuple[Any, Callable[[], Any]]] = {}
        self._memory: dict[int, object] = {}
        self._stale: dict[Location, tuple[str, str | None]] = {}
        self._lengths: set[Location] = set()
        self._replays = 0

    def _frames(self) -> Iterator[FrameType]:
        """The user's frames, from the innermost to the one that began the capture."""
        for frame in frames.stack():
            if (whose := frames.owner(frame)) is Owner.USER:
                yield frame
            if id(frame) in self._outside and self._outside[id(frame)] is frame.f_code and whose is not Owner.HIDDEN:
                return

    def _watch(self, location: Location, name: Name, read: Callable[[], Any]) -> None:
        if (value := read()) is not _MISSING:
            self._numbers.setdefault((location, name), (value, read))
            if _captured_as.setdefault((location, name), value) != value:
                _captured_as[location, name] = _MISSING

    def operator(self, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        user_frames = list(self._frames())
        lines = [Location(frame.f_code.co_filename, frame.f_lineno) for frame in user_frames]
        for frame, line in zip(user_frames, lines, strict=True):
            for name in _names_on(frame.f_code, line.line):
                self._watch(line, name, _reader(frame, name))
        if not lines:
            return
        for tensor in leaves((*args, *kwargs.values())):
            if isinstance(tensor, Tensor) and not tensor.is_cpu:
                self._watch_memory(tensor, lines[0])
            elif isinstance(tensor, Tensor) and not tensor.dim():
                self._watch(lines[0], ("a 0-d tensor on the host",), _held(tensor))
        if any(kwargs.get(name) for name in _LENGTHS) and kwargs.get("atten_mask") is None:
            self._lengths.add(lines[0])
        for tensor in leaves(result):
            if isinstance(tensor, Tensor):  # the graph's own pool keeps what was made in the capture
                self._memory.setdefault(tensor.untyped_storage().data_ptr(), None)

    def _watch_memory(self, tensor: Tensor, location: Location) -> None:
        storage, stale = tensor.untyped_storage(), self._stale
        if storage.data_ptr() not in self._memory:
            detail = f"the address of an input shaped {tuple(tensor.shape)}, which was freed or assigned anew", None
            self._memory[storage.data_ptr()] = weakref.ref(storage, lambda _: stale.setdefault(location, detail))

    def replayed(self) -> None:
        self._replays += 1
        if self._replays == 2 and not self.is_updated:
            self._stale.update(dict.fromkeys(self._lengths, ("attention's lengths, which are host values", _UPDATE)))
        for location, (detail, fix) in list(self._stale.items()):
            note("frozen_value", detail, fix, location)
        for (location, name), (value, read) in () if self.is_updated else self._numbers.items():
            if _captured_as[location, name] is not _MISSING and read() not in (value, _MISSING):
                note(
                    "frozen_value", f"{_as_source(name)} was {value} at the capture, and has changed", location=location
                )
