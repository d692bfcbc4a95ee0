"""Each layout that the profilers have used, and files that cannot be read. The contents are SYNTHETIC."""

import gzip
import json

import pytest

from npu_tts import InputError
from npu_tts.profiler.readers import events
from npu_tts.tracing import notes
from tests.profiler.helpers import column, report_of, warned
from tests.profiler.synthetic import Synthetic, speech

SUMMARY = "Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us)\n"
EXPORT = "PROF_000001_20260101_ABC/mindstudio_profiler_output"


def table(*lengths):
    return SUMMARY + "".join(f"a,Add,AI_CORE,{1778463157324709 + 1000 * n}.118\t,{n}\n" for n in lengths)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {  # the first slice has no mark, each has its own time, and an older export lies beside them
            f"{EXPORT}/op_summary_20250101000000.csv": table(50),
            f"{EXPORT}/op_summary_slice_1_20250101000001.csv": table(60),
            f"{EXPORT}/op_summary_20260101000000.csv": table(1),
            f"{EXPORT}/op_summary_slice_1_20260101000007.csv": table(2, 4),
            "PROF_000002_20260101_DEF/host/data/raw": "",
        },
        {f"{EXPORT}/op_summary_slice_{n}_2023091917230{n}.csv": table(2**n) for n in range(3)},
        {
            "PROF_1/device_0/summary/op_summary_0_1.csv": table(1),
            "PROF_1/device_1/summary/op_summary_1_1.csv": table(2, 4),
        },
        {
            "stage0_rank0/a_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv": table(1, 2, 4),
            f"stage0_rank0/a_ascend_pt/{EXPORT}/op_summary_20260101000000.csv": table(1, 2, 4),
            "20260101-000000_stage0_rank0_1/notes.txt": "",
        },
        {"a_ascend_pt/FRAMEWORK/raw": "", f"a_ascend_pt/{EXPORT}/op_summary_20260101000000.csv": table(1, 2, 4)},
    ],
)
def test_each_kernel_is_read_once(tmp_path, files):
    report = report_of(write(tmp_path, files))
    assert (report["kernel_count"], report["sum_ns"]) == (3, 7000)


def test_a_missing_slice_is_named(tmp_path):
    files = {f"op_summary_slice_{n}_20260101000000.csv": table(1) for n in (0, 2)}
    assert warned(report_of(write(tmp_path, files)), "A slice is missing")


def test_a_start_column_without_a_unit_is_in_nanoseconds_if_it_is_whole(tmp_path):
    for starts in (("5000123", "5009123"), ("5000.123", "5009.123")):
        text = SUMMARY.replace("Start Time(us)", "Start Time") + "".join(f"a,Add,AI_CORE,{at},1\n" for at in starts)
        assert report_of(write(tmp_path, {"op_summary_0_1.csv": text}))["span_ns"] == 10_000


def test_a_start_column_without_a_unit_keeps_one_unit_through_the_file(tmp_path, monkeypatch):
    def span(*starts):
        text = SUMMARY.replace("Start Time(us)", "Start Time") + "".join(f"a,Add,AI_CORE,{at},1\n" for at in starts)
        return report_of(write(tmp_path, {"op_summary_0_1.csv": text}))["span_ns"]

    monkeypatch.setattr("npu_tts.profiler.readers.table._BATCH", 2)
    assert span("5000.123", "5001.123", "5009") == 9877
    assert span("5000123", "N/A", "5009123") == 10_000
    with pytest.raises(InputError, match="unit is unclear"):
        span("5000", "5001", "5009.123")


