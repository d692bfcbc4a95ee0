"""`npu-tts speak` with text from stdin, phone audio, subtitles and JSON Lines."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile
from click.testing import CliRunner

import npu_tts.engine
from npu_tts import InputError
from npu_tts.cli import cli
from tests.support import NPU_TTS, ROOT, assert_same_audio, python_path, read_wav, run, write_clip


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint(frames=6)


@pytest.fixture(scope="module")
def model(folder):
    return npu_tts.load(folder, device="cpu", batch_size=2, max_length=512)


@pytest.fixture
def speak(folder, model, tmp_path, monkeypatch):
    """Runs the command in this process and in a new folder, on the model that is loaded already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(npu_tts.engine, "load", lambda *args, **options: model)

    def invoke(*words, input=None, error=None):
        done = CliRunner().invoke(cli, ["speak", str(folder), "--seed", "1", *map(str, words)], input)
        if error:
            assert isinstance(done.exception, InputError) and error in str(done.exception), done.exception
        elif done.exception:
            raise done.exception
        return done

    return invoke


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def write_lines(path, *lines):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))


@pytest.mark.heavy
def test_stdin_is_spoken_as_it_comes(folder, model):
    flags = "--seed 1 --device cpu --max-length 512 --format mulaw -o -"
    command = [*NPU_TTS, "speak", str(folder), "-", *flags.split()]
    first = len(b"".join(model.stream("你好，", seed=1, format="mulaw")))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        data = "\ufeff你好，世界".encode()
        process.stdin.write(data[:-1])  # it ends inside a character, and there is no line end
        process.stdin.flush()
        (watchdog := threading.Timer(120, process.kill)).start()
        heard = process.stdout.read(first)
        watchdog.cancel()
        assert len(heard) == first, "no audio came while stdin was open"
        process.stdin.write(data[-1:])
        process.stdin.close()
        heard += process.stdout.read()
    want = b"".join(model.stream(["你好，世界"], seed=1, format="mulaw"))
    assert process.returncode == 0 and np.mean(np.frombuffer(heard, "u1") == np.frombuffer(want, "u1")) > 0.99


@pytest.mark.heavy
def test_stdin_to_a_file_with_subtitles_and_what_a_failure_keeps(speak, model, tmp_path):
    speak("-", "--encoding", "gbk", "-o", "a.wav", "--subtitles", "a.srt", input="“好，走。”再见".encode("gbk"))
    assert_same_audio(read_wav("a.wav"), np.concatenate([*model.stream(["“好，走。”再见"], seed=1)]))
    assert (tmp_path / "a.srt").read_text().splitlines()[2::4] == ["“好，走。”", "再见"]
    speak("-", "-o", "a.wav", input="Hi", error="--force")
    speak("-", "-o", "b.wav", input="Hi. So <break/>", error="SSML")
    assert not (tmp_path / "b.wav").exists()
    assert_same_audio(read_wav("b.partial.wav"), model.speak("Hi.", seed=1).audio)
    speak("-", "-o", "c.wav", input=b"\n\xff", error="Line 2 of stdin is not utf-8")


@pytest.mark.parametrize("stream", [(), ("--stream",)])
@pytest.mark.heavy
def test_the_flags_are_the_keywords(speak, model, tmp_path, stream):
    (tmp_path / "words.txt").write_text("ACME=Ack me")
    flags = *stream, "--speed", 0.8, "--normalize", "--dictionary", "words.txt", "--language", "en-US"
    want = model.speak("Ack me two. Go.", seed=1, speed=0.8, language="English", by_sentence=True, sample_rate=16000)
    done = speak("ACME 2. Go.", *flags, "--sample-rate", 16000, "--subtitles", "a.vtt", "-o", "a.wav")
    assert done.stdout == "a.wav\na.vtt\n" and soundfile.info("a.wav").samplerate == 16000
    assert_same_audio(read_wav("a.wav"), want.audio)
    assert f"00:00:00.000 --> 00:00:{want.segments[0].end:06.3f}\nACME 2.\n" in (tmp_path / "a.vtt").read_text()
    raw = speak("Hi", *stream, "--format", "alaw", "-o", "-").stdout_bytes
    speak("Hi", *stream, "--format", "alaw", "-o", "b.wav")
    assert raw in (tmp_path / "b.wav").read_bytes() and len(raw) == round(8000 * model.speak("Hi", seed=1).seconds)


