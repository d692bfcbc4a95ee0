"""With this folder on PYTHONPATH, a dry run computes no values, and what is left is the host's own work.

Every call still goes through the real torch-npu and is counted. Device memory is never written, so it reads as zeros.
The dry run's clock is off too, because a benchmark's wall time would include its work.
"""

from typing import Any

from npu_tts.platform import host
from npu_tts.platform.imports import after_import


@after_import("npu_tts.dryrun.dispatch")
def _count_only(dispatch: Any) -> None:
    def attach() -> None:
        host.triton_launcher = lambda *args, **kwargs: dispatch.runtime.count_launch("triton")
        dispatch.runtime.library.standin_attach()
        dispatch.runtime.library.standin_enter(True)  # this tells the runtime to drop uploads

    dispatch.attach = attach
    dispatch.capture.issue = lambda step: None
    dispatch.launch = lambda *args, **kwargs: dispatch.runtime.count_launch("stand_in")
    dispatch.clock.launch = lambda kind, work: dispatch.runtime.count_launch(kind)
    dispatch.launch_log.operands_of = lambda values: []


@after_import("vllm_omni.model_executor.stage_input_processors.qwen3_tts")
def _keep_every_frame(stock: Any) -> None:
    """Stock reads from the device whether a frame is valid, and a zero would keep them all from its vocoder."""
    is_valid = stock._should_append_async_frame
    stock._should_append_async_frame = lambda *args: is_valid(*args) or True
