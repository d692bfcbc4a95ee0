"""Adds a route that says what this server runs on. `npu-tts bench --url` stores the answer with its results."""

import sys
from typing import Any

from fastapi import HTTPException, Request

from npu_tts.serving.api import runs_ours
from npu_tts.tracing.facts import STATUS_PATH


async def _status(request: Request) -> dict[str, Any]:
    """Return the facts of the first replica."""
    engine = request.app.state.engine_client
    if not runs_ours(engine):
        raise HTTPException(404, "This server runs vLLM-Omni's own pipeline.")
    by_replica = await engine.collective_rpc("npu_tts_facts")
    return by_replica[0][0]


def install() -> None:
    """Add the route if this process is an API server. Only such a process has imported `api_server`."""
    if api := sys.modules.get("vllm_omni.entrypoints.openai.api_server"):
        api.router.add_api_route(STATUS_PATH, _status)
