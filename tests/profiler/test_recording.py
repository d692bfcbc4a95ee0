"""Real recordings: with torch's profiler on the CPU, and torch_npu's under the dry run."""

import json
import os
import sys
import threading
import time
from collections import Counter
from unittest import mock

import pytest
import torch

import npu_tts
from npu_tts.cli.profile_model import record_model
from npu_tts.layers.transformer import Stack
from npu_tts.models.qwen3_tts.codec import Codec
from npu_tts.models.qwen3_tts.config import read_config
from npu_tts.models.voxcpm.flow import Flow
from npu_tts.profiler.diff import compare
from npu_tts.profiler.stopwatch import Stopwatch
from npu_tts.tracing import ranges
from tests.profiler.helpers import column, report_of, warned
from tests.support import NPU_TTS, ROOT, dry_run, python_path, run

COMMON = {"text preparation", "prefill", "vocoder", "transfer", "audio writing"}
OWN = {"base": {"talker", "code predictor"}, "voxcpm2": {"flow solve", "local encoder", "base LM", "residual LM"}}


def recorded(folder, model, frames=3, **settings):
    folder.mkdir()
    options = {"device": "cpu", "batch_size": 1, "max_length": 256, "chunk_frames": 2, "stage_graphs": False}
    return report_of(
        record_model(str(model), "Hello there", {"seed": 1, "max_frames": frames} | settings, options, folder, 0)
    )


@pytest.mark.parametrize("name", OWN)
@pytest.mark.heavy
def test_95_percent_of_a_recording_is_in_named_stages(checkpoint, clip, tmp_path, name):
    report = recorded(tmp_path / "a", checkpoint(name), frames=15, ref_audio=clip, ref_text="Words")
    assert column(report, "wall_ns").keys() >= COMMON | OWN[name] | {"reference encoding"}
    assert report["unattributed_ns"] <= 0.05 * report["wall_ns"]
    operators = column(report, "operator_count")
    assert operators["frame"] + operators.get(None, 0) < 0.02 * sum(operators.values()), "`frame` must not hide work"
    assert (report["frames"], report["audio_seconds"]) == (
        15,
        pytest.approx(15 * {"base": 0.08, "voxcpm2": 0.16}[name]),
    )
    assert report["rtf"] * report["audio_seconds"] == pytest.approx(report["wall_ns"] / 1e9, rel=0.05)
    assert 0 < report["first_packet_ms"] < report["wall_ns"] / 1e6
    assert min(report["cold_start_seconds"][phase] for phase in ("load", "warm_up")) > 0
    assert "aten::conv2d" in [operator["type"] for operator in report["operators"]]
    assert (report["verdict"], report["warnings"]) == (None, [])


@pytest.mark.parametrize(
    ("name", "owner", "stage", "calls"),
    [
        ("customvoice", Stack, "code predictor", 9),
        ("customvoice", Codec, "vocoder", 2),
        ("voxcpm2", Flow, "flow solve", 3),
    ],
)
@pytest.mark.heavy
def test_a_planted_delay_shows_in_its_stage_alone(checkpoint, tmp_path, name, owner, stage, calls):
    real, folder, seconds = owner.__call__, checkpoint(name), 3.0
    slowed = read_config(folder).predictor if owner is Stack else None

    def late(self, *args, **kwargs):
        if torch.autograd._profiler_enabled() and (not slowed or self.shape == slowed):
            time.sleep(seconds / calls)
        return real(self, *args, **kwargs)

    before = recorded(tmp_path / "a", folder)
    with mock.patch.object(owner, "__call__", late):
        diff = compare(before, recorded(tmp_path / "b", folder))
    rows = diff["stages"] | {None: diff["unattributed"]}
    changes = {name: 3 * row["wall_ns"]["change"] / 1e9 / seconds for name, row in rows.items()}
    assert changes.pop(stage) > 0.85
    assert max(map(abs, changes.values())) < 0.15


def test_stages_call_nothing_while_nothing_listens(on_cpu):
    model = on_cpu()
    with mock.patch.object(ranges, "_open") as opened, mock.patch.object(type(model.engine), "facts") as facts:
        assert model.speak("Hello", max_frames=2).frames == 2
    assert not opened.called
    assert not facts.called


@pytest.mark.heavy
def test_a_users_stages_and_ours_reach_a_profiler_that_the_user_starts(on_cpu, tmp_path):
    model = on_cpu()

    @npu_tts.stage("my encoder")
    def encode(depth):
        time.sleep(0.02)
        return encode(depth - 1) if depth else torch.ones(2) + 1

    for attempt in range(2):  # each recording must introduce the engine again
        with torch.profiler.profile() as profiler:
            with pytest.raises(KeyError), npu_tts.stage("failing"):
                raise KeyError
            encode(2)
            list(model.stream("Hello", max_frames=3))
        profiler.export_chrome_trace(str(tmp_path / f"{attempt}.json"))
        report = report_of(tmp_path / f"{attempt}.json")
        assert [report["stages"][name]["calls"] for name in ("failing", "my encoder", "code predictor")] == [1, 3, 3]
        assert (report["engine"]["model"], report["frames"]) == ("Qwen3-TTS 12Hz", 3)
        assert 60 <= report["stages"]["my encoder"]["host_ns"] / 1e6 < report["first_packet_ms"]


class Stream:
    """Stands in for a device module. Its clock is set by hand, so it shows the bookkeeping and no more."""

    now = events = 0

    def Event(self, enable_timing):
        self.events += 1
        event = mock.Mock()
        event.record = lambda: setattr(event, "time", self.now)
        event.elapsed_time = lambda later: later.time - event.time
        return event


