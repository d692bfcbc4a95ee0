"""A registered model under plain `vllm serve --omni`, on the real torch-npu."""

import http.client
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from npu_tts.platform.releases import MAIN, WITH_OUR_PIPELINE
from tests.serving import phone
from tests.serving.server import clip_host, embedded_audio, events, inline, samples, serve
from tests.support import ROOT, assert_same_audio, python_path, run, serving_python

pytestmark = pytest.mark.server

ARGS = "--max-num-seqs 2 --max-model-len 512"
TEXT = "Oli otya?"


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    args = "--max-num-seqs 4 --max-model-len 512 --allowed-media-domains localhost --shutdown-timeout 10"
    with serve(checkpoint("spark-tts"), tmp_path_factory.mktemp("server"), args, NPU_TTS_STEP_TIMEOUT="10") as started:
        yield started


def test_served_audio_is_the_embedded_engines(server, checkpoint, clip, tmp_path):
    requests = {
        "id": {"text": TEXT, "voice": "248", "seed": 1},
        "described": {"text": TEXT, "voice": "male", "seed": 2, "max_frames": 9, "pitch": "low", "temperature": 1.5},
        "cloned": {"text": TEXT, "ref_audio": clip, "ref_text": "Hm.", "seed": 3, "max_frames": 9},
    }
    want = embedded_audio(checkpoint("spark-tts"), tmp_path, requests, batch_size=1, max_length=512)
    assert "on its own pipeline" in server.log
    streamed = server.speech(input=TEXT, voice="248", seed=1, stream=True, stream_format="audio", response_format="pcm")
    assert_same_audio(samples(streamed.read()), want["id"])
    extra = {"pitch": "low", "temperature": 1.5}
    assert_same_audio(
        server.audio(input=TEXT, voice="Male", seed=2, max_new_tokens=9, extra_params=extra), want["described"]
    )
    cloning = {"input": TEXT, "seed": 3, "max_new_tokens": 9}
    assert_same_audio(server.audio(**cloning, ref_audio=inline(clip), ref_text="Hm."), want["cloned"])
    assert server.upload({"name": "Ann", "consent": "yes", "ref_text": "Hm."}, {"audio_sample": clip}).status == 200
    assert_same_audio(server.audio(**cloning, voice="Ann"), want["cloned"])


def test_voices_are_listed_and_a_wrong_one_is_refused(server):
    assert {"female", "male"} <= set(json.load(server.open("/v1/audio/voices"))["voices"])
    refusal = server.speech(input=TEXT, voice="ryan")
    assert refusal.status == 400 and b"Unknown voice" in refusal.read()


def test_an_upload_cannot_take_the_name_of_a_speaker(server, clip):
    before = server.audio(input=TEXT, voice="248", seed=1, max_new_tokens=3)
    for name in ("248", "Male", "default"):
        refusal = server.upload({"name": name, "consent": "yes"}, {"audio_sample": clip})
        assert refusal.status == 400 and b"own voices" in refusal.read()
    assert (server.audio(input=TEXT, voice="248", seed=1, max_new_tokens=3) == before).all()


def test_fields_that_it_does_not_use_are_refused(server, clip):
    for fields, cause in [
        ({"non_streaming_mode": True}, "does not use non_streaming_mode"),
        ({"speaker_embedding": [0.5]}, "does not use speaker_embedding"),
        ({"task_type": "Base"}, "needs ref_audio"),
        ({"x_vector_only_mode": True}, "needs ref_audio"),
    ]:
        assert cause in server.refusal(input=TEXT, **fields)
    cloning = {"input": TEXT, "seed": 3, "max_new_tokens": 3, "ref_audio": inline(clip)}
    assert_same_audio(server.audio(**cloning, ref_text="Hm.", x_vector_only_mode=True), server.audio(**cloning))


