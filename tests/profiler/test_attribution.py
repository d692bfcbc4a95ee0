"""All on SYNTHETIC captures, built from the documented structure. No real capture of graph replay is tested."""

import json

import numpy as np
import pytest

from npu_tts.profiler import intervals
from npu_tts.profiler.capture import NONE, SPAN
from tests.profiler.helpers import column, report_of, warned
from tests.profiler.synthetic import MAIN, NO_GRAPH, QUEUE, Synthetic, speech

FORMS = {"text": {}, "database": {"database": True}, "level0": {"level0": True}}


@pytest.mark.parametrize("form", FORMS)
def test_synthetic_replays_belong_to_the_range_of_their_call(tmp_path, form):
    """They run while the host is in other ranges, and carry the id of a launch made in yet another."""
    with Synthetic(tmp_path, **FORMS[form]) as capture:
        capture.range("stage:capture", 0, 900)
        stale = capture.direct("Add", 100, 200, 7)
        capture.range("stage:talker", 1000, 2000)
        capture.range("stage:code predictor", 2000, 3000)
        capture.range("stage:vocoder", 3000, 4000)
        capture.range("stage:device wait", 4000, 90_000)
        end = capture.replay(1500, 0, 10_000, [("Mul", 1000)] * 2, stale=stale)  # 0 is a graph's id too
        end = capture.replay(2500, 48, end, [("Mul", 100)] * 3, stale=stale, table_graph=NO_GRAPH)  # as Triton's
        end = capture.replay(3500, 0, end, [("Mul", 10)] * 4, stale=stale)  # the first graph, from another range
        capture.kernel("Mul", end + 5000, 1, stale, graph=0)  # of a replay that was not recorded
        capture.sync(4100, 80_000)
    report = report_of(tmp_path)
    stages = {"talker": 2000, "code predictor": 300, "vocoder": 40}
    assert column(report, "device_ns") == stages | ({None: 8} if form == "level0" else {"capture": 7, None: 1})
    assert column(report, "replays") == dict.fromkeys(stages, 1)
    assert report["ranges"]["stage:vocoder"] == {"kernel_count": 4, "sum_ns": 40}
    assert (report["replays"], report["replayed_kernels"]) == (3, 10)
    assert column(report, "syncs") == ({} if form == "level0" else {"device wait": 1})
    assert warned(report, "1 kernels of graphs could not be linked")


def test_a_kernel_of_another_graph_does_not_join_a_synthetic_replay(tmp_path):
    with Synthetic(tmp_path) as capture:
        capture.range("stage:talker", 0, 100)
        capture.replay(50, 3, 1000, [("Mul", 5000)])
        capture.kernel("Mul", 2000, 9, graph=4)
        capture.kernel("Add", 3000, 90)
    assert column(report_of(tmp_path), "device_ns") == {"talker": 5000, None: 99}


@pytest.mark.parametrize("database", [False, True])
@pytest.mark.parametrize("torch_flows", [False, True])
def test_a_kernel_belongs_to_the_innermost_range_of_the_thread_that_launched_it(tmp_path, database, torch_flows):
    with Synthetic(tmp_path, database, torch_flows) as capture:
        capture.range("stage:outer", 0, 10_000)
        capture.range("stage:inner", 2000, 4000)
        capture.range("mine", 2500, 9000)
        capture.range("mine", 2600, 3900)
        capture.range("stage:elsewhere", 0, 10_000, thread=7)
        capture.eager("Add", 1000, 2500, 1, dequeued=2100)
        capture.eager("Add", 3000, 50_000, 20, dequeued=40_000)
        capture.eager("Add", 3000, 50_000, 300, thread=7, dequeued=41_000, stream=3)  # the same start, so the same id
        capture.eager("Mul", 20_000, 60_000, 4000)
    report = report_of(tmp_path if database else next(tmp_path.rglob("trace_view.json")))
    assert column(report, "device_ns") == {"outer": 1, "inner": 20, "elsewhere": 300, None: 4000}
    assert column(report, "host_ns") == {"outer": 8000, "inner": 2000, "elsewhere": 10_000, None: 54_000}
    sums = {name: totals["sum_ns"] for name, totals in report["ranges"].items()}
    assert sums == {"stage:outer": 21, "stage:inner": 20, "mine": 20, "stage:elsewhere": 300}
    assert (report["unattributed_ns"], report["compute_sum_ns"], report["compute_busy_ns"]) == (4000, 4321, 4301)


def test_rows_with_one_start_and_name_keep_their_own_launches(tmp_path):
    with Synthetic(tmp_path) as capture:
        for number, name in enumerate("ab"):
            capture.range(f"stage:{name}", 1000 * number, 1000 * number + 900)
            capture.eager("Add", 1000 * number + 10, 5000, 10 + number, stream=number)
    assert column(report := report_of(tmp_path), "device_ns") == {"a": 10, "b": 11}
    assert report["consistent"]


