"""Reads the events of a Chrome trace, a block at a time. A trace can be gigabytes long, on a single line.

Each block is cut between two events and decoded by msgspec. ijson would take five times as long.
"""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from npu_tts.errors import InputError
from npu_tts.platform.text import open_text

BLOCK = 1 << 17  # characters. A block's events then fit in the CPU's cache; blocks of 1 MiB take twice as long
MAX_EVENT = 32 << 20  # characters. It also limits the text before the first event
_ENVELOPE = re.compile(r'"traceEvents"\s*:\s*\[')
_BETWEEN = re.compile(r"\}\s*,\s*(?=\{)")
_NOT_JSON = re.compile(r"(?<=[:,\[])\s*(?:NaN|-?Infinity)\b")  # Python's json module writes these
_NO_ARGS = re.compile(r'"args"\s*:\s*null')
_TRIES = 4


class Args(msgspec.Struct, gc=False, frozen=True):
    task_type: Any = msgspec.field(default=None, name="Task Type")
    model: Any = msgspec.field(default=None, name="Model Id")
    connection_id: Any = None
    correlation_id: Any = None
    correlation: Any = None  # CUDA's
    device: int | str | None = None
    event_type: Any = None  # of an mstx range
    name: Any = None
    labels: Any = None


class Event(msgspec.Struct, gc=False):
    """The fields are in the order that torch_npu writes them, because msgspec tries the next field first."""

    ph: str = ""
    name: str = ""
    id: int | str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Any = None  # an int or text, never a float
    dur: float = 0.0
    cat: str | None = None
    args: Args = Args()


class _Trace(msgspec.Struct):
    events: list[Event] = msgspec.field(name="traceEvents")


_ARRAY = msgspec.json.Decoder(list[Event], strict=False, float_hook=str)
_OBJECT = msgspec.json.Decoder(_Trace, strict=False, float_hook=str)


def _decode(decoder: msgspec.json.Decoder, text: str) -> Any:
    """Returns None if `text` is not complete JSON."""
    with suppress(msgspec.DecodeError):
        return decoder.decode(text)
    try:
        return decoder.decode(_NO_ARGS.sub('"args":{}', _NOT_JSON.sub("0", text)))
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        return None


def _whole_events(text: str) -> tuple[list[Event], str]:
    """The complete events of `text`, and the text after them. A cut inside a string or an event fails to decode."""
    gaps = list(_BETWEEN.finditer(text, max(0, len(text) - 4096))) or list(_BETWEEN.finditer(text))
    for gap in reversed(gaps[-_TRIES:]):
        if (events := _decode(_ARRAY, f"[{text[: gap.start() + 1]}]")) is not None:
            return events, text[gap.end() :]
    return [], text


class TraceFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.bare = True  # the file is a JSON array, as on Ascend. torch's own traces are objects

    def __iter__(self) -> Iterator[list[Event]]:
        try:
            yield from self._batches()
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise self._cut() from None
        except (msgspec.ValidationError, RecursionError) as error:
            raise InputError(f"{self.path} is not a profiler's trace: {error}.") from None

    def _blocks(self) -> Iterator[str]:
        with self.path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            with open_text(file, "replace") as text:
                while block := text.read(BLOCK):
                    yield block

    def _batches(self) -> Iterator[list[Event]]:
        blocks = self._blocks()
        text, failed_at = self._after_opening(blocks), 0
        for block in blocks:  # the last block is decoded below, because other keys may follow the events
            if len(text) > 2 * failed_at:
                events, text = _whole_events(text)
                failed_at = 0 if events else len(text)
                yield events
            if failed_at > MAX_EVENT // 2:
                raise InputError(f"{self.path} is damaged, or holds one event of over {MAX_EVENT >> 21} MiB.")
            text += block
        if self.bare:
            last = _decode(_ARRAY, "[" + text)
        else:
            last = getattr(_decode(_OBJECT, '{"traceEvents":[' + text), "events", None)
        if last is None:
            whole = text.rstrip().endswith("]" if self.bare else "}")
            raise InputError(f"{self.path} is cut short or damaged: it is not valid JSON.") if whole else self._cut()
        yield last

    def _after_opening(self, blocks: Iterator[str]) -> str:
        text = next(blocks, "").lstrip()
        if not text:
            raise self._cut()
        if text.startswith("["):
            return text[1:]
        self.bare = False
        while text.startswith("{") and len(text) < MAX_EVENT:
            if opening := _ENVELOPE.search(text, max(0, len(text) - 2 * BLOCK)):
                return text[opening.end() :]
            if not (block := next(blocks, "")):
                break
            text += block
        raise InputError(f"{self.path} is not a profiler's trace: it is no list of events, and has no traceEvents.")

    def _cut(self) -> InputError:
        return InputError(
            f"{self.path} is cut short: its export was interrupted, or it was not copied whole. The device's events "
            "are written last, so what is there would show an idle device. Export or copy it again."
        )
