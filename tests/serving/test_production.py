"""The server as deploy/ runs it: under `npu-tts serve`, with two replicas and two API servers. And other set-ups."""

import base64
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
from websockets.sync.client import connect

from npu_tts.platform.releases import MAIN, WITH_OUR_PIPELINE
from tests.serving.scrape import check_requests_are_counted, idle, scrape
from tests.serving.server import Server, _environment, events, running, samples, serve
from tests.support import NPU_TTS, assert_same_audio, dry_run, free_port, read_wav, serving_python

pytestmark = [pytest.mark.server, pytest.mark.slow]

SLOTS, FRAMES = 2, 40
HELLO = {"input": "Hello, caller", "voice": "ryan", "seed": 1}
SIZES = f"--max-num-seqs {SLOTS} --max-model-len 256"


def stages(server):
    found = (each for each in psutil.Process(server.pid).children(recursive=True) if "StageEngine" in each.name())
    return sorted(found, key=lambda each: each.cmdline())


def say(call, kind, **fields):
    call.send(json.dumps({"type": kind, **fields}))


def end_of_utterance(call):
    while True:
        event = {} if isinstance(message := call.recv(60), bytes) else json.loads(message)
        assert event.get("type") != "error", event
        if event.get("type") == "session.done":
            return event


@contextmanager
def held(*processes):
    for each in processes:
        each.suspend()
    try:
        yield
    finally:
        for each in processes:
            each.resume()


@pytest.fixture(scope="module")
def probes():
    """The statuses of /health and /ready during the start, and whether "ready" had been printed a moment later."""
    return set()


@pytest.fixture(scope="module", params=[1, 2], ids=["one API server", "two API servers"])
def server(request, checkpoint, poisoned, tmp_path_factory, probes):
    def is_ready(server):
        with suppress(OSError):
            statuses = server.open("/health").status, server.open("/ready").status
            time.sleep(0.05)
            probes.add((*statuses, "\nready: " in server.log))
        return (200, 200, True) in probes

    probes.clear()
    model, ours = poisoned(checkpoint(frames=FRAMES)), [serving_python(), "-m", "npu_tts"]
    started = Server(free_port(), tmp_path_factory.mktemp("server"))
    args = f"{SIZES} --devices 0,1 --no-fallback --port {started.port} --api-server-count {request.param}"
    command = [*ours, "dry-run", "--report", started.folder / "report.json", "--", *ours, "serve", model, *args.split()]
    variables = _environment() | {"HOME": str(started.folder), "NPU_TTS_MAX_QUEUE": "8", "NPU_TTS_OFF": "swiglu"}
    with running(started, list(map(str, command)), is_ready, env=variables):
        yield started


def test_it_is_ready_only_after_each_replica_has_passed_the_canaries(server, probes):
    assert (200, 503, False) in probes and (200, 200, False) not in probes
    assert server.log.count("Canary streamed") == 2 and len(stages(server)) == 2
    assert idle(server).by("finished_total", "reason") == {"stop": 6, "length": 0, "error": 0, "cancelled": 0}


def test_the_gauges_count_each_replica_once(server):
    for _ in range(8):  # each scrape is a new connection, which either API server may take
        now = idle(server)
        assert now.by("slots", "replica") == {"0": SLOTS, "1": SLOTS} and now("info", pipeline="npu-tts") == 1
        assert now.by("replica_up", "replica") == {"0": 1, "1": 1} and now("fallbacks") == 0
        assert now.by("kv_pages", "replica") == {"0": 4, "1": 4}
        assert now("fast_path_off", path="swiglu", replica=0) == now("fast_path_off", path="swiglu", replica=1) > 0


def test_both_replicas_give_the_same_audio_and_each_request_is_counted_once(server):
    alone, before, seen = server.audio(**HELLO), idle(server), []
    with ThreadPoolExecutor(10) as pool:
        calls = [pool.submit(server.audio, **HELLO, stream_format="audio") for _ in range(10)]
        while not all(call.done() for call in calls):
            seen.append(scrape(server))
            time.sleep(0.2)
    for call in calls:
        assert_same_audio(call.result(), alone)
    added = idle(server) - before
    assert added("finished_total", reason="stop") == added("first_packet_seconds_count") == 10
    assert added("rtf_count", streamed="true") == added("streams_ended_total") == 10
    assert added("audio_seconds_total") == pytest.approx(10 * len(alone) / 24000)
    for replica in 0, 1:
        assert max(now("streams", replica=replica) for now in seen) == SLOTS
        assert max(now("kv_pages_used", replica=replica) for now in seen) == 4
    assert max(now("requests_running") + now("requests_waiting") for now in seen) in (9, 10)


def test_audio_at_double_speed_counts_half(server):
    alone, before = server.audio(**HELLO), idle(server)
    server.audio(**HELLO, speed=2, stream_format="audio")
    assert (idle(server) - before)("audio_seconds_total") == pytest.approx(len(alone) / 24000 / 2)