@pytest.mark.parametrize("database", [False, True])
def test_mstx_ranges_are_ranges_also_when_they_went_through_the_task_queue(tmp_path, database):
    with Synthetic(tmp_path, database) as capture:
        capture.mark("stage:plain", 0, 900)
        capture.direct("Add", 100, 5000, 7)
        for launched, length in ((1000, 10), (2000, 200), (3000, 3000)):
            capture.eager("Add", launched, 9000 * launched, length, dequeued=launched + 10_000)
        capture.mark("stage:queued", 11_050, 12_050, thread=QUEUE)
    assert column(report_of(tmp_path), "device_ns") == {"plain": 7, "queued": 200, None: 3010}


def test_synthetic_cuda_kernels_follow_their_correlation(tmp_path):
    def event(cat, name, ts, dur, pid=1, tid=MAIN, **args):
        return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}

    events = [
        *(event("user_annotation", f"stage:{name}", ts, 10) for name, ts in (("talker", 0), ("vocoder", 10))),
        event("cuda_runtime", "cudaGraphLaunch", 1, 1, correlation=5),
        event("cuda_runtime", "cudaLaunchKernel", 11, 1, correlation=6),
        event("cuda_runtime", "cudaStreamSynchronize", 13, 6, correlation=7),
        *(event("kernel", "gemm", ts, 1.5, 0, 7, device=0, correlation=key) for ts, key in ((12, 5), (14, 5), (16, 6))),
        event("gpu_memcpy", "Memcpy DtoH", 18, 1, 0, 7),
        event("gpu_user_annotation", "stage:talker", 12, 4, 0, 7),
    ]
    (tmp_path / "a.pt.trace.json").write_text(json.dumps({"a": [{}, {}], "traceEvents": events, "b": [{}, {}]}))
    report = report_of(tmp_path)
    assert column(report, "device_ns") == {"talker": 3000, "vocoder": 1500}
    assert (column(report, "replays"), column(report, "syncs")) == ({"talker": 1}, {"vocoder": 1})


def test_each_moment_goes_to_the_running_kernel_or_else_to_the_host(tmp_path):
    with Synthetic(tmp_path) as capture:
        capture.range("stage:a", 0, 1000)
        capture.range("stage:b", 1000, 9000)
        capture.direct("Add", 500, 3000, 2000)
        capture.direct("Add", 9500, 9900, 100)
    assert column(report_of(tmp_path), "wall_ns") == {"a": 3000, "b": 6000, None: 1000}


def test_a_synthetic_speech_gives_its_pace_and_its_distance_from_the_floor(tmp_path):
    with Synthetic(tmp_path) as capture:
        end = speech(capture, cold_start={"load": 3, "capture": 2, "warm_up": 1})
    report = report_of(tmp_path)
    assert (report["frames"], report["audio_seconds"], report["wall_ns"]) == (8, 0.64, end)
    assert report["rtf"] == pytest.approx(end / 0.64e9)
    assert report["cold_start_seconds"] == {"load": 3, "self_check": None, "capture": 2, "warm_up": 1}
    assert report["verdict"]["bound"] == "device-bound"
    floor = report["bandwidth_floor"]
    assert (floor["floor_ms"], floor["device_ms"]) == pytest.approx((40e6 / (1.6 * 2**40) * 1e3, 8 * 0.0185))
    assert floor["stages"]["talker"]["times_floor"] == pytest.approx(0.037 / (floor["floor_ms"] / 4))
    assert {path["name"]: path["active"] for path in report["fast_paths"]} == {
        "graphs": True,
        "swiglu": True,
        "rope": False,
    }


@pytest.mark.parametrize(("replayed", "bound"), [(True, "device-bound"), (False, "host-bound")])
def test_gaps_within_a_synthetic_replay_are_not_the_hosts_fault(tmp_path, replayed, bound):
    with Synthetic(tmp_path) as capture:
        if replayed:
            capture.replay(0, 1, 0, [("Add", 1000)] * 20, gap=3000)
        for number in range(0 if replayed else 20):
            capture.direct("Add", 4000 * number, 4000 * number, 1000)
    assert report_of(tmp_path)["verdict"]["bound"] == bound


@pytest.mark.parametrize("seed", range(20))
def test_intervals_against_counting_by_hand(seed):
    random = np.random.default_rng(seed)
    starts = np.sort(random.choice(90, 12, replace=False))
    ends, times = starts + random.integers(0, 20, 12), np.arange(-2, 115)
    inside = (starts[:, None] <= times) & (times < ends[:, None])
    assert intervals.union(starts[::-1], ends[::-1]) == inside.any(0).sum()
    before = intervals.covered_before(*intervals.disjoint(starts, ends), times + 1)
    assert before.tolist() == inside.any(0).cumsum().tolist()
    flat = intervals.innermost(np.array(list(zip(starts, ends, range(12), [1] * 12, strict=True)), SPAN))
    found = intervals.take(flat["name"], intervals.containing(flat, np.ones_like(times), times))
    assert found.tolist() == [max(np.flatnonzero(around), default=NONE) for around in inside.T]