def test_subtitles_replace_only_their_own_kind(speak, tmp_path):
    for _ in range(2):
        speak("Hi. Go.", "-o", "a.wav", "--subtitles", "a.srt")
    speak("Bye.", "-o", "b.wav", "--subtitles", "a.srt", error="--force")
    assert "Go." in (tmp_path / "a.srt").read_text()


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (("--format", "gsm"), "Unknown format 'gsm'"),
        (("--format", "mp3"), "the name a.wav says another"),
        (("--speed", 3), "speed must be a number from 0.5 to 2, not 3.0"),
        (("--subtitles", "a.txt"), "a.txt must end in .srt or .vtt"),
        (("--dictionary", "words.txt"), "Line 2 of the dictionary words.txt"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads_and_the_old_file_stays(speak, tmp_path, monkeypatch, words, error):
    monkeypatch.setattr(npu_tts.engine, "load", None)
    (tmp_path / "words.txt").write_text("a=b\nc")
    (tmp_path / "a.wav").write_text("old")
    speak("Hi", "-o", "a.wav", "--force", *words, error=error)
    assert (tmp_path / "a.wav").read_text() == "old"


@pytest.mark.heavy
def test_json_lines_have_their_own_names_and_settings(speak, model, tmp_path):
    (tmp_path / "words.txt").write_text("A=one\nB=two")
    write_lines(
        tmp_path / "job.txt",
        {"id": "欢迎", "text": "Hi", "voice": "ryan", "seed": 7, "options": {"top_k": 3}},
        {"text": "A B", "voice": None, "dictionary": {"B": "three"}, "format": "flac"},
        {"id": 5, "input": "Hi", "response_format": "mulaw", "speed": 2},
    )
    job = "--input-file", "job.txt", "--voice", "eric", "--option", "top_k=9", "--dictionary", "words.txt", "-o", "out"
    done = speak(*job, "--subtitles", "srt")
    names = ["0002.flac", "0002.srt", "5.srt", "5.wav", "欢迎.srt", "欢迎.wav"]
    assert names_in("out") == names and sorted(done.stdout.split()) == [f"out/{name}" for name in names]
    assert "[3/3] line " in done.stderr and done.stderr.count(" left)") == 3 and "(0:00:00 left)" in done.stderr
    assert_same_audio(read_wav("out/欢迎.wav"), model.speak("Hi", voice="ryan", seed=7, top_k=3).audio)
    assert_same_audio(read_wav("out/0002.flac"), model.speak("one three", voice="eric", seed=1, top_k=9).audio)
    assert soundfile.info("out/5.wav").subtype == "ULAW"
    assert "line " not in speak(*job, "--subtitles", "srt").stderr, "all is finished"
    (tmp_path / "words.txt").write_text("A=won\nB=two")
    speak(*job, "--subtitles", "srt", error="--force")


BAD_LINES = {
    '{"text": "Hi"': "not valid JSON at column 14",
    '["Hi"]': "not a JSON object",
    '{"txt": "Hi"}': 'no "text"',
    '{"text": 5}': "text must be a string",
    '{"text": "a", "text": "b"}': "'text' twice",
    '{"text": "Hi", "id": "../a"}': "cannot name a file",
    '{"text": "Hi", "id": "FIRST"}': "like that of line 1",
    '{"text": "Hi", "speed": 9}': "speed must be",
    '{"text": "Hi", "format": "gsm"}': "Unknown format",
    '{"text": "Hi", "options": 1}': "must be an object",
    '{"text": "Hi", "ref_audio": "none.wav"}': "is not a file",
    '{"text": "Hi", "dictionary": {"a": 1}}': "needs a replacement",
    '{"text": "Hi", "voise": "ryan"}': "no option voise",
    '{"text": "Hi", "greedy": "false"}': "greedy must be true or false",
    '{"text": "Hi", "cls": 1}': "no option cls",
    "[" * 9999: "nested too deeply",
}


@pytest.mark.heavy
def test_a_bad_line_is_named_and_the_others_are_spoken(speak, tmp_path):
    lines = [{"id": "first", "text": "Hi"}, *BAD_LINES, {"text": "Bye"}]
    write_lines(tmp_path / "a.jsonl", *lines)
    said = speak("--input-file", "a.jsonl", "-o", "out", error="16 of 18 texts failed (line 2, 3, 4").stderr
    for number, cause in enumerate(BAD_LINES.values(), 2):
        assert any(f"line {number}" in line.lower() and cause in line for line in said.splitlines()), cause
    assert names_in("out") == ["0018.wav", "first.wav"]
    write_lines(tmp_path / "a.jsonl", lines[0], *[{"text": "Hi"}] * 16, lines[-1])
    assert "[16/16]" in speak("--input-file", "a.jsonl", "-o", "out").stderr


def test_a_lines_clip_is_never_overwritten(speak, tmp_path):
    (tmp_path / "job").mkdir()
    clip = write_clip(tmp_path / "job" / "me.wav").read_bytes()
    write_lines(tmp_path / "job" / "a.jsonl", {"id": "me", "text": "Hi"}, {"text": "Hi", "ref_audio": "me.wav"})
    speak("--input-file", "job/a.jsonl", "-o", "job", "--force", error="never overwritten")
    assert (tmp_path / "job" / "me.wav").read_bytes() == clip


@pytest.mark.slow
def test_a_hundred_thousand_lines_take_constant_memory_and_resume_after_a_kill(tmp_path):
    """The model is the example port, which has no weights and so is quick."""
    source = shutil.copytree(ROOT / "examples/hum_tts", tmp_path / "source")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "-t", tmp_path / "site", source)
    variables = os.environ | {"PYTHONPATH": python_path(tmp_path / "site")}
    run(*NPU_TTS, "make-checkpoint", "hum", tmp_path / "model", env=variables)
    write_lines(tmp_path / "a.jsonl", *({"id": f"call-{n}", "text": str(n % 10), "seed": n} for n in range(100_000)))
    flags = "--device cpu --batch-size 32 --chunk-frames 2 --input-file a.jsonl -o out"
    command = [*NPU_TTS, "speak", "model", *flags.split()]

    def job(lines):
        """The paths that it prints, and its memory at every ten thousandth."""
        with (
            (tmp_path / "log").open("w") as log,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, cwd=tmp_path, env=variables) as process,
        ):
            paths, memory = set(), []
            for path in islice(process.stdout, lines):
                paths.add(path)
                if len(paths) % 10_000 == 5000:
                    memory.append(psutil.Process(process.pid).memory_info().rss >> 20)
            if lines:
                process.kill()
        assert process.returncode == (-signal.SIGKILL if lines else 0)
        return paths, memory

    _, before = job(26_000)
    made = {path.name: path.stat().st_mtime_ns for path in (tmp_path / "out").glob("*.wav")}
    paths, after = job(None)
    print("MiB:", before, after)
    assert len(paths) == 100_000 and f"/{100_000 - len(made)}]" in (tmp_path / "log").read_text()
    assert all((tmp_path / "out" / name).stat().st_mtime_ns == time for name, time in made.items())
    assert max(after[3:]) - after[3] <= 2 and max(before) - before[0] <= 2, "the kernel may also take pages back"
