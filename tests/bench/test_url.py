"""`npu-tts bench --url` against a server whose timing is known."""

import base64
import json
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

from npu_tts.errors import InputError, NpuTtsError, SynthesisError
from tests.bench.commands import SHORT, invoke, measured
from tests.bench.mock_server import HEADER, mock_server, sound
from tests.support import NPU_TTS, run


def served(server, *flags):
    return measured("--url", server.url, *flags)["runs"]["server"]


@pytest.mark.heavy
def test_first_packet_gap_and_rtf_are_those_that_the_server_made():
    with mock_server(lambda reply: reply.speak((0.2, 0.1), (0.5, 3.9))) as server:
        (level,) = served(server, "-c", 2, *SHORT)["levels"]
    assert 0.2 <= level["first_packet_s"]["median"] < 0.45, "the WAV header came at once, and is not audio"
    assert level["gap_s"]["median"] == pytest.approx(0.4, abs=0.15)
    assert 0.7 / 4 <= level["rtf"]["median"] < 1 / 4
    assert 8 / 1 < level["throughput"] <= 8 / 0.7
    assert [row["audio_s"] for row in level["requests"]] == [4, 4]
    assert (level["continuity"], level["misses"]) == (0, ["gap_s"])


@pytest.mark.heavy
def test_a_server_with_three_slots_holds_three_streams():
    slots = threading.Semaphore(3)

    def answer(reply):
        with slots:
            reply.begin()
            reply.audio(HEADER + sound(1))
            time.sleep(0.6)
        reply.event("done")
        reply.raw(b"")

    with mock_server(answer) as server:
        flags = "--requests", 1, "--warmup", 0, "--max-first-packet", 400
        done = invoke("--url", server.url, *flags, "-c", "3,4")
    assert "Real-time streams: 3. At 4: " in done.stdout
    assert "late first packets" in done.stdout


@pytest.mark.heavy
@pytest.mark.parametrize(("pace", "seconds"), [("--arrival-rate=40", 0.5), ("--talk-ratio=1", 4)])
def test_paced_requests_are_spread_over_time(pace, seconds):
    with mock_server() as server:
        (level,) = served(server, "-c", 20, "--requests", 20, "--warmup", 0, pace)["levels"]
    assert 0.3 * seconds < level["wall_s"] < 2 * seconds, "all at once they would take a few milliseconds"


def test_a_raw_stream_cut_anywhere_in_its_header():
    def answer(reply):
        reply.begin("audio/wav")
        for piece in (HEADER[:2], HEADER[2:30], HEADER[30:41], HEADER[41:] + sound(0.25), sound(0.5), b""):
            reply.raw(piece)
            time.sleep(0.01)

    with mock_server(answer) as server:
        assert served(server, "-c", 1, *SHORT)["cold"]["audio_s"] == pytest.approx(0.75)


def test_what_is_sent_and_what_is_kept(tmp_path, clip, monkeypatch):
    (tmp_path / "lines.txt").write_bytes("One\r\n\r\n你好\r\n".encode("utf-16"))
    monkeypatch.setenv("VLLM_API_KEY", "not-a-real-key")
    flags = "--input-file", tmp_path / "lines.txt", "--instruct", "Sadly", "--ref-audio", clip, "--max-frames", 9
    with mock_server() as server, mock_server() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        url = f"{server.url}/tts/v1/audio/speech/"
        result = measured("name", "--url", url, "-c", 1, *SHORT, *flags, "--seed", 5, "--body", '{"speed": 1.0}')
        measured("--url", server.url, "-c", 1, *SHORT)
    paths, keys, bodies = zip(*server.requests[:3], strict=True)
    assert (set(paths), set(keys), proxy.requests) == ({"/tts/v1/audio/speech"}, {"Bearer not-a-real-key"}, [])
    assert [(body.pop("input"), body.pop("seed")) for body in bodies] == [("One", 5), ("One", 5), ("你好", 6)]
    assert base64.b64decode(bodies[0].pop("ref_audio").partition(";base64,")[2]) == clip.read_bytes()
    streaming = {"stream": True, "stream_format": "sse", "response_format": "wav"}
    assert bodies[0] == streaming | {"model": "name", "instructions": "Sadly", "max_new_tokens": 9, "speed": 1.0}
    assert server.requests[-1][2].keys() == {"input", *streaming}
    assert "not-a-real-key" not in json.dumps(result)


def test_the_clients_host_is_not_passed_off_as_the_servers():
    pages = {
        "/version": {"version": "0.30.0"},
        "/v1/models": {"data": [{"id": "tts"}]},
        "/v1/npu-tts/status": b"<html>",
    }
    with mock_server(pages=pages) as server:
        found = served(server, "-c", 1, *SHORT)
        assert "does not say what it runs on" in invoke("--url", server.url, "-c", 1, *SHORT).stdout
    assert (found["evidence"], found["chip"], found["host"]) == ("unknown", None, None)
    assert (found["model"], found["versions"]) == ("tts", {"server": "0.30.0"})


