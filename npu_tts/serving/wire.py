"""What passes between the API server, the scheduler and the worker."""

import json
from dataclasses import asdict
from typing import Any

from npu_tts.models import Prompt

# vLLM counts tokens, so the worker reports one for each frame. The last one of a request is END_TOKEN.
FRAME_TOKEN, END_TOKEN = 0, 1
_KEY = "npu_tts"


def pack(prompt: Prompt, first_chunk: int | None) -> dict[str, Any]:
    """A vLLM prompt. Its one token is a placeholder: the real prompt rides beside it."""
    payload = json.dumps({"prompt": asdict(prompt), "first_chunk": first_chunk})
    return {"prompt_token_ids": [FRAME_TOKEN], "additional_information": {_KEY: [payload]}}


def unpack(information: dict[str, Any], kind: type[Prompt]) -> tuple[Prompt, int | None] | None:
    """None for a request that did not come through our adapter."""
    if _KEY not in information:
        return None
    payload = json.loads(information[_KEY][0])
    return kind(**payload["prompt"]), payload["first_chunk"]
