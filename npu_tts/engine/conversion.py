"""Changes the speed and the sample rate of audio, whole or in chunks, with FFmpeg's filters."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from npu_tts.models import Frontend, Request
from npu_tts.models.output import FASTEST, rate_for
from npu_tts.tracing import stage

_PADDING_SECONDS = 0.5  # of silence at the end, which pushes the last of the speech through the filters
_FRAME_SAMPLES = 512  # atempo holds back as much as it was last given
# A long filter that passes the telephone band and lets nothing fold back into it. It holds back 8 ms at 8 kHz.
# soxr would hold back up to 150 ms, which is more than a stream's first chunk.
_RESAMPLER = "filter_size=128:cutoff=0.95"


@dataclass(frozen=True)
class Output:
    """What is done to the audio of a request after the model has made it."""

    stretch: float = 1.0  # the part of the speed that the model has not applied itself
    sample_rate: int | None = None
    format: str | None = None

    @classmethod
    def of(cls, frontend: Frontend, request: Request) -> "Output":
        stretch = float(request.speed or 1)
        if getattr(frontend, "controls_speed", False):
            stretch /= min(stretch, getattr(frontend, "fastest_speed", FASTEST))
        return cls(stretch, request.sample_rate and int(request.sample_rate), request.format)

    def rate(self, model_rate: int) -> int:
        return rate_for(self.format, self.sample_rate or model_rate)


class Converter:
    """The joined chunks that it returns do not depend on where its input was cut, so no edge can click."""

    def __init__(self, output: Output, model_rate: int) -> None:
        self._model_rate, self.rate = model_rate, output.rate(model_rate)
        self._ratio = self.rate / model_rate / output.stretch
        self._taken = self._given = 0
        filters = [("atempo", str(output.stretch))] * (output.stretch != 1)  # it overlaps and adds, so the pitch stays
        filters += [("aresample", f"{self.rate}:{_RESAMPLER}")] * (self.rate != model_rate)
        self._graph = None
        if filters:
            import av  # it takes 0.1 s, and most requests need no filter

            self._graph = graph = av.filter.Graph()
            source = graph.add_abuffer(
                format="flt", sample_rate=model_rate, layout="mono", time_base=Fraction(1, model_rate)
            )
            nodes = [graph.add(*each) for each in (*filters, ("aformat", "flt"), ("abuffersink", None))]
            graph.link_nodes(source, *nodes).configure()

    def position(self, samples: int) -> int:
        """Where a position in the model's audio lies in the converted audio."""
        return round(samples * self._ratio)

    def __call__(self, audio: np.ndarray, last: bool = False) -> np.ndarray:
        """As much converted audio as is ready, which may be none. The `last` call returns all the rest."""
        if self._graph is None:
            return audio
        self._taken += len(audio)
        padding = np.zeros(round(last * _PADDING_SECONDS * self._model_rate), np.float32)
        ready = self._filtered(np.concatenate([audio, padding], dtype=np.float32))
        if last:
            ready = ready[: max(0, self.position(self._taken) - self._given)]
        self._given += len(ready)
        return ready.clip(-1, 1)

    def stream(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The converted chunks, without empty ones."""
        yield from filter(len, map(self, chunks))
        yield from filter(len, [self(np.zeros(0, np.float32), last=True)])

    @stage("audio writing")
    def _filtered(self, audio: np.ndarray) -> np.ndarray:
        import av

        assert self._graph
        ready = [audio[:0]]
        for start in range(0, len(audio), _FRAME_SAMPLES):
            frame = av.AudioFrame.from_ndarray(audio[None, start : start + _FRAME_SAMPLES], format="flt", layout="mono")
            frame.sample_rate = self._model_rate
            self._graph.push(frame)
            with suppress(BlockingIOError):  # the filters need more input
                while True:
                    ready.append(self._graph.pull().to_ndarray()[0])
        return np.concatenate(ready)
