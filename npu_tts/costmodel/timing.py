"""Turns a kernel's work into a range of microseconds on a chip."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from npu_tts.costmodel import constants
from npu_tts.costmodel.constants import CLASSES, REFERENCE, KernelClass
from npu_tts.costmodel.ranges import Range
from npu_tts.costmodel.work import Work
from npu_tts.platform.chips import Chip

_RAMP_BYTES = 64 << 10  # a kernel of about this size starts all the cores, and a tiny one starts only one
_SMALLEST_KEPT = 256 << 10  # the L2 model ignores tensors below this size
# A matmul's weight is in the L2 cache with this share, at the low, middle and high end of the range.
Hits = tuple[float, float, float]
COLD: Hits = (0, 0, 0)


def terms(work: Work, chip: Chip, hit: float = 0) -> tuple[float, ...]:
    """What each constant of the kernel's class is multiplied by. The fit uses the same terms."""
    speed, kind = chip.speed, CLASSES[work.kind]
    cores = speed.cube_cores if kind.unit == "cube" else speed.vector_cores
    rounds = math.ceil(work.items / cores)
    flops = work.flops * rounds * cores / work.items if work.items and kind.unit == "vector" else work.flops
    nbytes = work.nbytes - work.weight * hit * (1 - 1 / constants.L2_SPEEDUP)
    peaks = REFERENCE.peak(kind.unit) / speed.peak(kind.unit)
    memory = 1 if kind.unit == "host" else REFERENCE.bandwidth / speed.bandwidth
    ramp = -math.expm1(-work.nbytes / _RAMP_BYTES)
    each = speed.overhead
    return each, each * ramp, nbytes * memory / 1e6, flops * peaks / 1e9, each * rounds * work.passes


def middle(kind: KernelClass, factors: Sequence[float]) -> float:
    return sum(constant * factor for constant, factor in zip(kind.costs, factors, strict=True))


def kernel_time(work: Work, chip: Chip, hits: Hits = COLD) -> Range:
    kind, doubt = CLASSES[work.kind], chip.speed.doubt
    low, mid, high = (middle(kind, terms(work, chip, hit)) for hit in hits)
    layout = constants.NZ_FACTOR if work.tiled else 1
    return Range(low * kind.spread[0] / doubt, mid, high * kind.spread[1] * doubt).times(layout)


def gap(before: Work | None, work: Work) -> Range:
    """The idle time before a kernel in a replay."""
    if before is None:
        return constants.REPLAY_START
    return constants.MIXED_GAP if CLASSES[before.kind].mixed or CLASSES[work.kind].mixed else constants.GAP


class L2Cache:
    """Follows which weights a chip's L2 cache still holds.

    A weight can be there only if less than the cache's size has been read since. Its replacement policy is not
    published. So the low estimate keeps all that fits, the high one keeps nothing, and the middle one keeps less and
    less once the cache is half full.
    """

    def __init__(self, chip: Chip) -> None:
        self._capacity, self._held = chip.speed.l2_mib << 20, 0
        self._sizes: OrderedDict[Hashable, int] = OrderedDict()  # the last one used is at the end

    def read(self, work: Work, weight: Hashable) -> Hits:
        """`weight` identifies the kernel's weight. Activations count by their size, since their memory is reused."""
        hits = self._hits(weight) if work.weight else COLD
        for key, size in ((weight, work.weight), (other := int(work.nbytes) - work.weight, other)):
            if size >= _SMALLEST_KEPT:
                self._held += size - self._sizes.pop(key, 0)
                self._sizes[key] = size
        while self._held > self._capacity:
            self._held -= self._sizes.popitem(last=False)[1]
        return hits

    def _hits(self, weight: Hashable) -> Hits:
        if weight not in self._sizes:
            return COLD
        since = 0
        for key, size in reversed(self._sizes.items()):
            since += size
            if key == weight:
                break
        return 1, round(min(1, 2 - 2 * since / self._capacity), 1), 0
