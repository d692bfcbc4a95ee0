"""Starts the real server through `make serve`, on loopback, and talks to it."""

import base64
import http.client
import http.server
import json
import os
import signal
import subprocess
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil

from npu_tts.platform.releases import MAIN
from tests.budget import FRAMES, KEYS, per_frame, per_frame_from_chunks
from tests.support import (
    ROOT,
    SERVING_ENV,
    dry_run,
    free_port,
    python_path,
    release_home,
    run,
    serving_python,
    warm_caches,
)

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    port: int
    folder: Path
    pid: int = 0

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def open(self, path, body=None, method=None, content_type="application/json"):
        """The response, also if its status is an error."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": content_type}, method=method
        )
        try:
            return _direct.open(request, timeout=600)
        except urllib.error.HTTPError as response:
            return response

    def speech(self, **body):
        return self.open("/v1/audio/speech", body)

    def send_and_hang_up(self, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", "/v1/audio/speech", json.dumps(body), {"Content-Type": "application/json"})
        time.sleep(0.05)
        connection.close()

    def audio(self, **body):
        response = self.speech(response_format="pcm", **body)
        try:
            data = response.read()
        except http.client.IncompleteRead as cut:  # as a raw stream ends at its cap
            assert "max_new_tokens" in body
            data = cut.partial
        assert response.status == 200, data
        return samples(data)

    def refusal(self, status=400, **body):
        response = self.speech(**body)
        assert response.status == status, response.read()[:500]
        return json.load(response)["error"]["message"]

    def websocket(self, text, *configs):
        """The events of each utterance, by type."""
        arguments = self.port, text, *map(json.dumps, configs)
        printed = run(serving_python(), Path(__file__).with_name("websocket_client.py"), *arguments).stdout
        return [json.loads(line) for line in printed.splitlines()]

    @property
    def stage(self):
        children = psutil.Process(self.pid).children(recursive=True)
        return next(each for each in children if "StageEngine" in " ".join(each.cmdline()))

    def is_healthy(self):
        with suppress(OSError):
            return self.open("/health").status == 200
        return False

    def await_health(self, status, seconds=60):
        deadline = time.monotonic() + seconds
        while (response := self.open("/health")).status != status:
            assert time.monotonic() < deadline, self.log[-4000:]
            time.sleep(0.1)
        return json.loads(response.read() or "{}")  # a healthy 0.28 sends no body

    def upload(self, fields, files=None):
        parts = [(f'name="{name}"\r\n', value.encode()) for name, value in fields.items()]
        for name, path in (files or {}).items():
            parts.append((f'name="{name}"; filename="{path.name}"\r\nContent-Type: audio/wav\r\n', path.read_bytes()))
        body = b"".join(b"--cut\r\nContent-Disposition: form-data; %b\r\n%b\r\n" % (h.encode(), v) for h, v in parts)
        return self.open("/v1/audio/voices", body + b"--cut--\r\n", content_type="multipart/form-data; boundary=cut")

    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    def totals(self):
        """The dry run's report, once the server is idle. The dry run rewrites that file four times a second.

        A stage that waits for work sleeps, which shows quickly. A stage that polls does not, so it takes longer.
        """
        stage, before, unchanged, asleep = self.stage, None, 0, 0
        for _ in range(1200):
            now = self.report()
            unchanged = unchanged + 1 if now == before else 0
            asleep = asleep + 1 if stage.status() == psutil.STATUS_SLEEPING else 0
            if min(unchanged, asleep) >= 8 or unchanged >= 30:
                return now
            before = now
            time.sleep(0.1)
        raise AssertionError("the server does not become idle")


def samples(pcm):
    return np.frombuffer(pcm, "<i2").astype(np.float32) / 32768


def events(response):
    return [json.loads(line[5:]) for line in response if line.startswith(b"data:")]


def inline(path):
    return "data:audio/wav;base64," + base64.b64encode(path.read_bytes()).decode()


@contextmanager
def clip_host(clip):
    """Gives its port and the paths asked for. /to/URL redirects, /missing is a 404, and the rest is `clip`."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path.startswith("/to/") else 404 if self.path == "/missing" else 200)
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(clip.read_bytes())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host.server_port, asked
        host.shutdown()


