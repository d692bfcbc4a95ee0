"""A prompt, a frontend, a frame step, a vocoder and the decoder that joins them."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE
from torch import Tensor

from npu_tts import InputError
from npu_tts.graph import Buckets, GraphPool
from npu_tts.layers.kv_cache import PagedCache
from npu_tts.layers.streaming import StreamState
from npu_tts.models import Decoder, Family, Frontend, Prompt, Request
from npu_tts.models.stages import Row, Stream
from npu_tts.ops import Target


@dataclass(frozen=True)
class HumPrompt(Prompt):
    notes: list[int]


class HumFrontend(Frontend):
    frames_per_token = 1

    def __init__(self, folder: Path) -> None:
        """A real frontend reads its tokenizer here."""

    def prepare(self, request: Request) -> HumPrompt:
        request.check_options("Hum", ())
        if request.voice or request.language or request.instruct or request.ref_audio is not None:
            raise InputError("Hum takes a text and nothing else.")
        notes = [byte % 12 for byte in request.text.encode()]
        return HumPrompt(1, request.draw_seed(), request.max_frames, runaway_frames=len(notes) + 1, notes=notes)

    def count_tokens(self, text: str) -> int:
        return len(text.encode())


class TokenLoop:
    """A frame is a pitch in hertz."""

    status_width = 1

    def __init__(self) -> None:
        self.caches: list[PagedCache] = []
        self.weight_bytes: dict[str, int] = {}
        self.blank_frame = torch.zeros(1)

    def frame(self, notes: Tensor, length: int) -> tuple[Tensor, Tensor]:
        pitch = 220 * (notes * (math.log(2) / 12)).exp()
        return pitch, pitch


class Oscillator:
    sample_rate, frame_samples = 16000, 1280

    def __init__(self, target: Target, slots: int) -> None:
        self.state = StreamState(target, slots)
        self._angles = (torch.arange(self.frame_samples) * (2 * math.pi / self.sample_rate)).to(target.device)
        self._fade = torch.hann_window(self.frame_samples).to(target.device)

    def __call__(self, slots: Tensor, positions: Tensor, frames: Tensor) -> Tensor:
        return 0.3 * self._fade * (frames * self._angles).sin()


class HumDecoder(Decoder):
    def __init__(self, folder: Path, target: Target, pool: GraphPool, buckets: Buckets) -> None:
        super().__init__(TokenLoop(), Oscillator(target, buckets.slots), pool, buckets)

    def _frame_inputs(self, rows: list[Row]) -> tuple[Tensor, ...]:
        notes: list[list[int]] = [
            row.stream.prompt.notes[row.frame : row.frame + 1] if row.stream else [] for row in rows
        ]
        return (torch.tensor([note or [0] for note in notes], dtype=torch.float32),)

    def _spoken(self, stream: Stream, frames: np.ndarray, status: np.ndarray) -> int | None:
        left = len(stream.prompt.notes) - stream.frames
        return left if left <= len(frames) else None


def write_checkpoint(release: str, folder: Path, size: str, seed: int, frames: int | None) -> None:
    """`npu-tts make-checkpoint` calls this. vLLM requires a config and a tokenizer for every model."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen2", "hums": True}))
    Tokenizer(BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))


FAMILY = Family(
    name="hum",
    title="Hum",
    frontend=HumFrontend,
    decoder=HumDecoder,
    prompt=HumPrompt,
    releases={"hum": "hum"},
    synthesise_checkpoint=write_checkpoint,
)
