"""A registered model under plain `vllm serve --omni`, on the real torch-npu."""

import json

import pytest

from npu_tts.platform.releases import WITH_OUR_PIPELINE
from tests.serving.server import embedded_audio, inline, samples, serve
from tests.support import ROOT, assert_same_audio, release_home

pytestmark = pytest.mark.server

ARGS = "--max-num-seqs 2 --max-model-len 512"
TEXT = "Oli otya?"


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    with serve(checkpoint("spark-tts"), tmp_path_factory.mktemp("server"), ARGS) as started:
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "minor"), [("spark-salt", 30), *(("spark-tts", n) for n in WITH_OUR_PIPELINE if n != 30)]
)
def test_a_fine_tune_and_the_other_releases(checkpoint, tmp_path, name, minor):
    """A fine-tune has its config at the top, and the release in a folder."""
    overlay = {} if minor == 30 else {"PYTHONPATH": f"{ROOT}:{release_home(minor)}"}
    with serve(checkpoint(name), tmp_path, ARGS, **overlay) as other:
        assert f"0.{minor}." in other.open("/version").read().decode()
        assert len(other.audio(input=TEXT, voice="248", max_new_tokens=7)) == 7 * 320
