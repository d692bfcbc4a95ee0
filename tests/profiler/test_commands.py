"""On SYNTHETIC captures."""

import json
import shutil

import click
import pytest

from npu_tts import InputError
from npu_tts.profiler import diff
from npu_tts.tracing import notes
from tests.profiler import scale
from tests.profiler.helpers import invoke, report_of, warned
from tests.profiler.synthetic import Synthetic, speech


def synthetic(folder, **options):
    with Synthetic(folder) as capture:
        speech(capture, **options)
    return folder


def test_the_terminal_shows_names_as_text(tmp_path):
    with Synthetic(tmp_path) as capture:
        capture.range("stage:[bold]a[/red]", 0, 100)
        capture.direct("\x1b[2Jb", 10, 20, 50)
    shown = invoke("report", tmp_path, "--frames", 2, "--audio-seconds", 0.5)
    assert "\x1b" not in shown
    for text in ("[bold]a[/red]", r"\x1b[2Jb", "(unattributed)", "ms/frame", "RTF", "host-bound"):
        assert text in shown


def test_diff_compares_per_frame_and_takes_a_saved_report(tmp_path):
    a, b = synthetic(tmp_path / "a", frames=8), synthetic(tmp_path / "b", frames=16, layers=3, dtype="float16")
    (tmp_path / "a.json").write_text(invoke("report", a, "--json"), "utf-16")
    result = json.loads(invoke("diff", tmp_path / "a.json", b, "--json"))
    assert result == diff.compare(report_of(a), report_of(b))
    assert result["stages"]["talker"]["device_ns"] == {"a": 37_000, "b": 55_500, "change": 18_500, "ratio": 1.5}
    assert result["total"]["syncs"]["change"] == 0
    assert result["settings"] == {"dtype": {"a": "bfloat16", "b": "float16"}}
    (tmp_path / "a.json").write_text(json.dumps(report_of(a) | {"version": 9}))
    with pytest.raises(InputError, match="version 9"):
        diff.report_of(tmp_path / "a.json")


def test_diff_says_when_it_cannot_compare_per_frame(tmp_path):
    whole = report_of(synthetic(tmp_path))
    result = diff.compare(whole, report_of(next(tmp_path.rglob("*.csv"))))
    assert warned(result, "whole recordings are compared")
    assert result["unattributed"]["device_ns"]["change"] == whole["compute_sum_ns"]
    assert result["stages"]["talker"]["host_ns"]["b"] is None


def test_the_cost_of_the_split_is_the_difference_of_two_unprofiled_runs(tmp_path):
    whole, split = ({"seconds": seconds, "first_packet": 0.01, "audio_seconds": 0.64} for seconds in (0.064, 0.08))
    notes.append(synthetic(tmp_path), "run", {"whole_graph": whole, "unprofiled": split, "whole_graph_count": 1})
    want = {"extra_replays_per_frame": 1, "whole_rtf": 0.1, "split_rtf": 0.125, "extra_ms_per_frame": 2}
    assert report_of(tmp_path)["split_cost"] == pytest.approx(want)
    assert "+2.000 ms a frame" in invoke("report", tmp_path)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("report", "."), "holds no capture"),
        (("report", ".", "--html", "kept.csv"), "would overwrite"),
        (("record",), "Give MODEL"),
        (("record", "model", "-o", "."), "nothing is overwritten"),
        (("record", "model", "--delay", 5), "--delay does nothing with a MODEL"),
        (("record", "--url", "nowhere", "--stage-graphs"), "--stage-graphs.* does nothing with --url"),
        (("record", "--url", "nowhere"), "needs --server-dir"),
        (("record", "--url", "nowhere", "--server-dir", "."), "needs the server's address"),
        (("record", "--", "true"), "msprof is not on the PATH"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(tmp_path, monkeypatch, args, message):
    """Both errors give exit status 2."""
    (tmp_path / "kept.csv").write_text("kept")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    with pytest.raises((InputError, click.UsageError), match=message):
        invoke(*args)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["replayed", "eager"])
def test_two_million_kernels_take_under_60_s_and_2_gb_and_cost_grows_with_size(tmp_path, shape):
    costs = []
    for kernels in (500_000, 2_000_000):
        scale.write(tmp_path / "capture", shape, kernels)
        report, _, seconds, peak = scale.measure(tmp_path / "capture", tmp_path)
        shutil.rmtree(tmp_path / "capture")
        assert report["linked_kernels"] == report["kernel_count"] >= kernels
        costs.append((seconds, peak))
    (small_seconds, small_peak), (seconds, peak) = costs
    assert seconds < min(60, 6 * small_seconds)  # of CPU. A busy neighbouring core can double it
    assert peak < min(2e9, 5 * small_peak)
