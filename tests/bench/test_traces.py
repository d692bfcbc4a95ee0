"""The figures, from arrivals at known times."""

import numpy as np
import pytest

from npu_tts.bench.traces import Load, Pace, RequestTrace


class Script:
    """A load whose clock moves only when told to."""

    def __init__(self, streams, count):
        self.now = 0.0
        self.load = Load(streams, count, clock=lambda: self.now)

    def at(self, now):
        self.now = now
        return self.load


def test_a_good_rtf_and_first_packet_can_hide_a_second_of_silence():
    """One frame, then 25 at a time, as stock vLLM-Omni sends them."""
    figures = RequestTrace(0, 10.0, [(10.2, 0.08), (11.3, 2.0), (12.3, 2.0)], ended=12.04 + 0.408).figures()
    assert figures == pytest.approx({"audio_s": 4.08, "rtf": 0.6, "first_packet_s": 0.2, "gaps": 1, "gap_s": 1.02})


def test_audio_in_hand_covers_a_late_packet_and_a_pause_is_counted_once():
    assert RequestTrace(0, 0, [(1, 1), (1.1, 1), (2.9, 1)]).gaps() == []
    assert RequestTrace(0, 0, [(1, 1), (3, 1), (3.9, 1), (5.5, 1)]).gaps() == pytest.approx([1, 0.5])


@pytest.mark.parametrize("seed", range(20))
def test_the_gaps_add_up_to_the_delay_that_would_have_hidden_them(seed):
    """That delay is vLLM-Omni's "maximum underrun"."""
    random = np.random.default_rng(seed)
    arrivals, lengths = random.exponential(0.3, 30).cumsum(), random.exponential(0.3, 30)
    lateness = arrivals - arrivals[0] - (lengths.cumsum() - lengths)
    assert sum(RequestTrace(0, 0, list(zip(arrivals, lengths, strict=True))).gaps()) == pytest.approx(lateness.max())


def test_median_p95_and_continuity():
    script = Script(1, 40)
    for number in range(1, 41):
        trace = script.at(100 * number).send()
        script.at(100 * number + number).receive(trace, 1)
        script.at(100 * number + number + (1.2 if number > 30 else 1.05)).receive(trace, 1)
        script.load.end(trace)
    figures = script.load.figures()
    assert figures["first_packet_s"] == {"median": 20.5, "p95": 38, "max": 40}
    assert figures["continuity"] == 0.75


def test_later_requests_keep_the_load_on_and_count_only_as_throughput():
    script = Script(2, 2)
    quick, slow = script.load.send(), script.load.send()
    script.at(1).receive(quick, 2)
    script.load.end(quick)
    later = script.load.send()
    script.at(3).receive(later, 6)
    assert not script.load.done
    script.at(4).receive(slow, 4)
    script.load.end(slow)
    script.at(5).receive(later, 100)
    figures = script.load.figures()
    assert script.load.done
    assert [(row["index"], row["rtf"]) for row in figures["requests"]] == [(0, 0.5), (1, 1)]
    assert (figures["wall_s"], figures["throughput"]) == (4, 3)


def test_a_failed_or_empty_reply_adds_no_audio_and_no_time():
    script = Script(2, 2)
    broken, empty = script.load.send(), script.load.send()
    script.at(1).receive(broken, 5)
    script.load.receive(empty, 0)
    script.load.end(broken, "NaN")
    script.load.end(empty)
    figures = script.load.figures()
    assert (figures["failed"], figures["errors"]) == (2, ["NaN", "The reply held no audio."])
    assert (figures["throughput"], figures["rtf"], figures["continuity"]) == (0, None, None)


def test_at_a_talk_ratio_a_caller_plays_its_reply_and_then_is_silent():
    now = [10.0]
    load = Load(1, 1, clock=lambda: now[0], pace=Pace(talk_ratio=0.25))
    trace = load.send()
    for now[0] in (10.5, 12.5):  # two packets of a second, with a gap of a second
        load.receive(trace, 1)
    assert load.due(trace) == 10.5 + 1 + 2 / 0.25
    assert len({load.due(None) for _ in range(9)}) == 9, "callers begin at different times"


def test_at_an_arrival_rate_a_late_client_does_not_hide_the_wait():
    load = Load(1, 1, clock=lambda: 1000.0, pace=Pace(arrival_rate=50))
    waits = np.diff(dues := [load.due(None) for _ in range(4000)])
    assert (waits.mean(), waits.std()) == pytest.approx((0.02, 0.02), rel=0.05), "as in a Poisson process"
    assert load.send(dues[0]).sent == dues[0] > 1000
