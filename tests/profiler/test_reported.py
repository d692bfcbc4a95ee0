"""Inputs on which the report once hung or was wrong."""

import shutil
import time

import pytest

from npu_tts.profiler.capture import nanoseconds
from tests.profiler.helpers import report_of
from tests.support import shared_data

EAGER = 4294967295
HEADER = "Device_id,Model ID,Stream ID,Name,Type,Accelerator Core,Start Time(us),Duration(us)"


def table_of(folder, rows):
    """Each row is (device, graph, stream, name, start, duration)."""
    lines = [f"{d},{g},{s},{name},{name},AI_CORE,{start}.007,{length}.000" for d, g, s, name, start, length in rows]
    (folder / "kernel_details.csv").write_text("\n".join([HEADER, *lines]))
    return report_of(folder)


def reported(name, folder):
    shutil.copy(shared_data(f"reported-faults/{name}"), folder / "kernel_details.csv")
    return report_of(folder)


def test_a_column_of_mixed_decimals_is_read_at_once(tmp_path):
    started = time.process_time()
    assert reported("mixed_decimals.csv", tmp_path)["kernel_count"] == 41
    assert time.process_time() - started < 1


@pytest.mark.parametrize(("last", "value"), [("12.34", 12340), ("12", 12000), ("12.3456", 12346), ("1.2e1", 12000)])
def test_times_are_exact_whatever_their_decimals(last, value):
    times = nanoseconds(["12.301", "1791000000000000.101"] * 5000 + [last])
    assert times[-3:].tolist() == [12301, 1791000000000000101, value]


@pytest.mark.parametrize(
    "last", ["4000000000000000.000", "18446744073709551.617", "1\t2.000", "1.000 2.000", "1.2.000", ""]
)
def test_what_only_resembles_a_time_is_refused(last):
    with pytest.raises(ValueError, match="is not a time"):
        nanoseconds(["12.301", last])


def test_with_a_table_alone_replayed_triton_kernels_count_as_replayed(tmp_path):
    report = reported("replayed_triton.csv", tmp_path)
    assert (report["kernel_count"], report["replayed_kernels"]) == (9, 9)
    assert not any("one by one" in advice["finding"] for advice in report["advice"])


@pytest.mark.parametrize(
    ("rows", "replayed"),
    [
        ([(0, EAGER, 12, "mine"), (0, 0, 12, "aclnnMul")], 2),  # a graph may begin with one, and its id may be 0
        ([(0, 7, 12, "aclnnMul"), (0, EAGER, 2, "mine"), (1, EAGER, 12, "mine")], 1),  # another stream or device
        ([(0, 7, "N/A", "aclnnMul"), (0, EAGER, "N/A", "mine")], 1),
        ([(0, 7, 12, "aclnnMul"), (0, EAGER, 12, "mine"), (0, EAGER, 12, "aclnnAdd"), (0, EAGER, 12, "mine")], 1),
    ],
)
def test_only_a_kernel_on_a_graphs_stream_is_taken_for_replayed(tmp_path, rows, replayed):
    assert table_of(tmp_path, [(*row, 10 * i, 5) for i, row in enumerate(rows)])["replayed_kernels"] == replayed


def test_the_verdict_on_a_capture_that_mostly_communicates():
    report = report_of(shared_data("captures/pt_level2"))
    assert report["verdict"]["bound"] == "communication-bound"
    assert report["verdict"]["communication_ns"] == report["busy_ns"] - report["compute_busy_ns"]
    first, second, *_ = (advice["finding"] for advice in report["advice"])
    assert first.startswith("Communication") and "waits for the host 31%" in second


@pytest.mark.parametrize(
    ("computing", "collective", "bound"),
    [(10, 85, "communication-bound"), (80, 95, "device-bound"), (5, 60, "communication-bound"), (20, 45, "host-bound")],
)
def test_the_verdict_names_the_largest_cause(tmp_path, computing, collective, bound):
    """Both start at 0 of 100 microseconds. Communication that computing hides costs nothing."""
    rows = [(0, EAGER, 2, "aclnnMul", 0, computing), (0, EAGER, 3, "hcom_allReduce", 0, collective)]
    assert table_of(tmp_path, [*rows, (0, EAGER, 2, "aclnnAdd", 99, 1)])["verdict"]["bound"] == bound
