"""vLLM-Omni's scheduler, changed so that only the worker decides when and how a request ends."""

from typing import Any

from vllm.v1.request import RequestStatus
from vllm_omni.core.sched.omni_ar_scheduler import OmniARScheduler

from npu_tts.serving import wire


class Scheduler(OmniARScheduler):
    """Without this, a request that fails or is capped would end like any other: a 200 with cut audio."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The engine decides who begins. If it sees that requests are waiting, it launches each step earlier.
        self.max_num_running_reqs *= 2

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        scheduled = super().schedule(*args, **kwargs)
        _, scheduled.npu_tts_waiting = self.get_request_counts()  # the worker does not see these requests
        return scheduled

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        self._errors: dict[str, str] = getattr(model_runner_output, "errors", {})
        self._capped: set[str] = getattr(model_runner_output, "capped", set())
        return super().update_from_output(scheduler_output, model_runner_output)

    def _update_request_with_output(self, request: Any, tokens: list[int], **kwargs: Any) -> tuple[list[int], bool]:
        """Keep a running request at one output token, and add its other tokens when it ends.

        vLLM stops a request at `max_model_len` tokens, but the speech of a split text can be longer than that.
        """
        tokens = [] if tokens == [wire.IDLE_TOKEN] else tokens
        pending = getattr(request, "npu_tts_pending", 0) + len(tokens)
        if wire.END_TOKEN not in tokens[-1:]:
            if request.num_output_tokens or not tokens:
                request.num_computed_tokens -= 1
            else:
                request.append_output_token_ids(wire.FRAME_TOKEN)
                pending -= 1
            request.npu_tts_pending = pending
            return tokens, False
        request.append_output_token_ids([wire.FRAME_TOKEN] * (pending - 1))
        super()._update_request_with_output(request, tokens[-1:], **kwargs)
        if request.request_id in self._errors:
            request.status, request.stop_reason = RequestStatus.FINISHED_ERROR, self._errors[request.request_id]
        elif request.request_id in self._capped:
            request.status, request.stop_reason = RequestStatus.FINISHED_LENGTH_CAPPED, None
        return tokens, True
