"""The shapes that get graphs, and how rows are put into them."""

import pytest

from npu_tts.graph import Buckets

SERVER = Buckets.plan(256, 4096, 8, max_graphs=256, positions=131072)


def test_a_small_engine():
    buckets = Buckets.plan(batch=6, capacity=1280, chunk=8, max_graphs=256)
    assert buckets == Buckets((1, 2, 4, 6), (256, 512, 1024, 1280), (1, 2, 4, 8), pages=60)
    assert [buckets.length(n) for n in (1, 256, 257, 1280)] == [256, 256, 512, 1280]
    assert [buckets.padded(slots) for slots in ([5], [3, 0, 1], [0, 1, 2, 3, 5])] == [
        [5],
        [3, 0, 1, 6],
        [0, 1, 2, 3, 5, 6],
    ]


def test_a_large_batch_is_padded_by_little():
    assert SERVER.batches == (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
    assert [SERVER.widest(length) for length in SERVER.lengths] == [256, 256, 256, 128, 64, 32]


@pytest.mark.parametrize("batch", [1, 3, 8, 33, 256, 1024])
@pytest.mark.parametrize("max_graphs", [8, 64, 256])
def test_every_plan_has_the_slots_and_the_pages_for_its_shapes(batch, max_graphs):
    buckets = Buckets.plan(batch, 32768, 8, max_graphs, positions=1)
    assert (buckets.batch_size, buckets.capacity) == (batch, 32768)
    assert len(buckets.frame_shapes()) <= max_graphs
    prefills = [(n, shape.length) for shape in buckets.prefill_shapes() for n in buckets.prefill_batches(shape)]
    assert all(rows * length <= 128 * buckets.pages for rows, length in buckets.frame_shapes() + prefills)
    for batches in (buckets.batches, buckets.join_batches, *map(buckets.prefill_batches, buckets.prefill_shapes())):
        assert all(max(buckets.padded(range(rows), batches)) < buckets.slots for rows in range(1, batches[-1] + 1))


@pytest.mark.parametrize(
    ("short", "long", "sizes"),
    [
        (191, 4000, [191, 1]),  # together they would read 192 x 4,096 positions
        (31, 4000, [31, 1]),
        (3, 4000, [4]),  # a second replay would cost more than it saves
        (191, 200, [192]),
    ],
)
def test_a_long_request_gets_its_own_replay_where_that_is_cheaper(short, long, sizes):
    """The cost is that of Qwen3-TTS 0.6B."""
    groups = SERVER.groups(dict.fromkeys(range(short), 100) | {short: long}, replay_cost=87_000)
    assert [*map(len, groups)] == sizes
    assert groups[-1][-1] == short


def test_a_group_is_never_wider_than_its_graphs():
    assert [*map(len, SERVER.groups(dict.fromkeys(range(70), 3000), replay_cost=1e12))] == [32, 32, 6]
