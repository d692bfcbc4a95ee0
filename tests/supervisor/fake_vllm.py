"""Plays `vllm serve`, with a stage process. FAULT says what goes wrong, and on which profiles: `hang:latency,safe`."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER = Path(os.environ["FOLDER"])
READY = Path(os.environ["NPU_TTS_READY_FILE"])
PROFILE = os.environ.get("NPU_TTS_PROFILE")
fault, _, profiles = os.environ.get("FAULT", "").partition(":")
fault = fault if (PROFILE or "latency") in profiles else ""
draining = []
STAGE = """
import signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
def wait_for_the_card():
    time.sleep(600)
wait_for_the_card()
"""


def record(**event):
    with (FOLDER / "events").open("a") as file:
        print(json.dumps(event), file=file)


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, data=b"", length=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        if (FOLDER / "mute").exists() and PROFILE != "safe":
            time.sleep(600)
        if draining:
            return self.reply(503, b'{"reason": "The server is shutting down."}')
        stuck = (FOLDER / "stuck").exists() and PROFILE != "safe"
        self.reply(200 if stage.poll() is None and not stuck else 503)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = body | {"ref_audio": len(body.get("ref_audio", ""))}
        record(request=request, key=self.headers["Authorization"], ready=READY.exists(), ready_file=str(READY))
        sound = b"\x00\x20\x00\xe0" * 2000
        if fault == "watchdog":
            (FOLDER / "stuck").touch()
            return self.reply(500, b"A step has not ended within 30 s")
        if fault == "crash":
            os._exit(9)
        while fault == "hang" and body.get("stream"):
            self.reply(200, sound, 10**9)
            time.sleep(0.2)
        if fault == "endless":  # as stock, which fills the cap and calls that a success
            sound = b"\x00\x20\x00\xe0" * 960 * (body["max_new_tokens"] - 1)
        if (fault == "needs a clip" and body.get("task_type") != "Base") or fault == "needs more":
            return self.reply(400, b"This checkpoint does not support that task.")
        if fault == "second clip" and len(body.get("ref_audio", "")) > 150_000:
            return self.reply(500, b"AICore fault")
        return self.reply(200, {"silent": bytes(8000), "empty": b""}.get(fault, sound))

    def log_message(self, *args):
        pass


def on_signal(number, _):
    record(signal=number)
    if fault == "drains":
        draining.append(threading.Timer(float(os.environ["DRAIN"]), os._exit, [0]).start())
    elif fault != "deaf":
        os._exit(0)


stage = subprocess.Popen([sys.executable, "-S", "-c", STAGE], start_new_session=True)
signal.signal(signal.SIGTERM, on_signal)
signal.signal(signal.SIGINT, on_signal)
record(pids=[os.getpid(), stage.pid], argv=sys.argv[1:], profile=PROFILE, devices=os.environ["NPU_TTS_DEVICES"])
if "--deploy-config" in sys.argv and (file := Path(sys.argv[sys.argv.index("--deploy-config") + 1])).exists():
    record(config=file.read_text())
print("the server's log")
if fault == "usage":
    sys.exit(2)
if fault == "no start":
    time.sleep(600)
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
