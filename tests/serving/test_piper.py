"""A trained voice under plain `vllm serve FOLDER --omni`, on the real torch-npu: the server returns speech."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from huggingface_hub import constants

import npu_tts
from benchmarks.sentences import SENTENCES
from benchmarks.speech import distance
from npu_tts.bench.work import ENGLISH
from npu_tts.platform.releases import MAIN, WITH_OUR_PIPELINE
from npu_tts.verify.words import Listener
from tests.bench.commands import measured
from tests.serving import phone
from tests.serving.server import samples, serve, supervised
from tests.support import piper_voice, read_wav, whisper

pytestmark = [pytest.mark.server, pytest.mark.slow]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(piper_voice().parent, tmp_path_factory.mktemp("voice") / "ljspeech")


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with serve(folder, tmp_path_factory.mktemp("server"), "--max-num-seqs 8") as started:
        yield started


def test_eight_streams_at_once_reach_the_openai_client_as_speech(server, folder):
    listener, texts = Listener(whisper()), SENTENCES[:8]
    address = f"http://127.0.0.1:{server.port}/v1"
    client = openai.OpenAI(base_url=address, api_key="none", http_client=httpx.Client(trust_env=False, timeout=600))

    def stream(seed):
        fields = {"model": str(folder), "voice": "default", "input": texts[seed], "response_format": "pcm"}
        extra = {"stream": True, "stream_format": "audio", "seed": seed}
        with client.audio.speech.with_streaming_response.create(**fields, extra_body=extra) as response:
            return samples(b"".join(response.iter_bytes()))

    before = server.totals()
    with ThreadPoolExecutor(8) as pool:
        heard = list(pool.map(stream, range(8)))
    after = server.totals()
    scores = [listener.score(audio, 22050, text) for audio, text in zip(heard, texts, strict=True)]
    assert sum(score.errors for score in scores) <= 0.04 * sum(score.length for score in scores), scores

    seconds = sum(map(len, heard)) / 22050
    assert after["cpu_fallbacks"] == 0 and "on its own pipeline" in server.log
    assert (after["syncs"] - before["syncs"]) / seconds < 1, "alone they would take 2 a second, so they shared steps"
    alone = npu_tts.load(folder, device="cpu", batch_size=1)
    want = [alone.speak(texts[seed], seed=seed).audio for seed in (0, 7)]
    assert float(distance(heard[::7], want).split(" dB")[0]) > 35
    assert sorted(path.name for path in folder.iterdir()) == [piper_voice().name, f"{piper_voice().name}.json"]


def test_options_voices_and_refusals(server):
    def length(scale):
        return len(server.audio(input="Yes. No.", extra_params={"length_scale": scale, "noise_w": 0}))

    assert length(2) > 1.4 * length(1)
    assert "ljspeech" in json.load(server.open("/v1/audio/voices"))["voices"]
    for body, message in (({"input": "..."}, b"no word that"), ({"input": "Hi", "voice": "ryan"}, b"Unknown voice")):
        refusal = server.speech(**body)
        assert refusal.status == 400 and message in refusal.read()
    whole = server.speech(input="Hello.")
    assert whole.headers["X-NPU-TTS-Finish-Reason"] == "stop" and whole.read()[24:28] == (22050).to_bytes(4, "little")


def test_a_phone_call(server):
    phone.check_formats(server)
    phone.check_a_call(server)


def test_the_example_speaks_a_language_models_answer_while_it_is_written(server, tmp_path):
    answer, first_audio, last_token = phone.run_the_example(server, tmp_path / "a.wav", 80)
    print(answer, first_audio, last_token)
    assert first_audio < last_token
    score = Listener(whisper()).score(read_wav(tmp_path / "a.wav"), 8000, answer)
    assert score.length > 20 and score.errors <= 0.15 * score.length, score


def test_bench_leaves_out_the_texts_that_it_cannot_speak(server):
    result = measured(
        "--url", f"http://127.0.0.1:{server.port}", "-c", 1, "--requests", 2, "--warmup", 0, "--max-frames", 2
    )
    assert result["work"]["texts"] == list(ENGLISH) and result["complete"]


@pytest.mark.parametrize("minor", [minor for minor in WITH_OUR_PIPELINE if minor != MAIN])
def test_a_file_on_the_other_releases(tmp_path, minor):
    with serve(piper_voice(), tmp_path, "--max-num-seqs 1", release=minor) as other:
        assert f"0.{minor}." in other.open("/version").read().decode()
        assert len(other.audio(input="Hello there.", max_new_tokens=3)) == 3 * 2048


def test_a_hub_id_under_the_supervisor(tmp_path):
    piper_voice()
    variables = {"HOME": str(tmp_path), "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    assert "Canary streamed" in supervised("rhasspy/piper-voices:en_US-ljspeech-medium", **variables)
