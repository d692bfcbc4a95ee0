"""Runs a function after something in another package has happened: an import, or a call."""

import functools
from collections.abc import Callable
from typing import Any

from npu_tts.platform.imports import after_import

__all__ = ["after_import", "follow"]


def follow(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """After each call of `owner.name`, call `hook` with its result and its arguments."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def followed(*args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        hook(result, *args, *kwargs.values())
        return result

    setattr(owner, name, followed)
