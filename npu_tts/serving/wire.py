"""The format in which a request passes from the API server to the worker, and its audio comes back."""

import json
from typing import Any

import numpy as np
import torch

from npu_tts.engine.conversion import Output
from npu_tts.engine.job import Job
from npu_tts.engine.parts import PromptSequence
from npu_tts.models import Prompt

# vLLM counts tokens, so the worker reports one for each frame. The last one of a request is END_TOKEN.
# In a step that gives a request nothing, it reports IDLE_TOKEN, which our scheduler drops.
FRAME_TOKEN, END_TOKEN, IDLE_TOKEN = 0, 1, 2
_KEY = "npu_tts"
ENDS, VOICE = f"{_KEY}_ends", f"{_KEY}_voice"  # these come back with the last audio of a job


def pack(sequence: PromptSequence, first_chunk: int | None) -> dict[str, Any]:
    """Build a vLLM prompt. Its one token is a placeholder, and the real prompts are attached as JSON and tensors."""
    prompts = []
    information: dict[str, Any] = {}
    for part, prompt in enumerate(sequence.prompts):
        arrays = {name: value for name, value in vars(prompt).items() if isinstance(value, np.ndarray)}
        prompts.append([{name: value for name, value in vars(prompt).items() if name not in arrays}, list(arrays)])
        information |= {f"{_KEY}_{part}_{name}": torch.tensor(array) for name, array in arrays.items()}
    details = sequence.continues_first, sequence.cap, sequence.output.stretch, sequence.adds_to_opening
    payload = json.dumps([prompts, *details, first_chunk])
    return {"prompt_token_ids": [FRAME_TOKEN], "additional_information": information | {_KEY: [payload]}}


def unpack(information: dict[str, Any], kind: type[Prompt]) -> tuple[PromptSequence, int | None] | None:
    """Return None for a request that did not come through our adapter."""
    if _KEY not in information:
        return None
    packed, continues_first, cap, stretch, adds_to_opening, first_chunk = json.loads(information[_KEY][0])
    prompts = (
        kind(**plain, **{name: information[f"{_KEY}_{part}_{name}"].numpy() for name in arrays})
        for part, (plain, arrays) in enumerate(packed)
    )
    sequence = PromptSequence(tuple(prompts), continues_first, cap, Output(stretch), adds_to_opening=adds_to_opening)
    return sequence, first_chunk


def take_audio(job: Job, sample_rate: torch.Tensor) -> dict[str, torch.Tensor] | None:
    """Removes the job's new audio and packs it. A finished job also says where its parts end, and gives its voice."""
    packed: dict[str, torch.Tensor] = {}
    if job.chunks:
        packed |= {"model_outputs": torch.from_numpy(np.concatenate(job.chunks)), "sr": sample_rate}
        job.chunks.clear()
    if job.finish:
        packed |= {ENDS: torch.tensor(job.ends), "sr": sample_rate}
    if job.finish and job.sequence.adds_to_opening and job.voice is not None:
        packed[VOICE] = torch.from_numpy(job.voice)
    return packed or None
