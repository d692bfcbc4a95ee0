"""Tells the user how a self-check is getting on. A first start takes minutes, and silence would look like a hang."""

import logging
import time

from npu_tts.engine.selfcheck.journal import STARTING, Entry

logger = logging.getLogger(__name__)

_EVERY_SECONDS = 5


def tell(message: str, *args: object) -> None:
    """A program that has set up no logging shows only warnings, and its user needs to see this too."""
    logger.log(logging.INFO if logger.hasHandlers() else logging.WARNING, message, *args)


class Progress:
    def __init__(self) -> None:
        self._started = self._told = time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() - self._told >= _EVERY_SECONDS

    def show(self, entry: Entry) -> None:
        self._told = time.monotonic()
        doing = entry.doing if entry.path in ("", STARTING) else f"{entry.path} is {entry.doing}"
        tell("Self-check, %.0f s: %s. Trials passed: %d.", self._told - self._started, doing, entry.passed)
