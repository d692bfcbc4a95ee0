"""Patches that let vllm-ascend and vLLM-Omni start under the dry run. They are never active on a card."""

import os
import sys
from types import ModuleType
from typing import Any

from npu_tts.dryrun.counters import run_folder
from npu_tts.platform.chips import family_of
from npu_tts.platform.imports import after_import
from npu_tts.platform.releases import installed, minor_of

_LOOPBACK = "127.0.0.1"
# CANN's Python binding and vllm-ascend's compiled parts. They are imported always, and these models never call them.
_ABSENT = (
    *("acl", "acl.rt", "fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc"),
    *("vllm_ascend.vllm_ascend_C", "vllm_ascend.meta_registration"),
)


class _Empty(ModuleType):
    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


def install() -> None:
    _stay_on_this_machine()
    sys.modules.update({name: _Empty(name) for name in _ABSENT})
    if len({minor_of(installed(name) or "") for name in ("vllm", "vllm-ascend")}) > 1:
        # No vllm-ascend goes with this vLLM. Its patches for other models do not import, and our runner needs none.
        sys.modules["vllm_ascend.patch.worker"] = _Empty("vllm_ascend.patch.worker")
    os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"  # what is compiled around stand-ins must not reach a card

    @after_import("torch_npu.op_plugin.atb._atb_ops")
    def skip_atb_library(module: Any) -> None:
        module._register_atb_extensions = lambda: None

    @after_import("vllm_ascend._build_info")
    def build_for_this_chip(module: Any) -> None:
        """vllm-ascend has an image for each chip family. In their Python code, they differ only in this name."""
        if build := family_of(os.environ["NPU_TTS_DRY_RUN_SOC"]).ascend_build:
            module.__device_type__ = build

    @after_import("vllm_ascend.worker.worker")
    def skip_atb_warm_up(module: Any) -> None:
        module.NPUWorker._warm_up_atb = lambda worker: None

    @after_import("vllm_omni.engine.stage_init_utils")
    def lock_this_run_alone(module: Any) -> None:
        """Each dry run has a card of its own."""
        module.device_init_lock_path = lambda device, *args: str(run_folder() / f"device{device}.lock")

    @after_import("vllm_ascend.utils")
    def stand_in_for_kernels(module: Any) -> None:
        from npu_tts.dryrun import stock_kernels

        module._DEVICE_PRINT_OP_REGISTERED = True
        stock_kernels.install()


def _stay_on_this_machine() -> None:
    """Switches off usage statistics, and the socket to a public address by which upstream finds its own address."""
    os.environ.update(
        VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP=_LOOPBACK, VLLM_LOOPBACK_IP=_LOOPBACK, GLOO_SOCKET_IFNAME="lo"
    )

    @after_import("vllm_omni.engine.stage_engine_core_client")
    def stage_address(module: Any) -> None:
        module.StageEngineCoreClientBase._detect_local_ip = staticmethod(lambda: _LOOPBACK)

    @after_import("vllm_ascend.distributed.weight_transfer.npu_ipc_engine")
    def weight_transfer_address(module: Any) -> None:
        module.get_ip = lambda: _LOOPBACK
