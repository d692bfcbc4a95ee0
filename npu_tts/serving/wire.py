"""What passes between the API server, the scheduler and the worker."""

import json
from typing import Any

import numpy as np
import torch

from npu_tts.models import Prompt

# vLLM counts tokens, so the worker reports one for each frame. The last one of a request is END_TOKEN.
FRAME_TOKEN, END_TOKEN = 0, 1
_KEY = "npu_tts"


def pack(prompt: Prompt, first_chunk: int | None) -> dict[str, Any]:
    """A vLLM prompt. Its one token is a placeholder: the real prompt rides beside it, as JSON and as tensors."""
    arrays = {name: value for name, value in vars(prompt).items() if isinstance(value, np.ndarray)}
    plain = {name: value for name, value in vars(prompt).items() if name not in arrays}
    information = {f"{_KEY}_{name}": torch.tensor(array) for name, array in arrays.items()}
    payload = json.dumps([plain, list(arrays), first_chunk])
    return {"prompt_token_ids": [FRAME_TOKEN], "additional_information": information | {_KEY: [payload]}}


def unpack(information: dict[str, Any], kind: type[Prompt]) -> tuple[Prompt, int | None] | None:
    """None for a request that did not come through our adapter."""
    if _KEY not in information:
        return None
    plain, arrays, first_chunk = json.loads(information[_KEY][0])
    return kind(**plain, **{name: information[f"{_KEY}_{name}"].numpy() for name in arrays}), first_chunk
