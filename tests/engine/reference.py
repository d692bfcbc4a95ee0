"""Speech on the plain path: no graphs, no fused operators, one slot, the CPU.

The runs for each chip compare with the same speeches, so each is made once and kept in the shared folder.
"""

import functools
import hashlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from filelock import FileLock
from torch.utils._python_dispatch import _disable_current_modes

import npu_tts
from tests.support import clear_of_ties


@functools.cache
def _plain_model(folder, max_length):
    return npu_tts.load(folder, device="cpu", batch_size=1, max_length=max_length, graphs=False, fused=False)


def plain_speech(folder, max_length, request):
    """The request to use, whose seed may have changed, and its speech. A clip must be the fixture `clip`."""
    key = repr((max_length, replace(request, ref_audio=request.ref_audio and "clip")))
    file = folder.with_name(f"{folder.name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.npz")
    with FileLock(f"{file}.lock"):
        if not file.exists():
            with _disable_current_modes():  # the dry run would slow each CPU operator down
                seeded, speech = clear_of_ties(_plain_model(folder, max_length), request)
            np.savez(file, seed=seeded.seed, audio=speech.audio, finish=speech.finish)
    with np.load(file) as kept:
        speech = SimpleNamespace(audio=kept["audio"], finish=str(kept["finish"]))
        return replace(request, seed=int(kept["seed"])), speech
