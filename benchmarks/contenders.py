"""The programs that are compared. Each runs with its own defaults, and makes a given number of frames of one text.

A contender imports its packages only when it is loaded, because they are installed in different environments.
"""

import importlib.util
import json
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from npu_tts.platform.child import Child
from npu_tts.platform.speech_client import SpeechClient

Speak = Callable[[int], Any]  # takes a number of frames, and returns their samples on the host

# VoxCPM's reference implementation allows six frames for each token of text.
TEXT = "The quick brown fox jumps over the lazy dog, and runs far away."
VOICE = "ryan"
POSITIONS = 2048  # the default length of faster-qwen3-tts's KV cache. Ours gets the same


def is_qwen(folder: Path) -> bool:
    return json.loads((folder / "config.json").read_bytes()).get("model_type") == "qwen3_tts"


def ours(folder: Path, device: str, dtype: str) -> Speak:
    import npu_tts

    model = npu_tts.load(folder, device=device, dtype=dtype, batch_size=1, max_length=POSITIONS)
    settings: dict[str, Any] = {"voice": VOICE} if is_qwen(folder) else {"attempts": 1}
    return lambda frames: model.speak(TEXT, seed=1, max_frames=frames, **settings).audio


def _voxcpm(folder: Path, device: str, dtype: str, compiled: bool) -> Speak:
    from voxcpm import VoxCPM
    from voxcpm.model import voxcpm, voxcpm2

    for module in (voxcpm, voxcpm2):  # voxcpm's loader takes no dtype, and refuses an NPU
        module.pick_runtime_dtype = lambda *given: dtype
        module.resolve_runtime_device = lambda *given: device
    model = VoxCPM.from_pretrained(str(folder), load_denoiser=False, optimize=compiled)
    if compiled and not hasattr(model.tts_model.feat_decoder.estimator, "_orig_mod"):
        raise RuntimeError("voxcpm did not compile, and would be timed eagerly. It needs CUDA and Triton.")
    return lambda frames: model.generate(TEXT, max_len=frames, retry_badcase=False)


def reference(folder: Path, device: str, dtype: str) -> Speak:
    if not is_qwen(folder):
        return _voxcpm(folder, device, dtype, compiled=False)
    import torch
    from qwen_tts import Qwen3TTSModel

    model = Qwen3TTSModel.from_pretrained(str(folder), device_map=device, dtype=getattr(torch, dtype))
    # qwen-tts's last token never becomes a frame.
    return lambda frames: model.generate_custom_voice(TEXT, VOICE, max_new_tokens=frames + 1)[0][0]


def reference_compiled(folder: Path, device: str, dtype: str) -> Speak:
    """VoxCPM's `optimize=True`: torch.compile with CUDA graphs. qwen-tts has no such path."""
    return _voxcpm(folder, device, dtype, compiled=True)


def faster(folder: Path, device: str, dtype: str) -> Speak:
    from faster_qwen3_tts import FasterQwen3TTS

    model = FasterQwen3TTS.from_pretrained(str(folder), device=device, dtype=dtype, max_seq_len=POSITIONS)
    return lambda frames: model.generate_custom_voice(TEXT, VOICE, "Auto", max_new_tokens=frames)[0][0]


def _serve(folder: Path, *flags: str, **variables: str) -> Speak:
    """The server runs under this process's dry run, so its launches are counted. It ends with this process's group."""
    import numpy as np

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host, port = probe.getsockname()
    command = Path(sys.executable).with_name("vllm"), "serve", folder, "--omni", "--host", host, "--port", str(port)
    server = Child([*command, *flags], foreground=True, env=os.environ | variables, stdin=DEVNULL)
    client = SpeechClient(f"http://{host}:{port}")
    while not client.is_up():
        if server.wait_for(0.5) is not None:
            raise RuntimeError(f"vllm serve ended with status {server.returncode}.")
    body = {"input": TEXT, "response_format": "pcm"} | ({"voice": VOICE} if is_qwen(folder) else {})
    return lambda frames: np.frombuffer(client.speak(body | {"max_new_tokens": frames}).pcm, "<i2")


def ours_served(folder: Path, device: str, dtype: str) -> Speak:
    return _serve(folder, NPU_TTS_DISABLE="0")


def stock(folder: Path, device: str, dtype: str) -> Speak:
    if is_qwen(folder):
        return _serve(folder, NPU_TTS_DISABLE="1")
    # Stock's warm-up runs until the speech ends, and these weights never end it. A request sets its own limit.
    (package,) = importlib.util.find_spec("vllm_omni").submodule_search_locations  # type: ignore[union-attr, misc]
    short = [{"stage_id": 0, "default_sampling_params": {"max_tokens": 4}}]
    overlay = Path("stock.yaml").absolute()
    overlay.write_text(json.dumps({"base_config": f"{package}/deploy/voxcpm2.yaml", "stages": short}))
    return _serve(folder, "--deploy-config", str(overlay), NPU_TTS_DISABLE="1")


# The keys are the names in --skip and in the stored result.
LOADERS = {
    "ours": ours,
    "makers": reference,
    "makers_compiled": reference_compiled,
    "faster": faster,
    "ours_served": ours_served,
    "stock": stock,
}
SERVED = ("ours_served", "stock")
