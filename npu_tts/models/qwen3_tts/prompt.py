"""The talker's prompt. Each position is the sum of a text embedding and some rows of the stacked codec table."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npu_tts.models.interface import Prompt
from npu_tts.models.qwen3_tts.config import Config

Position = tuple[int, list[int]]  # a text id and its codec rows
_RETRY_STRIDE = 2**40  # far from the seeds of a long text's parts, which count up by one


@dataclass(frozen=True)
class Qwen3Prompt(Prompt):
    text_ids: list[int]  # one for each position, then one for each frame until the text runs out
    codec_rows: list[list[int]]  # for each position
    speaker: list[float] | None  # fills the table's last row
    ref_codes: list[list[int]]  # the codec decodes these before the first frame, as its context
    first_sampling: dict[str, Any]
    rest_sampling: dict[str, Any]
    code_offsets: list[int]  # of each codebook in the stacked table
    retries: int = 0  # how many are left. A clone can loop forever, and vLLM-Omni also retries it once

    def retry(self, frames: int) -> "Qwen3Prompt | None":
        """The new seed follows from the old one, so a request's seed still gives the same speech each time."""
        if self.max_frames or not self.retries or frames < self.runaway_frames:
            return None
        return replace(self, retries=self.retries - 1, seed=(self.seed + _RETRY_STRIDE) % 2**63)

    def after(self, latents: np.ndarray) -> "Qwen3Prompt":
        """Each frame gets the position and the text id that it would have if this prompt had generated it."""
        return replace(
            self,
            length=self.length + len(latents),
            codec_rows=self.codec_rows + (latents + self.code_offsets).tolist(),
            ref_codes=self.ref_codes + latents.tolist(),
        )


def opening(config: Config, role: list[int], language: int | None, speaker: int | None) -> list[Position]:
    """Return the positions of the assistant's role, the language and the speaker."""
    ids = config.tokens
    if language is None:
        tags = [ids.nothink, ids.think_bos, ids.think_eos]
    else:
        tags = [ids.think, ids.think_bos, language, ids.think_eos]
    tags += [] if speaker is None else [speaker]
    return [*((token, []) for token in role), *((ids.text_pad, [tag]) for tag in tags), (ids.text_bos, [ids.pad])]


def body(
    config: Config, text: list[int], ref_codes: list[list[int]], whole_text: bool
) -> tuple[list[Position], list[int]]:
    """Return the rest of the prompt, and the remaining text, which is fed in with the frames.

    `text` starts with the transcript of `ref_codes`, if there are any. With `whole_text` the model reads it all
    before the audio starts. Otherwise text and audio run side by side.
    """
    ids, offsets = config.tokens, config.code_offsets
    text = [*text, ids.text_eos]
    audio = [[ids.bos], *([code + at for code, at in zip(frame, offsets, strict=True)] for frame in ref_codes)]
    if whole_text:
        return [*((token, [ids.pad]) for token in text), *((ids.text_pad, rows) for rows in audio)], []
    beside = text[: len(audio)] + [ids.text_pad] * (len(audio) - len(text))
    return list(zip(beside, audio, strict=True)), text[len(audio) :]
