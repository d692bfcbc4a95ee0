"""Run under the dry run: prints what each token costs, for a stream of 100 after a saved clip of 20.

python -m tests.models.cosyvoice.counts FOLDER...
"""

import importlib
import json
import sys

import torch

import npu_tts
from npu_tts.dryrun import counting
from tests.budget import KEYS

TOKENS = 100


def count(folder):
    """On 310P, a cache as small as that of one short slot would make attention take more calls."""
    chip_has_grouped_heads = "310P" not in torch.npu.get_device_name(0)
    model = npu_tts.load(folder, batch_size=1 if chip_has_grouped_heads else 8, max_length=256)
    prompt = model.frontend.prepare(npu_tts.Request.of("Hello there.", voice="ada", seed=1, max_frames=TOKENS))
    with counting() as added:
        job = model.engine.submit(prompt, first_chunk=1)
        assert sum(map(len, model.engine.stream(job))) == TOKENS * model.engine.frame_samples
    assert not added["graphs"] and not model.engine.target.policy.fallbacks
    return {key: added[key] / TOKENS for key in KEYS}


if __name__ == "__main__":
    importlib.import_module("torch_npu")
    # Each call is still checked and counted. No count depends on a value, and to compute those takes most of the time.
    importlib.import_module("npu_tts.dryrun.capture").issue = lambda step: None
    print(json.dumps([count(folder) for folder in sys.argv[1:]]))
