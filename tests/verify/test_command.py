"""`npu-tts verify` as a user runs it, and the report that they would attach to an issue."""

import hashlib
import json
import re
import shutil
import socket
import sys

import pytest
import soundfile
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from npu_tts.cli.verify import verify
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.verify.checks import Checks
from npu_tts.verify.measures import Measure, Outcome
from npu_tts.verify.privacy import Scrubber
from npu_tts.verify.words import Listener
from tests.support import NPU_TTS, ROOT, dry_run, read_wav, run, write_clip

QUICK = ["--batch-size", 1, "--max-length", 256, "--chunk-frames", 2, "--frames", 1, "--speeches", 2]
HOST, USER = "atlas-07.lab.example", "xiaoming"


def invoke(*args):
    return CliRunner().invoke(verify, [str(arg) for arg in (*QUICK, "--device", "cpu", *args)])


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.fixture
def planted_names(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: HOST)
    monkeypatch.setenv("LOGNAME", USER)


@pytest.fixture
def only_speeches(monkeypatch):
    monkeypatch.setattr(Checks, "cases", lambda self: [])


@pytest.mark.heavy
def test_a_passing_run(checkpoint, tmp_path):
    model = checkpoint("voicedesign")
    done = invoke(model, "-o", tmp_path, "--max-frames", 2, "--json")
    assert done.exit_code == 0, done.output
    report = report_in(tmp_path)
    assert json.loads(done.stdout) == report
    assert [report[key] for key in ("version", "complete", "passed", "evidence")] == [1, True, True, "CPU"]
    assert [entry["check"] for entry in report["checks"]] == ["steps", "steps", "stream", "repeat", "speech", "speech"]
    weights = hashlib.sha256((model / "model.safetensors").read_bytes()).hexdigest()
    assert report["checkpoint"]["weights_sha256"] == weights

    timing = report["timing"]
    assert timing["note"] is None
    assert timing["speedup"] == pytest.approx(timing["plain"]["seconds"] / timing["fast"]["seconds"])
    assert timing["fast"]["audio_seconds"] == sum(soundfile.info(wav).duration for wav in tmp_path.glob("*-fast.wav"))
    assert [len(read_wav(tmp_path / f"{n}-{path}.wav")) for n in (1, 2) for path in ("fast", "plain")] == [3840] * 4

    page = (ROOT / "docs" / "verify.md").read_text()
    measures = {name for entry in report["checks"] for name in entry["measures"]}
    keys = {*report, *report["plan"], *report["checks"][0], *timing, *timing["fast"], *measures}
    assert keys <= set(re.findall(r"`(\w+)`", page))


@pytest.mark.heavy
def test_a_failure_is_reported_without_names_or_paths(checkpoint, tmp_path, monkeypatch, planted_names):
    model = shutil.copytree(checkpoint("voxcpm-1.5"), tmp_path / "Acme secret voices" / "v7 final")
    clip, output = write_clip(tmp_path / "the boss.wav", 0.5), tmp_path / "private results"
    seen = []

    def crash(self, size):
        seen.append(report_in(output))
        raise RuntimeError(f"EZ9999 on {HOST} (10.1.2.3) for {USER}: no {model}/a.bin, {clip} or '/opt/my work/k.o'")

    monkeypatch.setattr(Checks, "batch", crash)
    monkeypatch.setattr(Checks, "repeat", lambda self, voice: Outcome({"steps": Measure(float("nan"), 0.1)}))
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", f"dump:/home/{USER}/dumps")
    cloning = "--ref-audio", clip, "--ref-text", "My password is swordfish."
    done = invoke(model, "-o", output, "--max-frames", 1, "--flow-steps", 2, *cloning)
    assert type(done.exception) is NpuTtsError
    assert re.search(r"^FAILED +repeat +cloned +steps NaN is over 0.1$", done.stdout, re.MULTILINE)

    text, report = (output / "report.json").read_text(), report_in(output)
    private = "atlas", "example", USER, "10.1.2.3", "Acme", "secret", "final", "boss", "private", "my work", "swordfish"
    assert not [word for word in (*private, "/", "NaN") if word in text]
    error = "RuntimeError: EZ9999 on <host> (<address>) for <user>: no <path>, <path> or <path>"
    assert report["checks"][0]["error"] == error
    assert (report["complete"], report["passed"], report["checks"][-1]["status"]) == (True, False, "passed")
    assert (seen[1]["complete"], seen[1]["passed"], seen[1]["running"]["case"]) == (False, False, "batch of 2")


@pytest.mark.heavy
def test_a_failed_check_exits_with_1(checkpoint, tmp_path):
    options = "-o", tmp_path, "--max-frames", 3, "--flow-steps", 2, "--tolerance", 1e-12, "--device", "cpu"
    done = run(*NPU_TTS, "verify", checkpoint("voxcpm-0.5b"), *QUICK, *options, check=False)
    assert done.returncode == 1
    assert "A check failed" in done.stderr
    assert "Traceback" not in done.stderr
    assert report_in(tmp_path)["plan"]["tolerance_given"]


