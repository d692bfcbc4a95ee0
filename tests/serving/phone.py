"""What a phone agent asks of a server. The checks hold for any model, so each server's tests can call them."""

import base64
import io
import json
import os
import re
import sys
from contextlib import contextmanager

import numpy as np
import soundfile
from websockets.sync.client import connect

from npu_tts.engine.audio import encode
from npu_tts.engine.conversion import Converter, Output
from tests.serving.server import events
from tests.support import ROOT, run, trained_weights

CLAUSES = {"stream_audio": True, "split_granularity": "clause", "response_format": "pcm"}


class Call:
    def __init__(self, socket):
        self._socket = socket
        self.events, self.sentences = [], []  # the audio of each

    def send(self, kind, **fields):
        self._socket.send(json.dumps({"type": kind, **fields}))

    def write(self, *texts):
        for text in texts:
            self.send("input.text", text=text)

    def until(self, kind):
        """Reads up to the next event of this kind, or up to the next "audio"."""
        while True:
            if isinstance(message := self._socket.recv(600), bytes):
                assert self.events[-1]["type"] == "audio.start", "audio came outside a sentence"
                self.sentences[-1] += message
                event = {"type": "audio"}
            else:
                self.events.append(event := json.loads(message))
                self.sentences += [b""] * (event["type"] == "audio.start")
            if event["type"] == kind:
                return event

    def say(self, *texts):
        """The audio of one utterance's pieces."""
        first = len(self.sentences)
        self.write(*texts)
        self.send("input.done")
        self.until("session.done")
        return self.sentences[first:]

    def of(self, kind, key):
        return [event[key] for event in self.events if event["type"] == kind]


@contextmanager
def call(server, **config):
    with connect(f"ws://127.0.0.1:{server.port}/v1/audio/speech/stream", proxy=None, max_size=None) as socket:
        (opened := Call(socket)).send("session.config", **CLAUSES | config)
        yield opened


def g711(data, subtype="ULAW"):
    return soundfile.read(io.BytesIO(data), format="RAW", subtype=subtype, samplerate=8000, channels=1, dtype="f4")[0]


def check_formats(server, **body):
    """Each way to ask for 8 kHz A-law gives what the engine's converter makes of the plain audio."""
    body = {"input": "Hi", "seed": 1} | body
    plain, rate = soundfile.read(io.BytesIO(server.speech(**body).read()), dtype="f4")
    want = g711(encode(Converter(Output(format="alaw"), rate)(plain, last=True), 8000, "alaw"), "ALAW")
    body |= {"response_format": "alaw"}
    whole, raw = server.speech(**body), server.speech(**body, stream_format="audio")
    assert whole.headers["content-type"] == raw.headers["content-type"] == "audio/PCMA"
    answers = [whole.read(), raw.read()]
    *deltas, segments, _ = events(server.speech(**body, stream=True, segments=True))
    answers.append(b"".join(base64.b64decode(delta["audio"]) for delta in deltas))
    assert segments["segments"] == [{"text": body["input"], "start": 0, "end": len(want) / 8000}]
    for answer in answers:
        assert len(answer) == len(want) and np.std(g711(answer, "ALAW") - want) < 0.05 * want.std()
    fast = server.speech(**body, stream_format="audio", speed=1.6).read()
    assert abs(len(fast) - len(want) / 1.6) < 100


def check_refusals(server, **body):
    for fields, cause in (
        ({"response_format": "gsm"}, "Unknown format 'gsm'"),
        ({"response_format": "gsm", "stream": True}, "Unknown format 'gsm'"),
        ({"response_format": "mp3", "stream": True}, "A stream's response_format"),
        ({"response_format": "mulaw", "sample_rate": 16000}, "mulaw has no sample rate of 16000"),
        ({"speed": 2.5}, "speed must be a number from 0.5 to 2"),
        ({"dictionary": {"ok": 5}}, "The entry 'ok' of the dictionary needs a replacement"),
        ({"dictionary": "words.txt"}, "dictionary"),
        ({"extra_params": {"dictionary": "words.txt"}}, "Move it out of extra_params"),
        ({"normalise": True}, "Did you mean normalize"),
        ({"input": '<speak>Hi <break time="1s"/></speak>'}, "SSML"),
    ):
        assert cause in server.refusal(**{"input": "Hi"} | body | fields), fields


def check_a_call(server, **config):
    """Audio comes while the text is open, a cancel stops a sentence, and the next utterance is not disturbed."""
    with call(server, seed=1, **config) as phone:
        phone.write("Hi", ",", " we", " are")
        assert phone.until("audio.done")["finish_reason"] == "stop"
        assert len(server.audio(input="Hi", max_new_tokens=1, **config)), "a writer that waits holds no slot"
        phone.send("input.done")
        phone.write("We have a lot to tell you today. " * 20)
        phone.until("session.done")
        phone.until("audio")
        phone.send("input.cancel")
        phone.until("input.cancelled")
        assert phone.of("audio.start", "sentence_text") == ["Hi,", "we are", "We have a lot to tell you today."]
        assert phone.of("audio.done", "finish_reason") == ["stop", "stop", "cancelled"]
        assert phone.say("Hi,") == phone.sentences[:1]
        assert phone.of("session.done", "cancelled") == [False, True, False]


def run_the_example(server, path, tokens):
    """What it wrote, and the seconds until its first audio and until its last token."""
    flags = "--url", f"ws://127.0.0.1:{server.port}", "--llm", trained_weights(), "--max-tokens", tokens, "-o", path
    program = sys.executable, ROOT / "examples" / "voice_agent.py"
    done = run(*program, "What is a telephone?", *flags, env=os.environ | {"no_proxy": "*"})
    assert (soundfile.info(path).subtype, soundfile.info(path).samplerate) == ("ULAW", 8000)
    return done.stdout.strip(), *map(float, re.findall(r"after ([\d.]+) s", done.stderr)[-2:])