def test_a_trace_of_2023_has_numbers_for_times_and_a_pid_in_each_tracks_name(tmp_path):
    def task(pid, ts):
        return {"ph": "X", "name": "Add7", "pid": pid, "tid": 2, "ts": ts, "dur": 1.25, "args": {"Task Type": "Other"}}

    names = {800: "800_Ascend Hardware", 900: "900_AI CPU"}
    tracks = [{"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}} for pid, name in names.items()]
    trace = json.dumps([task(800, 175754614697.25), task(800, 175754614700), task(900, 175754614700), *tracks])
    report = report_of(write(tmp_path, {"PROF_1/device_0/timeline/msprof_0_1_1.json": trace}))
    assert (report["kernel_count"], report["span_ns"]) == (2, 4000)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a_ascend_pt/FRAMEWORK/raw": "", "a_ascend_pt/PROF_1/device_0/data/raw": ""}, r"only raw data.*analyse\("),
        ({"PROF_1/device_0/data/raw": "", "PROF_1/host/data/raw": ""}, "only raw data.*msprof --export=on"),
        ({"ASCEND_PROFILER_OUTPUT/operator_details.csv": ""}, "export was interrupted"),
        ({"trace_view.json": ""}, "export was interrupted"),
        ({"trace_view.json": '[{"ph": "X", "cat": "cpu_op", "name": "a", "ts": "soon"}]'}, "'soon' is not a time"),
        ({"trace_view.json": "[1, 2]"}, "not a profiler's trace"),
        ({"trace_view.json": '[{"args": {"a": ' + "[" * 100_000}, "not a profiler's trace|cut short"),
        ({"trace.json": '{"steps": []}'}, "not a profiler's trace"),
        ({"trace.json.gz": gzip.compress(b'{"traceEvents": []}')[:-9]}, "cut short"),
        ({"msprof_1.db": "text"}, "not a profiler's database"),
        ({"msprof_1.db": "", "msprof_1.db-wal": "x"}, "unsaved changes"),
        ({"kernel_details.csv": SUMMARY}, "holds no kernel"),
        ({"kernel_details.csv": table(1) + "a,Add,AI_CORE,17784"}, "cut short"),
        ({"kernel_details.csv": table(1).replace(",1\n", ",-1\n")}, "not a valid time"),
        ({"kernel_details.csv": table(1).replace(",1\n", ',"1,899"\n')}, "not a valid time"),
        ({"kernel_details.csv": "a,b\n1,2\n"}, "no header row"),
        ({f"stage{n}_rank0/a_ascend_pt/FRAMEWORK/raw": "" for n in (0, 1)}, "(?s)2 captures.*stage1_rank0"),
        ({"photo.png": ""}, "holds no capture"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        report_of(write(tmp_path, files))


@pytest.mark.parametrize("block", [61, 997])
def test_the_size_of_a_block_changes_nothing(tmp_path, monkeypatch, block):
    with Synthetic(tmp_path) as capture:
        speech(capture, frames=4, layers=1)
        capture.range('stage:}, {"ph": "X"}, {}, {}, {}, {}, {', 5, 10)
    whole, trace = report_of(tmp_path), next(tmp_path.rglob("trace_view.json"))
    monkeypatch.setattr(events, "BLOCK", block)
    assert report_of(tmp_path) == whole
    odd = trace.read_text().replace('"args": {}', '"args": null').replace('"Batch Id": 0', '"Batch Id": NaN')
    for data in (odd.encode("utf-8-sig"), odd.encode("utf-16"), gzip.compress(odd.encode())):
        trace.write_bytes(data)
        assert report_of(tmp_path) == whole


@pytest.mark.parametrize("reader", ["table", "trace"])
def test_the_size_of_a_batch_changes_nothing(tmp_path, monkeypatch, reader):
    with Synthetic(tmp_path) as capture:
        speech(capture, frames=4, layers=1)
    whole = report_of(tmp_path)
    monkeypatch.setattr(events, "BLOCK", 997)
    monkeypatch.setattr(f"npu_tts.profiler.readers.{reader}._BATCH", 3)
    assert report_of(tmp_path) == whole


def test_rows_without_a_time_are_counted_once_for_a_whole_table(tmp_path):
    report = report_of(
        write(tmp_path, {"op_summary.csv": table(*range(1, 3001)).replace("00\n", "00\na,Add,AI_CORE,N/A,1\n")})
    )
    assert report["kernel_count"] == 3000
    assert warned(report, "30 rows of op_summary.csv have no time")


def test_a_damaged_trace_is_refused_without_being_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "BLOCK", 100)
    monkeypatch.setattr(events, "MAX_EVENT", 2000)
    with pytest.raises(InputError, match="is damaged, or holds one event"):
        report_of(write(tmp_path, {"trace_view.json": "[{?}" + ', {"ph": "M"}' * 1000 + "]"}))


def test_a_summary_file_leads_to_its_capture_and_damaged_notes_cost_a_warning(tmp_path):
    with Synthetic(tmp_path) as capture:
        speech(capture)
        capture.note("step", 7, frames="many")
    write(tmp_path, {"profiler_info.json": "{", notes.FILE: '{"version": 2}'})
    report = report_of(tmp_path / "profiler_info.json")
    assert (report["frames"], column(report, "kernel_count")["vocoder"]) == (8, 4)
    assert warned(report, "newer release")
    assert warned(report, "notes is damaged")
