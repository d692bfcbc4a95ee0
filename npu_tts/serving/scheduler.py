"""vLLM-Omni's scheduler, with a way for the worker to fail one request."""

from typing import Any

from vllm.v1.request import RequestStatus
from vllm_omni.core.sched.omni_ar_scheduler import OmniARScheduler


class Scheduler(OmniARScheduler):
    """Without this, a request that fails midway would end like any other: a 200 with cut audio."""

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        self._errors: dict[str, str] = getattr(model_runner_output, "errors", {})
        return super().update_from_output(scheduler_output, model_runner_output)

    def _update_request_with_output(self, request: Any, *args: Any, **kwargs: Any) -> tuple[list[int], bool]:
        tokens, stopped = super()._update_request_with_output(request, *args, **kwargs)
        if request.status == RequestStatus.FINISHED_LENGTH_CAPPED:  # by vLLM's count, not the engine's
            self._errors.setdefault(request.request_id, "The request outlasted max_model_len. Split the text.")
        if request.request_id not in self._errors:
            return tokens, stopped
        request.status, request.stop_reason = RequestStatus.FINISHED_ERROR, self._errors[request.request_id]
        return tokens, True
