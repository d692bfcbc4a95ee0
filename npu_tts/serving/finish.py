"""Tells a client why its speech ended. Upstream does not say when `max_new_tokens` has cut the speech short."""

from typing import Any

from vllm_omni.entrypoints.openai.protocol.audio import BatchSpeechResponse, SpeechBatchItemResult, SpeechTokenUsage

HEADER = "X-NPU-TTS-Finish-Reason"
KEY = "npu_tts_finish_reason"  # a key in the parameters that upstream carries from a request to its response


class _Usage(SpeechTokenUsage):
    finish_reason: str  # "stop" or "length", as for a completion


# Pydantic writes only the fields of a declared type, so the batch route has to declare ours.


class _Item(SpeechBatchItemResult):
    usage: _Usage | None = None


class _Batch(BatchSpeechResponse):
    results: list[_Item]


def report_on(server: Any) -> None:
    """Add the reason to the usage. Only the usage reaches the headers, the last event and the items of a batch."""
    stock = type(server)

    def usage(request: Any, parameters: dict[str, Any], output_tokens: int) -> _Usage:
        counts = stock._build_speech_usage(server, request, parameters, output_tokens)
        return _Usage(**dict(counts), finish_reason=parameters[KEY])

    def headers(usage: _Usage | None) -> dict[str, str]:
        return stock._build_speech_usage_headers(usage) | ({HEADER: usage.finish_reason} if usage else {})

    async def batch(request: Any) -> Any:
        answer = await stock.create_speech_batch(server, request)
        if not isinstance(answer, BatchSpeechResponse):
            return answer
        return _Batch(**dict(answer) | {"results": [_Item(**dict(item)) for item in answer.results]})

    server._build_speech_usage, server._build_speech_usage_headers, server.create_speech_batch = usage, headers, batch
