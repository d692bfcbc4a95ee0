"""Replaces vLLM's model runner with our engine. One scheduler step is one engine step, which makes several frames."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm_omni.engine.serialization import deserialize_additional_information
from vllm_omni.outputs import OmniModelRunnerOutput

from npu_tts.engine import Job
from npu_tts.engine.summary import paths_off
from npu_tts.serving import logger, startup, wire
from npu_tts.serving.signals import DeferredSignals
from npu_tts.tracing import stage
from npu_tts.tracing.facts import of_engine

_FOREIGN = "This server runs npu-tts, which takes speech requests only. Use /v1/audio/speech, or set NPU_TTS_DISABLE=1."


@dataclass
class StepOutput(OmniModelRunnerOutput):
    errors: dict[str, str] = field(default_factory=dict)  # by request; our scheduler fails these
    capped: set[str] = field(default_factory=set)  # requests that ended at their `max_new_tokens`


class Runner:
    def __init__(self, config: Any, device: torch.device) -> None:
        startup.check(config)
        self._config, self._device = config, device
        self._jobs: dict[str, Job] = {}
        self._counted: Counter[str] = Counter()  # tokens reported so far, by request
        self._signals = DeferredSignals()
        self._unscheduled = 0  # requests that still wait in vLLM's scheduler

    def load_model(self) -> None:
        self._engine = startup.engine_of(self._config, self._device)
        self._sample_rate = torch.tensor(self._engine.sample_rate)
        self._paths_off = paths_off(self._engine.target, self._engine.pool)

    def facts(self) -> dict[str, Any]:
        return of_engine(self._engine)

    def load(self) -> dict[str, Any]:
        """The values of this replica's gauges."""
        load = self._engine.load()
        load["requests_waiting"] += self._unscheduled
        return load | {"fallbacks": len({*self._engine.target.policy.fallbacks}), "paths_off": self._paths_off}

    def execute_model(self, scheduled: Any, intermediate_tensors: None = None) -> Any:
        self._unscheduled = scheduled.npu_tts_waiting
        for request_id in scheduled.finished_req_ids:  # ended, failed, or given up by its client
            del self._counted[request_id]
            if job := self._jobs.pop(request_id, None):
                self._engine.cancel(job)
        errors = {new.req_id: error for new in scheduled.scheduled_new_reqs if (error := self._admit(new))}
        request_ids = list(scheduled.num_scheduled_tokens)
        self._signals.note_step(busy=bool(request_ids))
        if not request_ids:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self._engine.step()

        results = [self._collect(request_id, errors) for request_id in request_ids]
        return StepOutput(
            req_ids=request_ids,
            req_id_to_index={request_id: index for index, request_id in enumerate(request_ids)},
            sampled_token_ids=[tokens for tokens, _ in results],
            multimodal_outputs=[audio for _, audio in results],
            errors=errors,
            capped={request_id for request_id, job in self._jobs.items() if job.finish == "max_frames"},
        )

    def _admit(self, new: Any) -> str | None:
        """Queue a request, or say why not."""
        try:
            information = deserialize_additional_information(new.additional_information)
            if (unpacked := wire.unpack(information, self._engine.family.prompt)) is None:
                return _FOREIGN
            self._jobs[new.req_id] = self._engine.submit(*unpacked)
        except Exception as error:  # nothing has touched the device, so the other requests can go on
            logger.exception("A request could not be queued.")
            return f"The request could not be queued: {error!r}"
        return None

    @stage("audio writing")
    def _collect(self, request_id: str, errors: dict[str, str]) -> tuple[list[int], dict[str, torch.Tensor] | None]:
        """A request's new tokens and audio."""
        job = self._jobs.get(request_id)
        if job is not None and job.error:
            errors[request_id] = job.error
        if job is None or job.error:
            return [wire.END_TOKEN], None
        # Audio that is not streamed is held back, because the engine may retry it.
        if not job.finish and (job.first_chunk is None or not job.chunks):
            return [wire.IDLE_TOKEN], None
        pending = job.frames + (job.finish == "stop") - self._counted[request_id]
        tokens = [wire.FRAME_TOKEN] * (pending - 1) + [wire.END_TOKEN if job.finish else wire.FRAME_TOKEN]
        self._counted[request_id] += len(tokens)
        return tokens, wire.take_audio(job, self._sample_rate)

    # The rest of what a vLLM worker asks of its runner.

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def reset_mm_cache(self) -> None:
        """vLLM's multimodal caches are not used."""

    reset_encoder_cache = reset_mm_cache
