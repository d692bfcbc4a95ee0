"""The metrics' arithmetic, on a clock that the test sets. test_production.py has them on the real server."""

import re

import pytest

from tests.serving.scrape import parse
from tests.support import ROOT, run, serving_python

pytestmark = pytest.mark.server

PROGRAM = """
import prometheus_client
from npu_tts.serving import metrics

def speak(listener, began, chunks, end, reason):
    timer = metrics.SpeechTimer(began, listener)
    for at, seconds in chunks:
        metrics.time.monotonic = lambda: at
        timer.add_audio(seconds)
    metrics.time.monotonic = lambda: end
    timer.end(reason)

listener = metrics.Listener()
%s
print(prometheus_client.generate_latest().decode())
"""


def printed(code):
    return run(serving_python(), "-c", PROGRAM % code, cwd=ROOT).stdout


def test_a_listener_runs_out_once():
    """It plays from 10.25 to 11.75, waits until 12, and has 0.75 s left when the last chunk comes."""
    got = parse(printed("speak(listener, 10, [(10.25, 0.5), (10.5, 1), (12, 1), (12.25, 2)], 12.25, 'stop')"))
    assert (got("first_packet_seconds_count"), got("first_packet_seconds_sum")) == (1, 0.25)
    assert (got("gap_seconds_count"), got("gap_seconds_sum")) == (1, 0.25)
    assert (got("buffered_audio_seconds_count"), got("buffered_audio_seconds_sum")) == (3, 0.25 + 0 + 0.75)
    assert got("buffered_audio_seconds_bucket", le="0.0") == got("streams_ended_total", had_gap="true") == 1
    assert (got("audio_seconds_total"), got("rtf_sum", streamed="true")) == (4.5, 0.5)


def test_a_websockets_listener_keeps_its_audio_and_a_slow_writer_is_no_gap():
    code = """
speak(listener, 10, [(11, 5)], 11, 'stop')
speak(listener, 11, [(12, 0.25), (14, 1)], 14, 'stop')  # alone, this one would have a gap
speak(listener, 60, [(61, 1)], 61, 'length')
speak(listener, 61.5, [(62.5, 1)], 62.5, 'stop')  # its text came in time, and its audio did not
"""
    got = parse(printed(code))
    assert got("gap_seconds_sum") == 0.5 and got("buffered_audio_seconds_sum") == 4 + 2.25
    assert got.by("streams_ended_total", "had_gap") == {"true": 1, "false": 3}
    assert got.by("finished_total", "reason") == {"stop": 3, "length": 1, "error": 0, "cancelled": 0}


def test_an_interruption_empties_the_listener_and_giving_up_in_a_gap_counts():
    code = """
speak(listener, 10, [(11, 50)], 12, 'cancelled')
speak(listener, 12, [(13, 1)], 17, 'cancelled')
speak(None, 20, [(21, 4)], 21, 'stop')
"""
    got = parse(printed(code))
    assert (got("gap_seconds_count"), got("gap_seconds_sum"), got("first_packet_seconds_count")) == (1, 3, 2)
    assert got.by("rtf_sum", "streamed") == {"false": 0.25} and got("streams_ended_total") == 2


def test_the_manual_lists_each_metric_and_the_alerts_use_no_other():
    names = {name for name in re.findall(r"^# TYPE (npu_tts_\w+)", printed(""), re.M) if not name.endswith("_created")}
    assert set(re.findall(r"^\| `(npu_tts_\w+)`", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)) == names
    assert set(re.findall(r"(npu_tts_\w+?)(?:_bucket)?\b", (ROOT / "deploy/alerts.yaml").read_text())) <= names
