"""Captures from Ascend hardware, published by others, as they are and as they reach a colleague."""

import csv
import io
import json
import shutil
import sqlite3
import sys
from decimal import Decimal

import pytest

from npu_tts import InputError
from tests.profiler.helpers import report_of, warned
from tests.support import run, shared_data

NAMES = (
    *("msprof_ascendc", "msprof_cut_no_tab", "msprof_triton", "pt_db_level1"),
    *("pt_level2", "pt_qwen3_cann83", "pt_steps_triton", "trace_2024_aicpu"),
)
TOTALS = ("kernel_count", "communication_count", "ai_cpu_count", "sum_ns", "compute_sum_ns", "span_ns")
OUTPUT = "ASCEND_PROFILER_OUTPUT"


def expected(name):
    return json.loads(shared_data("captures/expected.json").read_text())[name]


def assert_totals(report, name):
    want = expected(name)
    assert {key: report[key] for key in TOTALS} == {key: want[key] for key in TOTALS}
    for key in ("busy_ns", "compute_busy_ns"):
        assert {device: sums[key] for device, sums in report["devices"].items()} == want[key]
        assert report[key] == sum(want[key].values())


@pytest.fixture
def copy(tmp_path):
    def copied(name):
        folder = shutil.copytree(shared_data(f"captures/{name}"), tmp_path / name, copy_function=shutil.copyfile)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755)
        return folder

    return copied


@pytest.mark.parametrize("name", NAMES)
def test_a_capture_gives_its_expected_values(name):
    want, folder = expected(name), shared_data(f"captures/{name}")
    for report in (report_of(folder / want["source"]), report_of(folder)):
        assert_totals(report, name)
        assert (report["operators"][:3], report["operators_keyed_by"]) == (want["top3_compute"], want["top3_keyed_by"])
        assert (report["consistent"] is False) == warned(report, "inconsistent") == (name == "msprof_cut_no_tab")
    if "ranges" in want:
        assert report["ranges"] == want["ranges"]["same_thread"]
        assert report["linked_kernels"] == want["ranges"]["linked_kernels"]
    rows = [*report["stages"].values(), report["unattributed"]]
    for key, total in (("kernel_count", "kernel_count"), ("device_ns", "sum_ns"), ("wall_ns", "wall_ns")):
        assert sum(row[key] for row in rows) == report[total]
        assert min(row[key] for row in rows) >= 0


@pytest.mark.parametrize("name", ["pt_level2", "pt_steps_triton", "msprof_triton", "msprof_ascendc"])
def test_a_trace_alone_has_the_kernels_of_its_table(name):
    (trace,) = shared_data(f"captures/{name}").glob("*/*.json")
    report, want = report_of(trace), expected(name)
    assert (report["kernel_count"], report["communication_count"]) == (
        want["kernel_count"],
        want["communication_count"],
    )
    assert report["compute_sum_ns"] == pytest.approx(want["compute_sum_ns"], abs=want["kernel_count"])


def test_the_database_attributes_as_the_text_export_of_the_same_program_does():
    ranges = report_of(shared_data("captures/pt_db_level1"))["ranges"]
    want = expected("pt_level2")["ranges"]["same_thread"]
    assert {k: v["kernel_count"] for k, v in ranges.items()} == {k: v["kernel_count"] for k, v in want.items()}


@pytest.mark.parametrize(
    ("name", "without"),
    [("pt_level2", {"async_npu"}), ("pt_level2", {"async_npu", "HostToDevice"}), ("trace_2024_aicpu", {"async_npu"})],
)
def test_the_task_queue_leads_to_the_same_ranges_as_torchs_flows(copy, name, without):
    (trace,) = (folder := copy(name)).rglob("trace_view.json")
    trace.write_text(json.dumps([event for event in json.loads(trace.read_text()) if event.get("cat") not in without]))
    assert report_of(folder)["ranges"] == expected(name)["ranges"]["same_thread"]


def test_what_the_kernels_are():
    qwen, slow = (report_of(shared_data(f"captures/{name}")) for name in ("pt_qwen3_cann83", "trace_2024_aicpu"))
    assert (qwen["casts"]["count"], qwen["casts"]["total_ns"]) == (302, 26745140)
    assert [(run["operator"], run["repeats"]) for run in qwen["fusable"]] == [("add_rms_norm", 2 * 28)]
    active = {path["name"]: path["kernel_count"] for path in qwen["fast_paths"] if path["active"]}
    assert active == {"rms_norm": 114, "swiglu": 28, "rope": 56, "attention": 28}
    assert slow["ai_cpu"]["total_ns"] == 188148 + 139419
    assert slow["verdict"]["bound"] == "host-bound"
    assert "one by one" in slow["advice"][0]["finding"]


