"""The search for the limit, on a device whose limit is known."""

import pytest

from npu_tts.bench import text
from npu_tts.bench.sweep import SweepSettings, measure
from npu_tts.errors import SynthesisError

FAULTS = {  # by the miss that each causes: when three packets of a second arrive, and the error
    None: ((0.1, 0.2, 0.3), None),
    "first_packet_s": ((0.9, 1.0, 1.1), None),
    "gap_s": ((0.1, 1.3, 1.4), None),
    "rtf": ((0.2, 0.3, 0.4, 3.1), None),
    "failed": ((0.1,), "Out of memory"),
}


class Device:
    def __init__(self, fault_at, evidence="Ascend card"):
        self.fault_at, self.evidence, self.loads = fault_at, evidence, []

    def facts(self):
        return {"evidence": self.evidence}

    def launches(self):
        return None

    def serve(self, load):
        self.loads.append((load.streams, load.count))
        times, error = FAULTS[self.fault_at(len(self.loads), load.streams)]
        while not load.done:
            trace = load.send()
            trace.packets = [(trace.sent + time, 1.0) for time in times[:3]]
            load.end(trace, error)
            trace.ended = trace.sent + times[-1]


def holding(limit, fault="gap_s", **options):
    return Device(lambda _, streams: fault if streams > limit else None, **options)


def final(device, **settings):
    return list(measure(device, SweepSettings(**settings)))[-1]


@pytest.mark.parametrize("limit", range(24))
def test_the_search_finds_any_limit_in_few_loads(limit):
    run = final(holding(limit), max_streams=24)
    assert run["streams"] == {"held": limit, "missed": limit + 1}
    assert len(run["levels"]) <= 9


@pytest.mark.parametrize("fault", filter(None, FAULTS))
def test_each_fault_ends_it_and_is_named(fault):
    run = final(holding(5, fault))
    assert [(level["streams"], level["misses"]) for level in run["levels"]] == [
        *((streams, []) for streams in (1, 2, 4, 5)),
        *((streams, [fault]) for streams in (6, 8)),
    ]
    assert text.answer(run).startswith("Real-time streams: 5. At 6: ")


def test_the_answer_claims_no_more_than_was_tried():
    assert "at least 6, the most" in text.answer(final(holding(99), max_streams=6))
    assert "4 to 15. At 16: gaps" in text.answer(final(holding(9), concurrency=(1, 4, 16)))
    lucky = Device(lambda _, streams: "gap_s" if streams == 4 else None)
    assert final(lucky, concurrency=(2, 4, 8))["streams"] == {"held": 2, "missed": 4}


def test_the_limits_are_the_users():
    assert final(holding(0), max_gap_s=0.25, max_streams=2)["streams"]["held"] == 2
    assert final(holding(9), max_first_packet_s=0.05)["streams"]["held"] == 0


def test_the_cold_request_and_the_warm_ups_stay_out_of_the_figures():
    device = Device(lambda number, _: "first_packet_s" if number in (1, 2, 4) else None)
    run = final(device, concurrency=(2, 8), warmup=3)
    assert device.loads == [(1, 1), (2, 6), (2, 16), (8, 24), (8, 32)]
    assert run["cold"]["first_packet_s"] == pytest.approx(0.9)
    assert [level["first_packet_s"]["max"] for level in run["levels"]] == pytest.approx([0.1, 0.1])


def test_a_failure_while_warming_up_still_counts():
    run = final(Device(lambda number, _: "failed" if number == 2 else None), concurrency=(2,))
    assert (run["levels"][0]["failed"], run["streams"]["held"]) == (2, 0)
    with pytest.raises(SynthesisError, match="first request failed: Out of memory"):
        final(holding(0, "failed"))


def test_a_dry_run_has_no_answer():
    run = final(holding(3, evidence="dry run"))
    assert run["streams"] is None
    assert text.answer(run) == "Real-time streams: a dry run cannot tell."