def test_a_replica_that_stalls_makes_a_gap(server):
    before = idle(server)
    stream = server.speech(**HELLO, response_format="pcm", stream_format="audio")
    stream.read(2)
    with held(*stages(server)):
        time.sleep(4)
    stream.read()
    added = idle(server) - before
    assert added("streams_ended_total", had_gap="true") == 1 and added("gap_seconds_sum") > 3
    assert added("gap_seconds_count") > added("gap_seconds_bucket", le="2.0")


def test_a_signal_ends_readiness_and_lets_the_streams_finish(server):
    alone = server.audio(**HELLO)
    streams = [server.speech(**HELLO, response_format="pcm", stream_format="sse") for _ in range(4)]
    call = connect(f"ws://127.0.0.1:{server.port}/v1/audio/speech/stream", proxy=None, max_size=None)
    say(call, "session.config", voice="ryan", max_new_tokens=2, stream_audio=True, response_format="mulaw")
    for kind, fields in ("input.text", {"text": "One."}), ("input.done", {}), ("input.text", {"text": "And"}):
        say(call, kind, **fields)  # the second utterance begins before the first has ended
    assert end_of_utterance(call)["utterance_index"] == 0
    (supervisor,) = psutil.Process(server.pid).children()
    tree = supervisor.children(recursive=True)
    with held(*stages(server)):
        supervisor.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + 10
        while (response := server.open("/ready")).status == 200:
            assert time.monotonic() < deadline
        assert response.status == 503 and "shutting down" in json.load(response)["reason"]
    for stream in streams:
        *deltas, done = events(stream)
        assert done["usage"]["finish_reason"] == "stop"
        assert_same_audio(samples(b"".join(base64.b64decode(delta["audio"]) for delta in deltas)), alone)
    with call:
        time.sleep(2)  # its writer is slow, and nothing else keeps the server from stopping
        say(call, "input.text", text=" two.")
        say(call, "input.done")
        assert end_of_utterance(call)["utterance_index"] == 1
    assert psutil.wait_procs([supervisor, *tree], 60)[1] == []
    assert os.waitstatus_to_exitcode(os.waitpid(server.pid, 0)[1]) == 0, server.log[-4000:]


def test_a_dead_replica_shows_in_the_metrics_and_the_other_goes_on(checkpoint, tmp_path):
    with serve(checkpoint(frames=FRAMES), tmp_path, SIZES, NPU_TTS_DEVICES="0,1") as server:
        assert "No canary has tested" in json.load(server.open("/ready"))["reason"]
        alone = server.audio(**HELLO)
        stages(server)[0].kill()
        now = scrape(server, lambda now: now.by("replica_up", "replica") == {"0": 0, "1": 1})
        assert now.by("slots", "replica") == {"0": 0, "1": SLOTS} and server.is_healthy()
        for _ in range(2):
            assert_same_audio(server.audio(**HELLO), alone)


@pytest.mark.parametrize(("chip", "soc"), [("A3", "Ascend910_9391"), ("310P", "Ascend310P3")])
@pytest.mark.parametrize("name", ["customvoice", "voxcpm2"])
def test_a_server_for_another_chip_speaks_as_its_embedded_engine(checkpoint, tmp_path, chip, soc, name):
    model, body = checkpoint(name), {"input": "Hello", "seed": 1, "max_new_tokens": 6}
    speak = "speak", model, "Hello", "--seed", 1, "--max-frames", 6, "--max-length", 256, "-o", tmp_path / "a.wav"
    dry_run(tmp_path, serving_python(), *NPU_TTS[1:], *speak, chip=chip, python=serving_python())
    with serve(model, tmp_path, SIZES, chip=chip) as server:
        graphs, status = server.totals()["graphs"], json.load(server.open("/v1/npu-tts/status"))
        assert (status["chip"], status["config"]["dtype"]) == (soc, "float16" if chip == "310P" else "bfloat16")
        for fields in {}, {"stream_format": "audio"}:
            assert_same_audio(server.audio(**body, **fields), read_wav(tmp_path / "a.wav"), 1e-3)
        after = server.totals()
        assert after["graphs"] == graphs > 0 and after["replays"] > 0 and after["cpu_fallbacks"] == 0


@pytest.mark.parametrize("minor", [minor for minor in WITH_OUR_PIPELINE if minor != MAIN])
def test_the_metrics_on_the_other_releases(checkpoint, poisoned, tmp_path, minor):
    with serve(poisoned(checkpoint("customvoice", frames=180)), tmp_path, SIZES, release=minor) as server:
        check_requests_are_counted(server, {"input": "This one fails~ midway", "non_streaming_mode": False})


def test_the_metrics_on_the_stock_stages(checkpoint, tmp_path):
    with serve(checkpoint("customvoice", codebooks=16), tmp_path, "--max-num-seqs 1", NPU_TTS_PROFILE="safe") as server:
        heard = [server.audio(**HELLO, max_new_tokens=12, stream_format=form) for form in (None, "audio")]
        now = scrape(server, lambda now: now("finished_total") == 2)
        assert now("audio_seconds_total") == pytest.approx(sum(map(len, heard)) / 24000)
        assert now("finished_total", reason="length") == 2 and now("first_packet_seconds_count") == 1
        assert now.by("replica_up", "stage") == {"0": 1, "1": 1} and now("fast_path_off", path="pipeline") == 1
