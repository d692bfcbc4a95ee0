"""A model that makes up its voice, on the real server: a WebSocket's speech is that of `stream` in Python."""

import base64
import json

import numpy as np
import pytest

import npu_tts
from npu_tts.platform.releases import MAIN, WITH_OUR_PIPELINE
from tests.serving import phone
from tests.serving.server import samples, serve
from tests.support import assert_same_audio, differ

pytestmark = [pytest.mark.server, pytest.mark.slow]
WORDS = ["Hi", ",", " ACME", " has", " 2", " cats", ".", " Bye"]


@pytest.fixture(scope="module", params=sorted(WITH_OUR_PIPELINE, key=lambda minor: minor != MAIN))
def server(request, checkpoint, tmp_path_factory):
    (words := (folder := tmp_path_factory.mktemp("server")) / "words.txt").write_text("ACME=Ack me\n")
    flags = "--max-num-seqs 1 --max-model-len 512 --dtype float32"
    with serve(checkpoint("voxcpm2"), folder, flags, release=request.param, NPU_TTS_DICTIONARY=str(words)) as started:
        yield started


@pytest.fixture(scope="module")
def model(checkpoint):
    return npu_tts.load(
        checkpoint("voxcpm2"), device="cpu", batch_size=1, max_length=512, dictionary={"ACME": "Ack me"}
    )


def test_formats_refusals_and_a_call(server):
    phone.check_formats(server, input="Hello")
    phone.check_refusals(server)
    phone.check_a_call(server)


def test_a_websocket_keeps_the_voice_as_python_does(server, model):
    settings = {"seed": 2, "normalize": True, "sample_rate": 16000, "language": "en-US", "dictionary": {"Bye": "Ciao"}}
    with phone.call(server, **settings) as call:
        pieces = call.say(*WORDS)
    assert call.of("audio.start", "sentence_text") == ["Hi,", "ACME has 2 cats.", "Bye"]
    assert call.of("audio.start", "sample_rate") == [16000] * 3
    assert call.of("audio.done", "end") == pytest.approx(np.cumsum([len(piece) / 32000 for piece in pieces]))
    assert_same_audio(samples(b"".join(pieces)), np.concatenate([*model.stream(WORDS, **settings)]), 1e-3)
    assert differ(samples(pieces[2]), server.audio(input="Bye", **settings | {"seed": 4})), "alone it has another voice"


def test_segments_and_the_batch_route(server, model):
    text, settings = "ACME is in. Go on.", {"seed": 2, "sample_rate": 8000}
    want = model.speak(text, by_sentence=True, **settings)
    answer = json.load(server.speech(input=text, segments=True, response_format="pcm", **settings))
    assert answer["segments"] == [segment._asdict() for segment in want.segments] and len(want.segments) == 2
    assert_same_audio(samples(base64.b64decode(answer["audio"])), want.audio, 1e-3)
    items = [{"input": "Hello"}, {"input": "Hello", "speed": 9}, {"input": "Hello", "response_format": "flac"}]
    body = {"items": items, "response_format": "mulaw", "max_new_tokens": 2}
    first, second, third = json.load(server.open("/v1/audio/speech/batch", body))["results"]
    assert (first["media_type"], len(base64.b64decode(first["audio_data"]))) == ("audio/PCMU", 2 * 1280)
    assert "speed must be" in second["error"] and third["media_type"] == "audio/flac"


def test_an_interruption_or_a_hang_up_frees_the_only_slot(server):
    for ending in ("input.cancel", None):
        with phone.call(server, split_granularity="none", by_sentence=True) as call:
            call.write("Hello there. " * 400)
            call.send("input.done")
            call.until("audio")
            if ending:
                call.send(ending)
                call.until("input.cancelled")
        before = server.report()["replays"]
        server.audio(input="Hello", max_new_tokens=1)
        assert server.totals()["replays"] - before < 400, "each of the 400 sentences would take 20"


def test_a_sessions_mistakes_are_reported_and_it_goes_on(server):
    with phone.call(server, seed=1, max_new_tokens=1) as call:
        for fields, cause in (({"speed": 3}, "speed must be"), ({"response_format": "wav"}, "no header")):
            call.send("session.config", **phone.CLAUSES | fields)
            assert cause in call.until("error")["message"]
        good, bad, after = call.say("Hi, <break time='1s'/> so. Bye")
        assert good and after and not bad and "sentence 1: The text holds SSML" in call.of("error", "message")[-1]
        assert call.of("audio.done", "finish_reason") == ["length", "error", "length"]
        assert call.say() == [] and call.of("session.done", "total_sentences") == [3, 0]
        call.write("a" * 100_001)
        assert "waiting to be spoken" in call.until("error")["message"]
