"""No command loses a file. They run in this process, which spares an import of torch for each."""

import json
import os
import shutil
import signal
import sys

import pytest
import soundfile
from click.testing import CliRunner

import npu_tts.engine
from npu_tts.cli import cli
from npu_tts.errors import InputError
from tests.profiler.synthetic import Synthetic, speech
from tests.support import read_wav, run, write_clip

SMALL = ("--max-frames", 2, "--max-length", 256, "--chunk-frames", 2, "--device", "cpu")


def command(*words):
    done = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lines.txt").write_text("One\nTwo\nThree\n")


@pytest.fixture
def speak(checkpoint):
    return lambda *words, model="customvoice": command("speak", checkpoint(model), *SMALL, *words)


def test_a_rerun_speaks_only_what_is_missing(speak, tmp_path, monkeypatch):
    paths, first = speak("--input-file", "lines.txt", "-o", "out"), contents(tmp_path / "out")
    (tmp_path / "out").rename(moved := tmp_path / "moved")
    (moved / "0002.wav").unlink()
    (tmp_path / "lines.txt").write_text("One\r\n\r\nTwo\r\nThree\r\nFour", "utf-8-sig")
    speak("--input-file", "lines.txt", "-o", moved, "--batch-size", 1)
    second = contents(moved)
    assert [second[name] == first.get(name) for name in sorted(second)] == [True, False, True, False], "no seed"
    monkeypatch.setattr(npu_tts.engine, "load", None)  # a finished job needs no model
    moved.rename(tmp_path / "out")
    assert speak("--input-file", "lines.txt", "-o", "out").split() == [*sorted(paths.split()), "out/0004.wav"]
    assert contents(tmp_path / "out") == second


def test_other_work_in_the_same_folder_needs_force(speak, tmp_path):
    speak("--input-file", "lines.txt", "-o", "out")
    first = contents(tmp_path / "out")
    (tmp_path / "edited.txt").write_text("One\nToo\nThree\n")
    (tmp_path / "fewer.txt").write_text("One\nTwo\n")
    others = [("edited.txt",), ("fewer.txt",)]
    others += [("lines.txt", *flags) for flags in (("--seed", 1), ("--voice", "ryan"), ("--top-k", 3), ("--int8",))]
    for other in others:
        with pytest.raises(InputError, match="--force"):
            speak("--input-file", *other, "-o", "out")
    with pytest.raises(InputError, match="--force"):
        speak("--input-file", "lines.txt", "-o", "out", model="voxcpm2")
    assert contents(tmp_path / "out") == first
    speak("--input-file", "edited.txt", "-o", "out", "--force")
    assert [name for name, content in contents(tmp_path / "out").items() if content != first[name]] == ["0002.wav"]


def test_a_new_clip_or_new_weights_under_the_old_name_are_other_work(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("voxcpm2"), tmp_path / "model")
    job = "speak", model, *SMALL, "--input-file", "lines.txt", "--ref-audio", write_clip("me.wav", 0.5), "-o", "out"
    command(*job)
    write_clip("me.wav", 0.5, seed=1)
    with pytest.raises(InputError, match="--force"):
        command(*job)
    write_clip("me.wav", 0.5)
    command(*job)
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[::-1])
    with pytest.raises(InputError, match="--force"):
        command(*job)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg"])
