"""The sizes that are fixed at start-up: their limits, and the graphs that they take."""

from npu_tts.errors import InputError
from npu_tts.graph import Buckets, GraphPool
from npu_tts.ops import Target

MAX_SLOTS = 256
LENGTH_STEP = 256
MAX_LENGTH = 32768
MAX_CHUNK_FRAMES = 32


def check_sizes(slots: int, max_length: int, chunk: int) -> None:
    for name, value, most in (
        ("batch size", slots, MAX_SLOTS),
        ("maximum length", max_length, MAX_LENGTH),
        ("chunk size", chunk, MAX_CHUNK_FRAMES),
    ):
        if not isinstance(value, int) or not 1 <= value <= most:
            raise InputError(f"The {name} must be a whole number from 1 to {most}, not {value!r}.")


def plan_graphs(
    target: Target, slots: int, max_length: int, chunk: int, graphs: bool, stage_graphs: bool = False
) -> tuple[GraphPool, Buckets]:
    pool = GraphPool(target.device, None if graphs else 0, stage_graphs, target.policy)
    capacity = -(-max_length // LENGTH_STEP) * LENGTH_STEP
    return pool, Buckets.plan(slots, capacity, chunk, pool.limit)
