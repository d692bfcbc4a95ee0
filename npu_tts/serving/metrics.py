"""Our Prometheus metrics, which vLLM serves on /metrics. Only the API servers record them.

With several API servers, vLLM puts prometheus_client in its multiprocess mode. That adds up their counters and
histograms. Each of them asks every replica for its load, so a gauge takes the most recent answer instead of a sum.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import Counter, Gauge, Histogram  # type: ignore[import-not-found]  # vLLM installs it

from npu_tts import __version__

_SECONDS = 0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2, 5, 10, 30
_RATIOS = 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.25, 1.5, 2, 5
_ALL_REPLICAS = "all"


def _counter(name: str, about: str, label: str, *values: str) -> dict[str, Any]:
    """Each series starts at 0, or Prometheus's rate() would miss its first event."""
    counter = Counter(f"npu_tts_{name}", about, [label])
    return {value: counter.labels(value) for value in values}


def _gauge(name: str, about: str, *labels: str) -> Any:
    return Gauge(f"npu_tts_{name}", about, labels, multiprocess_mode="mostrecent")


_FIRST_PACKET = Histogram("npu_tts_first_packet_seconds", "From a stream's request to its audio.", buckets=_SECONDS)
_RTF = Histogram("npu_tts_rtf", "A request's time, divided by the length of its audio.", ["streamed"], buckets=_RATIOS)
_BUFFERED = Histogram(
    "npu_tts_buffered_audio_seconds", "The audio that a listener had left when a chunk came.", buckets=(0, *_SECONDS)
)
_GAP = Histogram("npu_tts_gap_seconds", "Each time that a listener ran out of audio.", buckets=_SECONDS)
_AUDIO = Counter("npu_tts_audio_seconds", "The audio that was made.")
_STREAMS = _counter("streams_ended", "Streams that had audio and have ended.", "had_gap", "true", "false")
_FINISHED = _counter("finished", "Speeches that have ended.", "reason", "stop", "length", "error", "cancelled")
REFUSED = _counter("refused", "Requests that were not admitted.", "reason", "full", "unavailable")

_INFO = _gauge("info", "Always 1.", "version", "model", "pipeline")
_UP = _gauge("replica_up", "0 if a replica hangs or has died.", "stage", "replica")
_OFF = _gauge("fast_path_off", "1 for each fast path that is not in use.", "replica", "path", "reason")
_LOAD = {
    name: _gauge(name, about, "replica")
    for name, about in {
        "requests_running": "Requests that hold a slot.",
        "requests_waiting": "Requests in the queue.",
        "streams": "Running requests that are streamed.",
        "stream_limit": "How many streams the scheduler would let run at once.",
        "slots": "The most requests that can run at once.",
        "kv_pages": "Pages in the KV cache.",
        "kv_pages_used": "Pages that requests hold or have reserved.",
        "fallbacks": "Slower paths that a fault or a limit has forced.",
    }.items()
}


def note_server(model: str, our_pipeline: bool) -> None:
    _INFO.labels(__version__, model, "npu-tts" if our_pipeline else "stock").set(1)
    if not our_pipeline:
        _OFF.labels(_ALL_REPLICAS, "pipeline", "the stock stages serve this model").set(1)


def note_health(stage: int, replica: int, up: bool) -> None:
    _UP.labels(stage, replica).set(up)


def note_load(replica: int, load: Mapping[str, Any]) -> None:
    """`load` is the answer of `Runner.load`. A name that it lacks counts as 0."""
    for name, gauge in _LOAD.items():
        gauge.labels(replica).set(load.get(name, 0))
    for path, reason in load.get("paths_off", ()):
        _OFF.labels(replica, path, reason).set(1)


@dataclass
class Listener:
    """A client that plays each chunk as soon as it can. On a WebSocket it lasts for all the speeches."""

    heard_until: float = 0


class SpeechTimer:
    """Times one speech, from `began` on the monotonic clock. It has a listener if it is streamed."""

    def __init__(self, began: float, listener: Listener | None) -> None:
        self._began, self._listener = began, listener
        self._seconds, self._had_gap = 0.0, False

    def add_audio(self, seconds: float) -> None:
        if listener := self._listener:
            now = time.monotonic()
            if not self._seconds:
                _FIRST_PACKET.observe(now - self._began)
            if self._seconds or self._began < listener.heard_until:  # otherwise the text came late, not the audio
                _BUFFERED.observe(max(0, listener.heard_until - now))
                self._note_gap(now - listener.heard_until)
            listener.heard_until = max(listener.heard_until, now) + seconds
        self._seconds += seconds
        _AUDIO.inc(seconds)

    def end(self, reason: str) -> None:
        now, complete = time.monotonic(), reason in ("stop", "length")
        _FINISHED[reason].inc()
        if complete and self._seconds:
            _RTF.labels("true" if self._listener else "false").observe((now - self._began) / self._seconds)
        if self._listener and self._seconds:
            if not complete:  # the listener may have given up in a gap, and it drops the audio that it has left
                self._note_gap(now - self._listener.heard_until)
                self._listener.heard_until = 0
            _STREAMS["true" if self._had_gap else "false"].inc()

    def _note_gap(self, seconds: float) -> None:
        if seconds > 0:
            self._had_gap = True
            _GAP.observe(seconds)
