"""The base class and helpers of our two ASGI middlewares, in `admission` and `streams`."""

import json
from contextlib import suppress
from typing import Any

from starlette.types import Message, Scope


class Middleware:
    """vLLM's launcher reads the app's `state` and `routes`, so those pass through."""

    def __init__(self, app: Any) -> None:
        self._app = app

    def __getattr__(self, name: str) -> Any:
        return getattr(self._app, name)


def is_speech(scope: Scope) -> bool:
    return "/v1/audio/speech" in scope.get("path", "")


def event_in(message: Message) -> dict[str, Any]:
    """The JSON object of a WebSocket's text frame. It is empty for any other message."""
    with suppress(ValueError, RecursionError):  # upstream tells the client what is wrong with it
        if isinstance(event := json.loads(message.get("text") or "null"), dict):
            return event
    return {}
