"""The events of a Chrome trace, a block at a time. Traces run to gigabytes on one line."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from npu_tts.errors import InputError

BLOCK = 1 << 17  # a block's events then stay in the CPU's cache: 1 MiB takes twice as long
MAX_EVENT = 32 << 20  # bytes, also of what comes before the events
_ENVELOPE = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN = re.compile(rb"\}\s*,\s*(?=\{)")
_NOT_JSON = re.compile(rb"(?<=[:,\[])\s*(?:NaN|-?Infinity)\b")  # Python's json module writes these
_NO_ARGS = re.compile(rb'"args"\s*:\s*null')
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
    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Any = None  # an int or text, never a float
    dur: float = 0.0
    id: int | str | None = None
    args: Args = Args()


class _Trace(msgspec.Struct):
    events: list[Event] = msgspec.field(name="traceEvents")


_ARRAY = msgspec.json.Decoder(list[Event], strict=False, float_hook=str)
_OBJECT = msgspec.json.Decoder(_Trace, strict=False, float_hook=str)


def _decode(decoder: msgspec.json.Decoder, text: bytes) -> Any:
    """None if `text` is not whole JSON."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return decoder.decode(text)
    try:
        return decoder.decode(_NO_ARGS.sub(b'"args":{}', _NOT_JSON.sub(b"0", text.decode(errors="replace").encode())))
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        return None


def _whole_events(text: bytes) -> tuple[list[Event], bytes]:
    """The events up to the last gap between two, and the rest. A gap inside a string or an event fails to decode."""
    gaps = list(_BETWEEN.finditer(text, max(0, len(text) - 4096))) or list(_BETWEEN.finditer(text))
    for gap in reversed(gaps[-_TRIES:]):
        if (events := _decode(_ARRAY, b"[%b]" % text[: gap.start() + 1])) is not None:
            return events, text[gap.end() :]
    return [], text


class TraceFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.bare = True  # an array, as on Ascend. torch's own traces are objects

    def __iter__(self) -> Iterator[list[Event]]:
        try:
            yield from self._batches()
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise self._cut() from None
        except (msgspec.ValidationError, RecursionError) as error:
            raise InputError(f"{self.path} is not a profiler's trace: {error}.") from None

    def _blocks(self) -> Iterator[bytes]:
        with self.path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            if file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                file = codecs.EncodedFile(file, "utf-8", "utf-16", "replace")
            while block := file.read(BLOCK):
                yield block

    def _batches(self) -> Iterator[list[Event]]:
        blocks = self._blocks()
        text, failed_at = self._after_opening(blocks), 0
        for block in blocks:  # the last one is left whole, since more than events may end it
            if len(text) > 2 * failed_at:
                events, text = _whole_events(text)
                failed_at = 0 if events else len(text)
                yield events
            if failed_at > MAX_EVENT // 2:
                raise InputError(f"{self.path} is damaged, or holds one event of over {MAX_EVENT >> 21} MiB.")
            text += block
        if self.bare:
            last = _decode(_ARRAY, b"[" + text)
        else:
            last = getattr(_decode(_OBJECT, b'{"traceEvents":[' + text), "events", None)
        if last is None:
            whole = text.rstrip().endswith(b"]" if self.bare else b"}")
            raise InputError(f"{self.path} is cut short or damaged: it is not valid JSON.") if whole else self._cut()
        yield last

    def _after_opening(self, blocks: Iterator[bytes]) -> bytes:
        text = next(blocks, b"").removeprefix(codecs.BOM_UTF8).lstrip()
        if not text:
            raise self._cut()
        if text.startswith(b"["):
            return text[1:]
        self.bare = False
        while text.startswith(b"{") and len(text) < MAX_EVENT:
            if opening := _ENVELOPE.search(text, max(0, len(text) - 2 * BLOCK)):
                return text[opening.end() :]
            if not (block := next(blocks, b"")):
                break
            text += block
        raise InputError(f"{self.path} is not a profiler's trace: it is neither a list of events nor has traceEvents.")

    def _cut(self) -> InputError:
        return InputError(
            f"{self.path} is cut short: its export was interrupted, or it was not copied whole. The device's events "
            "are written last, so what is there would show an idle device. Export or copy it again."
        )
