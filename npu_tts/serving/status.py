"""One more route, which says what this server runs on, so that `npu-tts bench --url` can keep that with its times."""

import sys
from typing import Any

from fastapi import HTTPException, Request

from npu_tts.serving.api import runs_ours
from npu_tts.tracing.facts import STATUS_PATH


async def _status(request: Request) -> dict[str, Any]:
    """Of the first replica."""
    engine = request.app.state.engine_client
    if not runs_ours(engine):
        raise HTTPException(404, "This server runs vLLM-Omni's own pipeline.")
    by_replica = await engine.collective_rpc("npu_tts_facts")
    return by_replica[0][0]


def install() -> None:
    """Only an API server has imported this module."""
    if api := sys.modules.get("vllm_omni.entrypoints.openai.api_server"):
        api.router.add_api_route(STATUS_PATH, _status)
