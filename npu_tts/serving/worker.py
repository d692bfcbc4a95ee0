"""vLLM-Omni's Ascend worker, with our runner and without vLLM's KV cache."""

from typing import Any

from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.cpu_binding import bind_cpus
from vllm_omni.platforms.npu.worker.npu_ar_worker import NPUARWorker

from npu_tts.serving import logger
from npu_tts.serving.runner import Runner


class Worker(NPUARWorker):
    model_runner_cls = Runner

    def get_kv_cache_spec(self) -> dict[str, Any]:
        """With no cache to plan, vLLM skips its memory profiling. The engine has allocated its own."""
        return {}

    def get_supported_kv_cache_layouts(self) -> Any:
        return WorkerBase.get_supported_kv_cache_layouts(self)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """vLLM has no KV cache to allocate."""

    def npu_tts_facts(self) -> dict[str, Any]:
        return self.model_runner.facts()

    def npu_tts_load(self) -> dict[str, Any]:
        return self.model_runner.load()

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """The engine warmed up when it loaded. This only binds the worker to its card's CPUs, as upstream does."""
        if get_ascend_config().enable_cpu_binding:
            try:
                bind_cpus(self.local_rank, npu_id=current_platform.device_id_to_physical_device_id(self.local_rank))
            except Exception as error:  # as upstream: a container may hide the topology
                logger.warning("This worker is not bound to its card's CPUs: %s", error)
        return CompilationTimes(language_model=0.0, encoder=0.0)