@pytest.mark.heavy
def test_reading_needs_no_torch_and_writes_nothing(copy, tmp_path):
    folders = [copy(name) for name in ("pt_db_level1", "pt_level2", "msprof_triton")]
    with sqlite3.connect(next(folders[0].glob("*/ascend_*.db"))) as db:
        db.execute("PRAGMA journal_mode=WAL")  # so that any ordinary reader would make files beside it
    db.close()

    def state():
        return {path: path.stat().st_mtime_ns for folder in folders for path in (folder, *folder.rglob("*"))}

    before = state()
    program = "import sys; sys.modules.update(torch=None, torch_npu=None); from npu_tts.cli import main; main()"
    for folder in folders:
        done = run(sys.executable, "-c", program, "profile", "report", folder, "--json", "--html", tmp_path / "a.html")
        assert_totals(json.loads(done.stdout), folder.name)
    assert "Device ms" in run(sys.executable, "-c", program, "profile", "diff", *folders[:2]).stdout
    assert state() == before


def resave(path, delimiter=",", encoding="utf-8", cell=lambda title, text: text, above=""):
    header, *rows = csv.reader(io.StringIO(path.read_text()))
    with path.open("w", encoding=encoding, newline="") as file:
        file.write(above)
        cells = ([cell(title, text) for title, text in zip(header, row, strict=True)] for row in rows)
        csv.writer(file, delimiter=delimiter).writerows([header, *cells, [], [""] * len(header)])


def to_15_digits(title, text):
    return f"{round(Decimal(text), -1):f}" if "Start Time" in title else text


@pytest.mark.parametrize(
    "way",
    [
        {"encoding": "utf-8-sig", "delimiter": ";"},
        {"encoding": "utf-16", "delimiter": "\t", "above": "Kernels\r\n\r\n"},
        {"delimiter": ";", "above": "sep=;\r\n", "cell": lambda _, text: text.replace(".", ",")},
    ],
)
def test_tables_saved_again_give_the_same(copy, way):
    for table in (folder := copy("pt_level2")).rglob("*.csv"):
        resave(table, **way)
    assert_totals(report := report_of(folder), "pt_level2")
    assert (report["consistent"], report["warnings"], len(report["checks"])) == (True, [], 3)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (to_15_digits, "were rounded"),
        (lambda title, text: f"{float(text):.5E}" if "Start Time" in title else text, "were rounded"),
        (lambda title, text: f"{float(text):,.3f}" if title == "Duration(us)" else text, "grouped its digits"),
    ],
)
def test_a_table_that_lost_digits_is_refused_unless_the_trace_has_them(copy, cell, cause):
    resave(table := (folder := copy("pt_level2")) / OUTPUT / "kernel_details.csv", cell=cell)
    with pytest.raises(InputError, match=cause):
        report_of(table)
    report = report_of(folder)
    assert warned(report, cause)
    assert report["kernel_count"] == 191
    assert report["compute_busy_ns"] == pytest.approx(8902276, abs=191)


def test_times_that_went_through_floats_still_find_their_ranges(copy):
    table = (folder := copy("pt_level2")) / OUTPUT / "kernel_details.csv"
    resave(table, cell=lambda title, text: repr(float(text)) if "Start Time" in title else text)
    assert (report := report_of(folder))["ranges"] == expected("pt_level2")["ranges"]["same_thread"]
    assert warned(report, "are rounded")


def test_an_interrupted_export_never_shows_an_idle_device(copy):
    trace = (folder := copy("pt_level2")) / OUTPUT / "trace_view.json"
    trace.write_text(
        json.dumps([event for event in json.loads(trace.read_text()) if event.get("cat") == "cpu_op"])[:-1]
    )
    assert_totals(report := report_of(folder), "pt_level2")
    assert warned(report, "export was interrupted")
    assert report["unattributed_ns"] == report["compute_sum_ns"]
    (folder / OUTPUT / "kernel_details.csv").unlink()
    with pytest.raises(InputError, match="export was interrupted"):
        report_of(folder)


@pytest.mark.parametrize(
    ("name", "share"), [("pt_db_level1", 0.5), ("pt_qwen3_cann83", 0.5), ("trace_2024_aicpu", 0.9)]
)
def test_a_file_that_was_cut_is_named(copy, name, share):
    path = (folder := copy(name)) / expected(name)["source"]
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{path.name}.* cut short"):
        report_of(folder)


def test_a_table_cut_between_rows_disagrees_with_every_other_file(copy):
    table = (folder := copy("pt_steps_triton")) / OUTPUT / "kernel_details.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))
    assert [check["agrees"] for check in report_of(folder)["checks"]] == [False] * 3