def test_the_stopwatch_gives_the_streams_time_to_the_innermost_stage_with_few_events():
    stream = Stream()
    with ranges.watching(stopwatch := Stopwatch(stream)), ranges.request():
        for _ in range(50):
            with npu_tts.stage("frame"):
                stream.now += 1
                with npu_tts.stage("talker"):
                    stream.now += 7
            stream.now += 2
            ranges.note("step", frames=1, rows=1, audio_seconds=0.08)
        other = threading.Thread(target=npu_tts.stage("another request")(lambda: None))
        other.start()
        other.join()
    assert [(row[0], *row[2:]) for row in stopwatch.table().rows] == [
        ("frame", "50.000", "1.000", "10.0%"),
        ("talker", "350.000", "7.000", "70.0%"),
        ("(unattributed)", "100.000", "2.000", "20.0%"),
    ]
    assert stream.events < 10


@pytest.mark.dryrun
def test_speak_timings_on_torch_npu_tells_the_stages_of_a_graph_apart(checkpoint, tmp_path):
    flags = "--timings", "--max-frames", 2, "--max-length", 256, "--chunk-frames", 2, "-o", tmp_path / "a.wav"
    done, _ = dry_run(tmp_path, *NPU_TTS, "speak", checkpoint(), "Hi", *flags)
    assert done.stdout == f"{tmp_path / 'a.wav'}\n"
    for text in (*COMMON, *OWN["base"], "ms/frame", "(unattributed)", "This is a dry run"):
        assert text in done.stderr


@pytest.mark.dryrun
@pytest.mark.slow
def test_record_on_torch_npus_profiler_with_one_graph_per_stage(checkpoint, tmp_path):
    flags = "--stage-graphs", "--frames", 3, "--max-length", 256, "--chunk-frames", 2, "--flow-steps", 2, "--json"
    done, _ = dry_run(tmp_path, *NPU_TTS, "profile", "record", checkpoint("voxcpm2"), *flags, "-o", tmp_path / "out")
    report = json.loads(done.stdout)
    assert (report["capture"]["files"], report["capture"]["level"]) == (["trace_view.json"], "Level1")
    assert {name: report["stages"][name]["calls"] for name in OWN["voxcpm2"]} == dict.fromkeys(OWN["voxcpm2"], 3)
    assert report["stages"]["prefill"]["calls"] == 1
    assert report["split_cost"]["extra_replays_per_frame"] == 3
    assert report["bandwidth_floor"]["stages"].keys() == OWN["voxcpm2"]
    assert warned(report, "dry run")
    assert report["rtf"] is report["first_packet_ms"] is report["split_cost"]["split_rtf"] is None


@pytest.mark.parametrize("name", ["customvoice", "voxcpm2"])
def test_the_weight_bytes_are_what_a_frames_linear_layers_read(on_cpu, name):
    model, path, read = on_cpu(name, fused=False), [], Counter()  # on the plain path, each is an F.linear

    class Counted(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear:
                read[path[-1]] += args[1].nbytes
            return function(*args, **kwargs or {})

    def watcher(label):
        path.append(label.removeprefix(ranges.STAGE_PREFIX))
        return mock.MagicMock(__exit__=lambda *_: path.pop() and None)

    with Counted(), ranges.watching(watcher):
        model.speak("Hello", max_frames=1)
    for stage, declared in model.engine.facts()["weight_bytes"].items():
        assert 0.8 * read[stage] <= declared <= read[stage]  # small projections are left out, so it stays a floor


MSTX = """
import json, os, time
opened = []
def range_start(name, stream):
    assert len(name) <= 128 and stream is None
    opened.append((name, time.monotonic_ns()))
    return len(opened)
def range_end(handle):
    with open(os.environ["MARKS"], "a") as file:
        print(json.dumps([*opened[handle - 1], time.monotonic_ns()]), file=file)
"""
MSPROF = """
import json, os, pathlib, subprocess, sys
from tests.profiler.synthetic import Synthetic
flags = dict(word[2:].split("=") for word in sys.argv[1:] if word.startswith("--") and "=" in word)
output, marks = pathlib.Path(flags["output"]), pathlib.Path(os.environ["MARKS"])
if "export" not in flags:
    assert (flags["task-time"], flags["msproftx"], flags["delay"], flags["duration"]) == ("l1", "on", "9", "5")
    (output / "PROF_1" / "device_0").mkdir(parents=True)
    sys.exit(subprocess.run(" ".join(sys.argv[1 + len(flags) :]).split()).returncode)
with Synthetic(output) as capture:
    for name, start, end in map(json.loads, marks.read_text().splitlines()):
        capture.mark(name, start, end)
        if name == "stage:vocoder":
            capture.direct("Conv2D", start, end, 5)
"""


@pytest.mark.heavy
def test_record_a_command_under_a_mock_of_msprof_and_mstx(checkpoint, tmp_path):
    """The real ones come with CANN. This shows our half: the flags, the quoting, the export, the ranges and notes."""
    (tmp_path / "mstx.py").write_text(MSTX)
    (tmp_path / "msprof").write_text(f"#!{sys.executable}{MSPROF}")
    (tmp_path / "msprof").chmod(0o755)
    paths = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": python_path(tmp_path, ROOT)}
    env, wav = os.environ | paths | {"MARKS": str(tmp_path / "marks")}, tmp_path / "it's $HOME; a.wav"
    speak = *NPU_TTS, "speak", checkpoint(), "Hi there", "--max-frames", 2, "--max-length", 256, "-o", wav
    done = run(*NPU_TTS, "profile", "record", "--delay", 9, "--json", "-o", tmp_path / "out", "--", *speak, env=env)
    report = json.loads(done.stdout)
    assert wav.exists()
    assert (report["engine"]["model"], report["frames"], column(report, "device_ns")) == (
        "Qwen3-TTS 12Hz",
        2,
        {"vocoder": 5},
    )
