"""Wraps vLLM-Omni's API server in our checks. They apply to our pipeline, and to the stock stages of known models."""

import asyncio
import functools
import math
import os
from contextlib import suppress
from typing import Any

from npu_tts.config import models
from npu_tts.errors import InputError
from npu_tts.platform.imports import after_import

DICTIONARY_VARIABLE = "NPU_TTS_DICTIONARY"


def runs_ours(engine: Any) -> bool:
    return str(getattr(engine.model_config, "model_stage", "")).startswith("npu_tts")


def _is_known(model: str) -> bool:
    with suppress(InputError):
        return models.find(model) is not None
    return False


async def _refuse_sleep(*args: Any, **kwargs: Any) -> None:
    raise InputError(
        "npu-tts cannot sleep at any level: its graphs hold the addresses of its weights. Stop the server."
    )


async def _serve(stock: Any, app: Any, *args: Any, **kwargs: Any) -> Any:
    from npu_tts.serving import delivery, media, protocol, session, streams
    from npu_tts.serving.admission import Admission, queue_size
    from npu_tts.serving.watchdog import Watchdog

    engine, speech = app.state.engine_client, app.state.openai_serving_speech
    if runs_ours(engine):
        engine.sleep = _refuse_sleep
        protocol.install(app)
        delivery.install(speech)
        app.state.openai_streaming_speech = session.Handler(speech)
    elif os.environ.get(DICTIONARY_VARIABLE):
        raise InputError(f"The stock stages would ignore {DICTIONARY_VARIABLE}. Unset it, or use our pipeline.")
    (stage, *_), most = engine.engine.stage_pools, math.inf
    if runs_ours(engine):
        most = len(stage.clients) * (engine.vllm_config.scheduler_config.max_num_seqs + queue_size())
        most = math.ceil(most / getattr(app.state, "api_server_count", 1))
    await media.install(speech)
    watchdog = Watchdog(engine, runs_ours(engine))
    watching = asyncio.create_task(watchdog.run())
    admission = Admission(streams.Reporter(app, speech), watchdog, most)
    try:
        with admission.draining_first(app.state.args.shutdown_timeout):
            return await stock(admission, *args, **kwargs)
    finally:
        watching.cancel()


def install() -> None:
    @after_import("vllm_omni.entrypoints.openai.api_server")
    def wrap(module: Any) -> None:
        stock = module.serve_http

        @functools.wraps(stock)
        def serve_http(app: Any, *args: Any, **kwargs: Any) -> Any:
            known = runs_ours(app.state.engine_client) or _is_known(app.state.args.model)
            return _serve(stock, app, *args, **kwargs) if known else stock(app, *args, **kwargs)

        module.serve_http = serve_http