@contextmanager
def running(server, command, is_ready=Server.is_healthy, **options):
    """Starts `command` in a new process group, waits until the server is ready, and ends the whole group afterwards."""
    with (server.folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, **options
        )
    server.pid = process.pid
    try:
        deadline = time.monotonic() + 1200
        while not is_ready(server):
            assert process.poll() is None and time.monotonic() < deadline, server.log[-8000:]
            time.sleep(0.25)
        yield server
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)


def _environment(release=MAIN):
    quiet = {"VLLM_NO_USAGE_STATS": "1", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    overlay = {} if release == MAIN else {"PYTHONPATH": python_path(ROOT, release_home(release))}
    slow_steps = {"NPU_TTS_STEP_TIMEOUT": "600"}  # the CPU computes each step, while other tests run too
    return os.environ | quiet | overlay | slow_steps | warm_caches(release)


def serve(model, folder, args="", chip="910B3", release=MAIN, user_defaults=False, **variables):
    """Runs `make serve`. With `user_defaults`, no NPU_TTS_ variable is set and npu-tts's cache is empty."""
    serving_python()
    server, environment = Server(free_port(), folder), _environment(release) | {"HOME": str(folder)}
    if user_defaults:
        environment = {k: v for k, v in environment.items() if not k.startswith(("NPU_TTS_", "XDG_CACHE_HOME"))}
    settings = f"MODEL={model}", f"ARGS=--port {server.port} {args}", f"REPORT={folder / 'report.json'}", f"CHIP={chip}"
    command = ["make", f"--assume-old={SERVING_ENV}/.installed", "serve", f"SERVING_ENV={SERVING_ENV}", *settings]
    return running(server, command, cwd=ROOT, env=environment | variables)


def embedded_audio(model, folder, requests, **options):
    """The audio of `npu_tts.load(model)` for each named request.

    It runs in the server's environment and dtype, because another build of torch rounds a clip's encoding differently.
    """
    (folder / "requests.json").write_text(json.dumps([options, requests], default=str))
    command = serving_python(), "-m", "tests.serving.embedded", model, folder / "requests.json", folder / "a.npz"
    dry_run(folder, *command, python=serving_python(), cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return dict(np.load(folder / "a.npz"))


def _without_polling(report):
    """Stock's second stage waits on an event each time it polls for input, which depends on the clock."""
    polls = [f["count"] for f in report["findings"] if f["file"].endswith("gpu_model_runner.py")]
    return report | {"syncs": report["syncs"] - max(polls, default=0)}


def _costs(server, lengths, frame, body):
    """What one request of each length adds to the dry run's totals."""
    totals = [server.totals()]
    for frames in lengths:
        assert frames - 1 <= len(server.audio(max_new_tokens=frames, **body)) / frame <= frames  # stock gives one fewer
        totals.append(server.totals())
    totals = map(_without_polling, totals)
    return [{key: after[key] - before[key] for key in KEYS} for before, after in pairwise(totals)]


def frame_cost(server, frame=1920, lengths=FRAMES, **body):
    """By default from requests of 60 and 160 frames, as the manual describes."""
    return per_frame(*_costs(server, lengths, frame, body), lengths[1] - lengths[0])


def quick_frame_cost(server, frame=1920, **body):
    """The same figure from three short requests. It needs our pipeline and no stream, so that chunks have 8 frames."""
    return per_frame_from_chunks(*_costs(server, (4, 8, 12), frame, body))


def supervised(model, **variables):
    """The log of `npu-tts serve`, which is stopped as soon as it is ready."""
    ours, where = [str(serving_python()), "-m", "npu_tts"], ["--host", "127.0.0.1", "--port", str(free_port())]
    command = [*ours, "dry-run", "--", *ours, "serve", str(model), *where, "--max-num-seqs", "1", "--no-fallback"]
    log = []
    with subprocess.Popen(
        command, env=_environment() | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            log.append(line)
            if line.startswith("ready"):
                process.send_signal(signal.SIGTERM)
    assert process.returncode == 0 and any(line.startswith("ready") for line in log), "".join(log)[-6000:]
    return "".join(log)