def test_a_websocket_gives_the_models_rate_and_says_how_a_speech_ended(server):
    stream = {"voice": "248", "seed": 1, "stream_audio": True, "response_format": "pcm"}
    cap = {"max_new_tokens": 2}
    heard = server.websocket(
        TEXT, stream | cap, stream, stream | cap | {"stream_audio": False}, stream | {"voice": "x"}
    )
    assert [each["audio.start"]["sample_rate"] for each in heard[:2]] == [16000, 16000]
    assert [each["audio.done"]["finish_reason"] for each in heard] == ["length", "stop", "length", "error"]


def test_the_formats_of_a_phone_line(server):
    phone.check_formats(server, voice="248")
    phone.check_refusals(server)


def test_an_allowed_host_is_fetched_from_but_cannot_redirect_to_another_local_one(server, clip):
    say = {"input": TEXT, "seed": 3, "max_new_tokens": 3}
    with clip_host(clip) as (port, asked):
        allowed, other = f"http://localhost:{port}", f"http://127.0.0.1:{port}"
        fetched = server.audio(**say, ref_audio=f"{allowed}/to/{allowed}/clip")
        assert_same_audio(fetched, server.audio(**say, ref_audio=inline(clip)))
        assert "private, loopback" in server.refusal(**say, ref_audio=f"{allowed}/to/{other}/secret")
        assert "404" in server.refusal(**say, ref_audio=f"{allowed}/missing")
    assert "/secret" not in asked


def test_the_address_guard_behind_a_proxy_and_with_a_name_that_changes(clip):
    with clip_host(clip) as (port, asked):
        environment = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_PLUGINS": ""}
        environment["PYTHONPATH"] = python_path()
        run(serving_python(), "-m", "tests.serving.addresses", port, cwd=ROOT, env=environment)
    assert asked == ["http://clips.invalid/proxied"]


def test_a_step_that_hangs_fails_its_requests_and_the_health_check(server):
    say = {"input": TEXT, "voice": "248", "seed": 1, "response_format": "pcm"}
    stage = server.stage
    stage.suspend()
    try:
        raw, sse = server.speech(**say, stream_format="audio"), server.speech(**say, stream=True)
        assert "has not ended within 10 s" in server.refusal(500, **say)
        assert "The server hangs" in events(sse)[-1]["error"]["message"]
        with pytest.raises(http.client.IncompleteRead):
            raw.read()
        assert "The server hangs" in server.await_health(503, seconds=0)["reason"]
        assert "The server hangs" in server.refusal(503, **say, stream_format="audio")
    finally:
        stage.resume()
    server.await_health(200)
    assert len(server.audio(input=TEXT, voice="248", max_new_tokens=3)) == 3 * 320


def test_a_signal_to_every_process_drains_the_server(server):
    """It is the last test of this server. The stage is stopped meanwhile, so that no request can end early."""
    say = {"input": TEXT, "voice": "248", "seed": 1}
    whole, stage = server.audio(**say), server.stage
    endless = say | {"input": f"{TEXT} " * 500, "response_format": "pcm", "extra_params": {"by_sentence": True}}
    with ThreadPoolExecutor(2) as pool:
        plain = pool.submit(server.refusal, 500, **endless)
        long = pool.submit(events, server.speech(**endless, stream=True))
        stage.suspend()
        short = server.speech(**say, response_format="pcm", stream_format="audio")
        os.killpg(server.pid, signal.SIGTERM)
        stage.resume()
        assert "shutting down" in server.await_health(503)["reason"]
        assert "shutting down" in server.refusal(503, **say)
        assert_same_audio(samples(short.read()), whole)
        assert "did not end within its 10 s" in plain.result()
        assert "did not end within its 10 s" in long.result()[-1]["error"]["message"]
    stage.wait(30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "minor"), [("spark-salt", MAIN), *(("spark-tts", n) for n in WITH_OUR_PIPELINE if n != MAIN)]
)
def test_a_fine_tune_and_the_other_releases(checkpoint, tmp_path, name, minor):
    """A fine-tune has its config at the top, and the release in a folder."""
    with serve(checkpoint(name), tmp_path, ARGS, release=minor) as other:
        assert f"0.{minor}." in other.open("/version").read().decode()
        assert len(other.audio(input=TEXT, voice="248", max_new_tokens=7)) == 7 * 320
