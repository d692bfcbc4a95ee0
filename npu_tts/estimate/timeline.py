"""The host and the device work side by side. This follows both, at the three ends of the estimate at once."""

from npu_tts.costmodel import constants
from npu_tts.costmodel.ranges import ZERO, Range
from npu_tts.dryrun.clock import Nanoseconds
from npu_tts.dryrun.runtime import library


class Timeline:
    """The host's time is its thread's measured CPU time, plus the estimated time inside CANN. All is in nanoseconds.

    The device starts a launch when it is free and the host has sent it. A wait lasts until the device is free.
    """

    def __init__(self, end: int) -> None:
        """`now` reads the clock at this end of the range."""
        self._end = end
        self._host, self._device = [0.0] * 3, [0.0] * 3
        self._counted_up_to = library.standin_host_ns()
        self.measured_ns = 0
        self.readings: dict[float, Range] = {}  # all three times, by the one that `now` gave

    def _work_until(self, host_ns: int, extra_us: Range) -> None:
        spent, self._counted_up_to = max(0, host_ns - self._counted_up_to), max(host_ns, self._counted_up_to)
        self.measured_ns += spent
        self._host = [time + spent + 1000 * extra for time, extra in zip(self._host, extra_us, strict=True)]

    def launched(self, host_ns: int, time: Nanoseconds) -> None:
        self._work_until(host_ns, constants.CANN_LAUNCH)
        self._device = [max(free, sent) + run for free, sent, run in zip(self._device, self._host, time, strict=True)]

    def waited(self, host_ns: int) -> None:
        self._work_until(host_ns, ZERO)
        ends = zip(self._host, self._device, constants.WAIT, strict=True)
        self._host = [max(host, device) + 1000 * wait for host, device, wait in ends]

    def excuse(self, since_ns: int) -> None:
        self._work_until(since_ns, ZERO)
        self._counted_up_to = library.standin_host_ns()

    def now(self) -> float:
        """The host's clock in seconds."""
        self._work_until(library.standin_host_ns(), ZERO)
        reading = Range(*self._host).times(1e-9)
        self.readings[reading[self._end]] = reading
        self._counted_up_to = library.standin_host_ns()
        return reading[self._end]

    def between(self, earlier: float, later: float, share: float) -> float:
        """The time at this share of the way from one reading of `now` to another."""
        start = self.readings[earlier]
        reading = Range(*(a + share * (b - a) for a, b in zip(start, self.readings[later], strict=True)))
        self.readings[reading[self._end]] = reading
        return reading[self._end]
