"""embedded.py MODEL REQUESTS.json OUT.npz: the embedded engine's audio for each request, alone."""

import json
import sys
from pathlib import Path

import numpy as np

import npu_tts

options, requests = json.loads(Path(sys.argv[2]).read_text())
model = npu_tts.load(sys.argv[1], **{"batch_size": 1, "max_length": 256} | options)
np.savez(sys.argv[3], **{name: model.speak(**request).audio for name, request in requests.items()})
