"""The scheduler alone, on a device whose step times are a formula."""

import math

import pytest

from npu_tts.engine.scheduler import Candidate, Scheduler, Step
from npu_tts.graph import Buckets

BUCKETS = Buckets.plan(256, 4096, 8, 256)


def timed(row_seconds=0.00015, frame_seconds=0.012):
    scheduler = Scheduler(BUCKETS, 0.08, has_token_loop=True)
    for rows in reversed(BUCKETS.batches):
        for frames in BUCKETS.chunks:
            scheduler.times.record(rows, frames, frames * (frame_seconds + rows * row_seconds))
    return scheduler


def listeners(count, ahead, first=0):
    return [Candidate(slot, 20, 100, True, ahead) for slot in range(first, first + count)]


NEW = Candidate(255, 1, 100, True, None)


def test_a_new_stream_gets_a_step_of_its_own_that_lasts_it_through_the_next():
    scheduler, crowd = timed(), listeners(60, ahead=1.0)
    assert scheduler.plan([*crowd, NEW]) == Step([255], 4)  # the others' step takes 173 ms, which is over 2 frames
    step = scheduler.plan([*crowd, NEW._replace(slot=254)])
    assert (len(step.slots), step.frames) == (61, 8), "new streams never go first twice in a row"


@pytest.mark.parametrize(("count", "ahead", "frames"), [(60, 0.2, 8), (250, 1.0, 4)], ids=["hungry", "busy"])
def test_a_new_stream_that_cannot_go_first_does_not_shorten_the_step(count, ahead, frames):
    alone = timed(0.0002).plan(listeners(count, ahead + 0.02))
    joined = timed(0.0002).plan([*listeners(count, ahead + 0.02), NEW])
    assert alone.frames == joined.frames == frames
    assert joined.slots == [*alone.slots, 255]


def test_listeners_with_audio_to_spare_sit_out_for_one_who_has_none():
    rich = listeners(100, ahead=3.0, first=2)
    assert timed().plan([*listeners(2, ahead=0.1), *rich]).slots == [0, 1]
    assert len(timed().plan([*listeners(2, ahead=0.5), *rich]).slots) == 102


def test_a_lone_stream_and_whole_requests_do_not_depend_on_the_times():
    for scheduler in (timed(), timed(frame_seconds=5)):
        assert [scheduler.plan([NEW._replace(wanted=wanted)]).frames for wanted in (1, 2, 4, 8, 64)] == [1, 2, 4, 8, 8]
        assert scheduler.plan([Candidate(slot, 8, 100, False, None) for slot in range(9)]).frames == 8


@pytest.mark.parametrize(("row_seconds", "most"), [(0.00015, 256), (0.0005, 96), (0.01, 4), (1, 256)])
def test_only_as_many_are_admitted_as_stay_real_time(row_seconds, most):
    """In the last case not even one does, so a limit would help nobody."""
    assert timed(row_seconds).most_streams() == most


def test_long_frames_come_in_short_steps_while_the_speech_may_be_one_sentence():
    scheduler = Scheduler(BUCKETS, 0.16, has_token_loop=True)
    assert [scheduler.plan([NEW._replace(wanted=wanted)]).frames for wanted in (4, 8, 63, 64)] == [4, 4, 4, 8]


def test_a_burst_is_admitted_in_stages_until_the_steps_have_been_timed():
    scheduler = Scheduler(BUCKETS, 0.08, has_token_loop=True)
    assert scheduler.most_streams() == 32
    scheduler.times.record(32, 4, 4 * 0.017)
    assert scheduler.most_streams() == 128


def test_one_stall_does_not_limit_the_streams_for_good():
    scheduler = timed()
    scheduler.times.record(256, 4, 30)
    assert scheduler.most_streams() == 224
    scheduler.times.record(224, 4, 4 * 0.0456)
    assert scheduler.most_streams() == 256


def test_a_slow_first_step_does_not_keep_new_streams_from_their_own_for_good():
    scheduler, crowd = Scheduler(BUCKETS, 0.08, has_token_loop=True), [*listeners(190, ahead=1.0), NEW]
    scheduler.times.record(1, 1, 0.05)
    scheduler.times.record(192, 4, 0.17)
    assert scheduler.plan(crowd).slots == [255]
    scheduler.times.record(1, 4, 0.15)
    sizes = [scheduler.times.record(192, 4, 0.17) or len(scheduler.plan(crowd).slots) for _ in range(200)]
    assert set(sizes[:100]) == {191} and 1 in sizes[100:]


def test_tokens_are_not_rounded_to_a_chunk_at_the_end():
    assert Scheduler(BUCKETS, math.inf, True).plan([Candidate(0, 8, 3, False, None)]).frames == 3
