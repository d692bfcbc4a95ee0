"""Runs a GPU contender on the CPU: `python -m tests.bench.without_a_gpu NAME FOLDER`. Prints the samples of two runs.

The peers' own code runs whole. Only CUDA is played: a graph replays by running its step again, and torch.compile
traces as usual but generates no code.
"""

import json
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

from npu_tts.platform.host import hide_unusable_torch_npu

hide_unusable_torch_npu()
import torch  # noqa: E402

from benchmarks.contenders import LOADERS  # noqa: E402


class PassesForCuda(str):
    def startswith(self, prefix):
        return prefix == "cuda" or super().startswith(prefix)

    def __ne__(self, other):
        return other != "cuda" and super().__ne__(other)


def play_graphs():
    from faster_qwen3_tts import model, predictor_graph, talker_graph

    for name in ("synchronize", "device", "Stream", "stream", "current_stream", "graph"):
        setattr(torch.cuda, name, mock.MagicMock())
    torch.cuda.current_device, torch.cuda.CUDAGraph = lambda: 0, mock.Mock
    torch.cuda.is_available = lambda: sys._getframe(1).f_globals is vars(model)
    for owner, step in ((predictor_graph.PredictorGraph, "_full_loop"), (talker_graph.TalkerGraph, "_decode_step")):

        def capture(self, real=owner.capture, step=step, **options):
            real(self, **options)
            self.graph.replay = getattr(self, step)

        owner.capture = capture


def play_compiler():
    import voxcpm  # noqa: F401  # before Triton seems to be there

    real = torch.compile

    def trace(function, mode, **options):
        sys.modules.pop("triton", None)  # voxcpm has seen it by now, and torch must not
        return real(function, backend="eager", **options)

    torch.compile, sys.modules["triton"] = trace, ModuleType("triton")


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    play_graphs() if name == "faster" else play_compiler()
    speak = LOADERS[name](Path(folder), PassesForCuda("cpu"), "bfloat16")
    print(json.dumps([len(speak(frames)) for frames in (3, 7)]))
