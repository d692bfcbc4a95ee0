"""A speech server on loopback whose timing and faults a test decides."""

import base64
import json
import struct
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

RATE = 16000
HEADER = struct.pack(
    "<4sI4s4sIHHIIHH4sI", b"RIFF", 2**32 - 1, b"WAVE", b"fmt ", 16, 1, 1, RATE, 2 * RATE, 2, 16, b"data", 0
)


def sound(seconds):
    return bytes(2 * round(seconds * RATE))


class Reply(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *args):
        pass

    def whole(self, status, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def begin(self, kind="text/event-stream"):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def raw(self, data):
        """Empty data ends the reply."""
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def event(self, kind, **fields):
        self.raw(
            f"event: speech.audio.{kind}\ndata: {json.dumps({'type': f'speech.audio.{kind}', **fields})}\n\n".encode()
        )

    def audio(self, data):
        self.event("delta", audio=base64.b64encode(data).decode())

    def speak(self, *packets, last="done", **fields):
        """Each packet is a wait and a length. The header goes at once, by itself."""
        self.begin()
        self.audio(HEADER)
        for wait, seconds in packets:
            time.sleep(wait)
            self.audio(sound(seconds))
        if last:
            self.event(last, **fields)
        self.raw(b"")

    def do_GET(self):
        self.whole(*((200, self.server.pages[self.path]) if self.path in self.server.pages else (404, b"Not found")))

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], self.body))
        self.close_connection = True
        with suppress(ConnectionError):
            self.server.answer(self)

    def end_headers(self):
        self.send_header("Connection", "close")
        super().end_headers()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def mock_server(answer=lambda reply: reply.speak((0.005, 1)), pages=None):
    with _Server(("127.0.0.1", 0), Reply) as server:
        server.answer, server.pages, server.requests = answer, pages or {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
