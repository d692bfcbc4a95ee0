"""With this folder on PYTHONPATH, a dry run computes no values, and what is left is the host's own work.

Every call still goes through the real torch-npu and is counted. Device memory is never written, so it reads as zeros.
"""

from typing import Any

from npu_tts.platform.imports import after_import


@after_import("npu_tts.dryrun.shadow")
def _count_only(shadow: Any) -> None:
    def attach() -> None:
        shadow.runtime.library.standin_attach()
        shadow.runtime.library.standin_enter(True)  # "values follow", so uploads are dropped. They never do

    shadow.attach = attach
    shadow.capture.issue = lambda step: None
    shadow.launch = lambda *args, **kwargs: shadow.runtime.count_launch()


@after_import("vllm_omni.model_executor.stage_input_processors.qwen3_tts")
def _keep_every_frame(stock: Any) -> None:
    """Stock reads from the device whether a frame is valid, and a zero would keep them all from its vocoder."""
    is_valid = stock._should_append_async_frame
    stock._should_append_async_frame = lambda *args: is_valid(*args) or True
