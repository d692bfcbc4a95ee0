"""Each way to make speech, with its shipped defaults, behind one call: so many frames of one text.

Imports wait until a contender is loaded, because they live in different environments.
"""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

Speak = Callable[[int], Any]  # frames, to their samples on the host

# VoxCPM's makers allow six frames for each token of text.
TEXT = "The quick brown fox jumps over the lazy dog, and runs far away."
VOICE = "ryan"
POSITIONS = 2048  # the room in faster-qwen3-tts's cache by default; ours gets the same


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

    for module in (voxcpm, voxcpm2):  # their loader takes no dtype, and refuses an NPU
        module.pick_runtime_dtype = lambda *given: dtype
        module.resolve_runtime_device = lambda *given: device
    model = VoxCPM.from_pretrained(str(folder), load_denoiser=False, optimize=compiled)
    if compiled and not hasattr(model.tts_model.feat_decoder.estimator, "_orig_mod"):
        raise RuntimeError("voxcpm did not compile, and would be timed eagerly. It needs CUDA and Triton.")
    return lambda frames: model.generate(TEXT, max_len=frames, retry_badcase=False)


def makers(folder: Path, device: str, dtype: str) -> Speak:
    if not is_qwen(folder):
        return _voxcpm(folder, device, dtype, compiled=False)
    import torch
    from qwen_tts import Qwen3TTSModel

    model = Qwen3TTSModel.from_pretrained(str(folder), device_map=device, dtype=getattr(torch, dtype))
    # Their last token never becomes a frame.
    return lambda frames: model.generate_custom_voice(TEXT, VOICE, max_new_tokens=frames + 1)[0][0]


def makers_compiled(folder: Path, device: str, dtype: str) -> Speak:
    """VoxCPM's `optimize=True`: torch.compile with CUDA graphs. qwen-tts has no such path."""
    return _voxcpm(folder, device, dtype, compiled=True)


def faster(folder: Path, device: str, dtype: str) -> Speak:
    from faster_qwen3_tts import FasterQwen3TTS

    model = FasterQwen3TTS.from_pretrained(str(folder), device=device, dtype=dtype, max_seq_len=POSITIONS)
    return lambda frames: model.generate_custom_voice(TEXT, VOICE, "Auto", max_new_tokens=frames)[0][0]


def _serve(folder: Path, *flags: str, **variables: str) -> Speak:
    """The server shares this process's dry run, and so its counts. It ends with this process's group."""
    import httpx
    import numpy as np

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host, port = probe.getsockname()
    command = Path(sys.executable).with_name("vllm"), "serve", folder, "--omni", "--host", host, "--port", str(port)
    server = subprocess.Popen([*command, *flags], env=os.environ | variables, stdin=subprocess.DEVNULL)
    client = httpx.Client(base_url=f"http://{host}:{port}", timeout=None, trust_env=False)
    body = {"input": TEXT, "response_format": "pcm"}
    body |= {"voice": VOICE} if is_qwen(folder) else {}

    def speak(frames: int) -> Any:
        response = client.post("/v1/audio/speech", json=body | {"max_new_tokens": frames})
        if response.is_error:
            raise RuntimeError(f"The server answered {response.status_code}: {response.text}")
        return np.frombuffer(response.content, "<i2")

    while server.poll() is None:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return speak
        time.sleep(0.5)
    raise RuntimeError(f"vllm serve ended with status {server.returncode}.")


def ours_served(folder: Path, device: str, dtype: str) -> Speak:
    return _serve(folder, NPU_TTS_DISABLE="0")


def stock(folder: Path, device: str, dtype: str) -> Speak:
    if is_qwen(folder):
        return _serve(folder, NPU_TTS_DISABLE="1")
    # Its warm-up waits for a stop that these weights never give. A request's own limit replaces this one.
    (package,) = importlib.util.find_spec("vllm_omni").submodule_search_locations  # type: ignore[union-attr, misc]
    short = [{"stage_id": 0, "default_sampling_params": {"max_tokens": 4}}]
    overlay = Path("stock.yaml").absolute()
    overlay.write_text(json.dumps({"base_config": f"{package}/deploy/voxcpm2.yaml", "stages": short}))
    return _serve(folder, "--deploy-config", str(overlay), NPU_TTS_DISABLE="1")


LOADERS = {load.__name__: load for load in (ours, makers, makers_compiled, faster, ours_served, stock)}
SERVED = ("ours_served", "stock")
