"""embedded.py MODEL REQUESTS.json OUT.npz: the embedded engine's audio for each request, alone.

For a request with the name "cost", it saves the cost of a frame instead, in the order of `KEYS`.
"""

import json
import sys
from pathlib import Path

import numpy as np

import npu_tts
from npu_tts.dryrun import counting
from tests.budget import per_frame_from_chunks

options, requests = json.loads(Path(sys.argv[2]).read_text())
model = npu_tts.load(sys.argv[1], **{"batch_size": 1, "max_length": 256} | options)


def cost(request):
    runs = []
    for frames in (4, 8, 12):
        with counting() as counts:
            model.speak(**request, max_frames=frames)
        runs.append(counts)
    return [*per_frame_from_chunks(*runs).values()]


results = {name: cost(each) if name == "cost" else model.speak(**each).audio for name, each in requests.items()}
np.savez(sys.argv[3], **results)
