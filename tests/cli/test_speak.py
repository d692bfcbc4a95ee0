"""A command in a process of its own has torch-npu installed and no CANN, which by itself breaks `import torch`."""

import logging
import signal
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from npu_tts.cli import main
from tests.support import NPU_TTS, assert_same_audio, read_wav, run

SHORT = ("--seed", 4, "--max-frames", 9, "--max-length", 256, "--device", "cpu")


@pytest.fixture
def speak(monkeypatch, capsys):
    """Runs the command in this process, which spares an import of torch."""

    def run_here(*args):
        logger = logging.getLogger("npu_tts")
        for name, value in (("handlers", []), ("propagate", True), ("level", logger.level)):
            monkeypatch.setattr(logger, name, value)
        monkeypatch.setattr("sys.argv", ["npu-tts", "speak", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(returncode=ended.value.code, stdout=stdout, stderr=stderr)

    return run_here


@pytest.mark.heavy
def test_a_file_and_a_stream_hold_the_audio_of_the_api(checkpoint, on_cpu, tmp_path):
    out, want = tmp_path / "new" / "a.wav", on_cpu().speak("Hello", seed=4, max_frames=9, top_k=7).audio
    done = run(*NPU_TTS, "speak", checkpoint(), "Hello", *SHORT, "--top-k", 7, "-o", out)
    assert done.stdout == f"{out}\n"
    assert "Note: the speech was stopped at the limit of 9 frames" in done.stderr
    assert_same_audio(read_wav(out), want)
    command = [*NPU_TTS, "speak", checkpoint(), "Hello", *SHORT, "--top-k", 7, "--stream", "-o", "-"]
    raw = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    assert_same_audio(np.frombuffer(raw, "<i2") / 32768, want)


def test_a_file_of_lines_keeps_the_good_ones_when_one_fails(speak, checkpoint, poisoned, on_cpu, tmp_path):
    (tmp_path / "in.txt").write_text("First\r\n\r\nBad ~\r\n第三\r\nFourth\r\n", "gbk")
    flags = "--input-file", tmp_path / "in.txt", "--encoding", "gbk", "--batch-size", 2, "-o", tmp_path / "out"
    done = speak(poisoned(checkpoint()), *flags, *SHORT)
    assert done.returncode == 1
    assert "line 3: failed: The model produced NaN" in done.stderr
    assert "[4/4]" in done.stderr
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["0001.wav", "0003.wav", "0004.wav"]
    assert len(done.stdout.split()) == 3
    assert_same_audio(read_wav(tmp_path / "out" / "0003.wav"), on_cpu().speak("第三", seed=4, max_frames=9).audio)


@pytest.mark.heavy
def test_an_interrupted_file_keeps_what_it_finished(checkpoint, on_cpu, tmp_path):
    (tmp_path / "in.txt").write_text("Hello\n" * 2000)
    flags = "--input-file", tmp_path / "in.txt", "--batch-size", 1, "-o", tmp_path / "out"
    with subprocess.Popen(
        [str(word) for word in (*NPU_TTS, "speak", checkpoint(), *flags, *SHORT)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        assert process.stdout.readline().endswith(b"0001.wav\n")
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 1
    kept, want = sorted((tmp_path / "out").iterdir()), on_cpu().speak("Hello", seed=4, max_frames=9).audio
    assert kept[0].name == "0001.wav"
    for path in kept:
        assert_same_audio(read_wav(path), want)


@pytest.mark.heavy
def test_a_failed_stream_leaves_the_old_file(speak, checkpoint, tmp_path):
    (tmp_path / "a.wav").write_text("old")
    flags = "--stream", "--max-length", 256, "--force", "-o", tmp_path / "a.wav"
    done = speak(checkpoint(frames=0), "a" * 30, *flags)
    assert done.returncode == 1
    assert "filled its slot" in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("MODEL", "-o", "a.wav"), "either TEXT or --input-file"),
        (("MODEL", "Hi", "--voice", "bob", "-o", "a.wav"), "Unknown voice"),
        (("MODEL", "Hi", "-o", "."), "-o needs a file"),
        (("MODEL", "Hi", "-o", "a.m4a"), "does not write .m4a"),
        (("./nowhere", "Hi", "-o", "a.wav"), "neither a folder nor a hub id"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(speak, checkpoint, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    done = speak(*(checkpoint() if arg == "MODEL" else arg for arg in args))
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())
