"""Runs a function before or after each call of a function in another package."""

import functools
from collections.abc import Callable
from typing import Any


def after_call(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """After each call of `owner.name`, call `hook` with its result and its arguments."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        hook(result, *args, *kwargs.values())
        return result

    setattr(owner, name, wrapper)


def before_call(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Before each call of `owner.name`, call `hook` with its arguments."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        hook(*args, *kwargs.values())
        return real(*args, **kwargs)

    setattr(owner, name, wrapper)