@pytest.mark.heavy
def test_only_the_same_request_replaces_a_file(speak, tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    speak("Hi", "-o", path)
    first = path.read_bytes()
    assert soundfile.info(path).format == suffix.upper()
    with pytest.raises(InputError, match="--force"):
        speak("Bye", "-o", path)
    assert path.read_bytes() == first
    speak("Hi", "-o", path, "--stream")
    assert path.read_bytes() != first


def test_a_file_that_was_edited_is_no_longer_ours(speak, tmp_path):
    speak("Hi", "-o", "a.wav")
    comment, louder = soundfile.SoundFile("a.wav").comment, read_wav("a.wav") * 1.1
    with soundfile.SoundFile("a.wav", "w", 24000, 1) as file:
        file.comment = comment
        file.write(louder)
    with pytest.raises(InputError, match="--force"):
        speak("Hi", "-o", "a.wav")


def test_a_file_that_appears_during_the_synthesis_is_kept(speak, tmp_path, monkeypatch):
    load = npu_tts.engine.load
    monkeypatch.setattr(
        npu_tts.engine, "load", lambda *a, **k: ((tmp_path / "a.wav").write_text("x"), load(*a, **k))[1]
    )
    with pytest.raises(InputError, match="--force"):
        speak("Hi", "-o", "a.wav")
    assert (tmp_path / "a.wav").read_text() == "x"


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_speak_never_overwrites_an_input(checkpoint, tmp_path, link):
    model = shutil.copytree(checkpoint("base"), tmp_path / "model")
    (tmp_path / "out").mkdir()
    clip = write_clip(tmp_path / ("me.wav" if link else "out/0002.wav"))
    if link:
        link(clip, "out/0002.wav")
    before = contents(tmp_path / "out"), contents(model)
    for words in (
        ("Hi", "-o", "out/../out/0002.wav"),
        ("--input-file", "lines.txt", "-o", "out"),
        ("Hi", "-o", "model/config.json"),
    ):
        with pytest.raises(InputError, match="never overwritten"):
            command("speak", model, *words, "--ref-audio", clip, "--force")
    assert (contents(tmp_path / "out"), contents(model)) == before


BENCH = "bench", "model", *SMALL, "-c", 1, "--requests", 1, "--warmup", 0, "--input-file", "lines.txt"


@pytest.mark.parametrize(
    ("words", "suffix", "source"),
    [
        (("speak", "model", "Hi", *SMALL, "-o", "OUT"), "txt", "model/vocab.json"),
        ((*BENCH, "-o", "OUT"), "json", "lines.txt"),
        ((*BENCH, "--plot", "OUT"), "pdf", "lines.txt"),
        (("config", "resolve", "model", "--chip", "A3", "-o", "OUT"), "yaml", "model/config.json"),
        (("profile", "report", "capture", "--html", "OUT"), "html", "capture/**/kernel_details.csv"),
        (("profile", "diff", "capture", "capture", "--html", "OUT"), "html", "capture/**/kernel_details.csv"),
        pytest.param(("dry-run", "--report", "OUT", "cat", "lines.txt"), "json", "lines.txt", marks=pytest.mark.dryrun),
    ],
    ids=["speak", "bench", "plot", "config", "report", "diff", "dry-run"],
)
@pytest.mark.heavy
def test_each_command_replaces_its_own_file_and_no_other(checkpoint, tmp_path, words, suffix, source):
    shutil.copytree(checkpoint(), "model")
    with Synthetic(tmp_path / "capture") as capture:
        speech(capture)

    def write(path, *more):
        at = words.index("OUT")
        command(*words[:at], path, *more, *words[at + 1 :])

    (theirs := tmp_path / f"notes.{suffix}").write_text("mine")
    with pytest.raises(InputError, match="--force"):
        write(theirs)
    assert theirs.read_text() == "mine"
    write(theirs, "--force")
    assert theirs.read_bytes() != b"mine"
    write(theirs)
    (link := tmp_path / f"link.{suffix}").symlink_to(next(tmp_path.glob(source)))
    before = link.read_bytes()
    with pytest.raises(InputError, match=r"overwritten"):
        write(link, "--force")
    assert link.read_bytes() == before


def test_another_measurement_does_not_replace_a_bench_result(checkpoint, tmp_path):
    (tmp_path / "model").symlink_to(checkpoint())
    command(*BENCH, "-o", "a.json")
    with pytest.raises(InputError, match="--force"):
        command(*BENCH, "--eager", "-o", "a.json")
    assert json.loads((tmp_path / "a.json").read_text())["complete"]


@pytest.mark.parametrize(
    "words", [("verify", "model", "-o"), ("profile", "record", "model", "-o"), ("make-checkpoint", "voxcpm2")]
)
def test_a_command_that_fills_a_folder_takes_only_an_empty_one(tmp_path, words):
    with pytest.raises(InputError, match="not an empty folder"):
        command(*words, tmp_path)
    assert list(contents(tmp_path)) == ["lines.txt"]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_a_write_leaves_no_partial_file(tmp_path, ending):
    program = f"""
import signal
from npu_tts.platform.outputs import whole_file
signal.signal({ending:d}, signal.SIG_DFL)
with whole_file("lines.txt") as file:
    file.write(b"half")
    signal.raise_signal({ending:d})
"""
    before = contents(tmp_path)
    assert run(sys.executable, "-c", program, check=False).returncode == -ending
    assert contents(tmp_path) == before
