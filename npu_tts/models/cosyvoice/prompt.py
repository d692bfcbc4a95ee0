"""A checked CosyVoice request."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from npu_tts.models.interface import Prompt


@dataclass(frozen=True)
class CosyPrompt(Prompt):
    text: list[int]  # any instruction or transcript, and then the text
    fewest_frames: int
    tokens: np.ndarray  # the clip's speech tokens, which may be none
    mel: np.ndarray  # the clip's, (2 * tokens, 80)
    speaker: np.ndarray  # its embedding
    continues: bool  # the language model reads the clip's tokens too, and not only the flow
    causal: bool
    sampling: dict[str, Any]

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", 2 + len(self.text) + len(self.tokens) * self.continues)

    @property
    def overhead(self) -> int:
        """The clip always counts, because the flow has as much room as a slot."""
        return 2 + len(self.text) + len(self.tokens)
