"""Prints what each utterance of one WebSocket brings. It runs in the serving environment, which has `websockets`."""

import json
import sys

from websockets.sync.client import connect

port, text, *configs = sys.argv[1:]
with connect(f"ws://127.0.0.1:{port}/v1/audio/speech/stream", proxy=None, max_size=None) as socket:
    for config in configs:
        socket.send(json.dumps({"type": "session.config", **json.loads(config)}))
        socket.send(json.dumps({"type": "input.text", "text": text}))
        socket.send(json.dumps({"type": "input.done"}))
        events = {}
        while "session.done" not in events:
            if isinstance(message := socket.recv(300), bytes):
                assert "audio.start" in events
            else:
                events[json.loads(message)["type"]] = json.loads(message)
        print(json.dumps(events))