def test_a_name_is_only_taken_out_of_free_text(monkeypatch, planted_names):
    monkeypatch.setenv("LOGNAME", "npu")
    report = {"device": "npu", "operators": [{"reason": "npu@ATLAS-07 lacks its input"}]}
    assert Scrubber([])(report) == {"device": "npu", "operators": [{"reason": "<user>@<host> lacks its input"}]}
    others = {"cache": "/srv/cache", "whisper": "openai/whisper-large-v3"}
    assert Scrubber([])(others) == others | {"cache": "<path>"}


@pytest.mark.heavy
def test_speech_that_never_ends_fails(checkpoint, tmp_path, only_speeches):
    done = invoke(checkpoint("voxcpm-0.5b", frames=0), "-o", tmp_path, "--speeches", 1, "--flow-steps", 2)
    assert type(done.exception) is NpuTtsError
    error = report_in(tmp_path)["checks"][0]["error"]
    assert error.startswith("On the fast path: Part 1 of") and "The speech had not ended" in error
    assert "Nothing was timed" in done.stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--voice", "nobody"], "Unknown voice"),
        (["--ref-audio", __file__], "cannot be read as WAV"),
        (["--frames", 128, "--instruct", "Slowly. " * 12], "Raise --max-length"),
        (["--whisper", "no/such-model"], "cannot be loaded as a Whisper model"),
        (["-o", ROOT / "docs"], "nothing is overwritten"),
        (["-o", ROOT / "README.md" / "out"], "cannot be made"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(checkpoint, tmp_path, args, message):
    done = invoke(checkpoint("customvoice-1b7"), "-o", tmp_path / "out", *args)
    assert isinstance(done.exception, InputError)
    assert message in str(done.exception)
    assert not (tmp_path / "out").exists()


@pytest.mark.dryrun
@pytest.mark.slow
def test_under_the_dry_run_the_clock_is_not_a_cards(checkpoint, tmp_path):
    command = *NPU_TTS, "verify", checkpoint("voxcpm-0.5b")
    options = "-o", tmp_path / "out", "--max-frames", 2, "--flow-steps", 2
    done, counts = dry_run(tmp_path, *command, *QUICK, *options, chip="310P")
    report = report_in(tmp_path / "out")
    assert (report["passed"], report["evidence"], report["chip"]) == (True, "dry run", "Ascend310P3")
    assert report["timing"]["speedup"] is None
    assert "says nothing about a card" in report["timing"]["note"]
    assert report["timing"]["note"] in done.stdout
    assert counts["replays"] > 20


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["910B3", "A3", "310P"])
def test_the_support_table(checkpoint, tmp_path, chip):
    """Each model on random weights in the README's table."""
    names = "customvoice", "voicedesign", "base", "spark-tts", "voxcpm-0.5b", "voxcpm-1.5", "voxcpm2"
    short = "--max-frames", 2, "--speeches", 1
    calls = [[*map(str, (checkpoint(name), "-o", tmp_path / name, *QUICK, *short))] for name in names]
    calls[3] += ["--max-length", "512"]  # the random tokenizer spells bytes, and the lookahead takes room too
    calls[3][0] = str(
        checkpoint("spark-tts", frames=0)
    )  # at 50 frames a second, the clips are longer than its stop frame
    for call in calls[4:]:
        call += ["--flow-steps", "2"]
    program = f"from npu_tts.cli.verify import verify\nfor call in {calls}: verify(call, standalone_mode=False)"
    dry_run(tmp_path, sys.executable, "-c", program, chip=chip)
    for report in (report_in(tmp_path / name) for name in names):
        assert (report["passed"], report["evidence"]) == (True, "dry run")
        assert any(grant["graphs"] for grant in report["fast_paths"]["graphs"])


def test_a_pickled_whisper_is_refused_where_unpickling_is_unsafe(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "whisper"}')
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    monkeypatch.setattr("torch.__version__", "2.9.0")
    with pytest.raises(InputError, match=r"2\.10"):
        Listener(str(tmp_path))


@pytest.mark.heavy
def test_an_adapter_reaches_both_paths_and_its_name_is_kept_out(checkpoint, tmp_path, monkeypatch, only_speeches):
    model, layer = checkpoint("voxcpm2"), "base_lm.layers.1.mlp.down_proj"
    outputs, inputs = load_file(model / "model.safetensors")[f"{layer}.weight"].shape
    monkeypatch.chdir(tmp_path)
    (adapter := tmp_path / "theboss").mkdir()
    parts = {f"{layer}.lora_A": torch.randn(2, inputs), f"{layer}.lora_B": torch.randn(outputs, 2)}
    save_file(parts, adapter / "lora_weights.safetensors")
    (adapter / "lora_config.json").write_text('{"lora_config": {"r": 2, "alpha": 2}}')
    for output, options in (("base", ()), ("tuned", ("--lora", "theboss"))):
        done = invoke(model, "-o", output, "--max-frames", 2, "--flow-steps", 2, "--speeches", 1, *options)
        assert done.exit_code == 0, done.exception
    assert "theboss" not in (tmp_path / "tuned" / "report.json").read_text()
    for name in ("1-fast.wav", "1-plain.wav"):
        assert abs(read_wav(tmp_path / "base" / name) - read_wav(tmp_path / "tuned" / name)).max() > 1e-3