def test_a_server_under_the_dry_run_gets_no_verdict(on_cpu):
    from npu_tts.tracing import facts

    status = facts.of_engine(on_cpu("voxcpm-0.5b").engine) | {"evidence": "dry run", "chip": "Ascend910B3"}
    status["config"]["device"] = "npu"
    with mock_server(pages={"/v1/npu-tts/status": status}) as server:
        shown = invoke("--url", server.url, "-c", 1, *SHORT).stdout
    assert "on a stand-in for Ascend910B3" in shown
    assert "DRY RUN" in shown
    assert "a dry run cannot tell" in shown
    assert "yes" not in shown


def _unfinished(reply):
    reply.begin("audio/wav")
    reply.raw(HEADER + sound(1))


def _foreign(reply):
    reply.begin()
    reply.raw(b"data: [1]\n\n")


FAULTS = {
    "answered 500: NaN here": lambda reply: reply.whole(500, {"error": {"message": "NaN\x1bhere"}}),
    "answered 503: Busy": lambda reply: reply.whole(503, b"Busy"),
    "Runaway": lambda reply: reply.speak((0, 1), last="error", error={"message": "Runaway"}),
    "broke off": lambda reply: reply.speak((0, 1), last=None),
    "RemoteProtocolError": _unfinished,
    "held no audio": lambda reply: reply.speak(),
    "not a WAV": lambda reply: reply.whole(200, sound(1)),
    "gives no rate": lambda reply: reply.whole(200, HEADER[:28] + bytes(4) + HEADER[32:] + sound(1)),
    "not of the speech API": _foreign,
    "--timeout": lambda reply: reply.speak((0, 1), (1.5, 1)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_failed_request_is_counted_named_and_fails_the_command(tmp_path, cause):
    def answer(reply):
        FAULTS[cause](reply) if reply.body["seed"] == 1 else reply.speak((0.005, 1))

    flags = "--requests", 3, "--warmup", 0, "--seed", 0, "--timeout", 1, "-o", tmp_path / "a.json"
    with mock_server(answer) as server, pytest.raises(SynthesisError, match=cause):
        invoke("--url", server.url, "-c", 1, *flags)
    found = json.loads((tmp_path / "a.json").read_text())["runs"]["server"]
    assert (found["levels"][0]["failed"], found["streams"]["held"]) == (1, 0)
    assert [row["index"] for row in found["levels"][0]["requests"]] == [0, 2]


@pytest.mark.heavy
def test_a_server_that_fails_at_once_is_not_flooded(tmp_path):
    def answer(reply):
        reply.whole(503, b"") if reply.body["seed"] else reply.speak((0.4, 1))

    with mock_server(answer) as server, pytest.raises(SynthesisError, match="503"):
        invoke("--url", server.url, "-c", 2, *SHORT, "--seed", 0, "--plot", tmp_path / "a.png")
    assert len(server.requests) == 3
    assert (tmp_path / "a.png").stat().st_size


def test_a_refusal_is_bad_input_and_needs_no_torch():
    program = "import sys; sys.modules['torch'] = None; from npu_tts.cli import main; main()"
    with mock_server(lambda reply: reply.whole(400, {"error": {"message": "No such voice"}})) as server:
        done = run(sys.executable, "-c", program, "bench", "--url", server.url, check=False)
    assert (done.returncode, done.stdout, len(server.requests)) == (2, "", 1)
    assert "answered 400: No such voice" in done.stderr


def test_a_server_that_is_down():
    with socket.socket() as silent:  # bound, so that nobody else has the port, and not listening
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(NpuTtsError, match="Is the server up"):
            invoke("--url", f"http://127.0.0.1:{silent.getsockname()[1]}")


@pytest.mark.parametrize("shape", ["", "{address}", "ftp://{address}", "http://a:b@{address}", "http://{address}?k=1"])
def test_a_bad_address_is_refused_before_anything_is_sent(shape):
    with mock_server() as server, pytest.raises(InputError, match="--url"):
        invoke("--url", shape.format(address=server.url.removeprefix("http://")))
    assert not server.requests


def test_an_interrupt_keeps_the_finished_loads(tmp_path):
    stuck = threading.Event()

    def answer(reply):
        if len(server.requests) > 3:
            stuck.set()
            time.sleep(20)
        reply.speak((0, 1))

    with mock_server(answer) as server:
        command = *NPU_TTS, "bench", "--url", server.url, "-c", "1,2", *SHORT, "-o", tmp_path / "a.json"
        listening = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  # a background shell ignores it
        with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, text=True, preexec_fn=listening) as process:
            assert stuck.wait(60)
            process.send_signal(signal.SIGINT)
            assert "the run was cut short" in process.communicate(timeout=15)[0]
    result = json.loads((tmp_path / "a.json").read_text())
    assert (process.returncode, result["complete"]) == (1, False)
    assert [level["streams"] for level in result["runs"]["server"]["levels"]] == [1]
