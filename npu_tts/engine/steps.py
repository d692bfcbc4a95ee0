"""What both schedulers need to keep one request's trouble from the others."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

logger = logging.getLogger(__name__)


class BetweenSteps:
    """Holds cancellations back while a step is under way.

    The garbage collector may close an abandoned stream at any allocation, on the thread that is in the step and holds
    the lock. To free that stream's slot there and then would shift the rows of the batch.
    """

    def __init__(self) -> None:
        self._in_step = False
        self._due: deque[Callable[[], None]] = deque()

    def run(self, action: Callable[[], None]) -> None:
        """Now, or as soon as the step is over."""
        with self.step():
            self._due.append(action)

    @contextmanager
    def step(self) -> Iterator[None]:
        nested, self._in_step = self._in_step, True
        try:
            yield
        finally:
            try:
                while self._due and not nested:
                    self._due.popleft()()
            finally:
                self._in_step = nested


def survive(error: BaseException, device: torch.device) -> None:
    """After a prompt has raised `error`. The others go on, unless it is an interrupt or the device has failed."""
    if not isinstance(error, Exception):
        raise error
    logger.error("A prompt could not be read.", exc_info=error)
    torch.get_device_module(device).synchronize(device)  # a device that has failed raises again
