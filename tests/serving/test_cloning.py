"""Voice cloning on a Base checkpoint. This server has the defaults that a user gets, so it runs the self-check."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import save_file

from tests import support
from tests.serving.server import clip_host, embedded_audio, inline, serve
from tests.support import ROOT, write_clip

pytestmark = pytest.mark.server

SAY = {"input": "Hello there", "seed": 3, "max_new_tokens": 10}


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    """Past ten seconds, where transformers 4.57 and 5.x would encode differently."""
    return write_clip(tmp_path_factory.mktemp("long") / "long.wav", seconds=11, rate=16000, seed=2)


@pytest.fixture(scope="module")
def model(checkpoint):
    """It stops after 250 frames: later than the runaway guard, and almost at once after a clip of 21 s."""
    return checkpoint("base", frames=250)


@pytest.fixture(scope="module")
def encoded(on_cpu, clip):
    return on_cpu("base").encode_clip(clip)


@pytest.fixture(scope="module")
def embedded(model, clip, long_clip, encoded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedded")
    encoded.save(saved := folder / "voice.safetensors")
    say = {"text": "Hello there", "seed": 3, "max_frames": 10}
    requests = {
        "transcript": say | {"ref_audio": clip, "ref_text": "Words"},
        "vector": say | {"ref_audio": clip},
        "saved transcript": say | {"ref_audio": saved, "ref_text": "Words"},
        "saved vector": say | {"ref_audio": saved},
        "long": say | {"ref_audio": long_clip, "ref_text": "More words"},
    }
    return embedded_audio(model, folder, requests)


@pytest.fixture(scope="module", params=["defaults", pytest.param("not autotuned", marks=pytest.mark.slow)])
def server(request, model, tmp_path_factory):
    variables = {} if request.param == "defaults" else {"NPU_TTS_AUTOTUNE": "0"}
    with serve(model, tmp_path_factory.mktemp("server"), user_defaults=True, **variables) as running:
        yield running


@pytest.fixture(scope="module")
def assert_same_audio(server):
    """An autotuned vocoder rounds bfloat16 in other places. Other codes would give a noise as loud as the speech."""

    def same_codes(got, want):
        assert len(got) == len(want)
        assert (got - want).std() < 0.1 * want.std()

    return same_codes if "timed faster" in server.log else support.assert_same_audio


def test_with_no_flag_it_picks_our_config_and_passes_the_self_check(server):
    assert "npu-tts serves qwen3_tts on Ascend910B3 with" in server.log
    assert "npu_fused_infer_attention_score" in server.log
    assert "16 x 4096 positions" in server.log and "25 graphs" in server.log
    (saved,) = server.folder.glob(".cache/npu-tts/self-check/*/verdicts.json")
    verdicts = json.loads(saved.read_text())
    assert verdicts["complete"] and not verdicts["failed"]


def test_cloned_requests_plain_streamed_and_at_once(server, assert_same_audio, embedded, clip, long_clip):
    cases = [
        ("transcript", {"ref_audio": inline(clip), "ref_text": "Words"}),
        ("transcript", {"ref_audio": inline(clip), "ref_text": "Words", "stream_format": "audio", "voice": "alloy"}),
        ("vector", {"ref_audio": inline(clip), "x_vector_only_mode": True}),
        ("long", {"ref_audio": inline(long_clip), "ref_text": "More words", "task_type": "Base"}),
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        for (name, _), audio in zip(cases, pool.map(lambda case: server.audio(**SAY, **case[1]), cases), strict=True):
            assert_same_audio(audio, embedded[name])
    assert server.speech(**SAY, **cases[0][1]).headers["x-vllm-omni-input-audio-tokens"] == "13"


def test_uploaded_voices_and_speaker_vectors(server, assert_same_audio, embedded, clip, encoded):
    vector = encoded.arrays["speaker"].tolist()
    assert_same_audio(server.audio(**SAY, task_type="Base", speaker_embedding=vector), embedded["saved vector"])
    for name, expected, fields, files in [
        ("Told", "transcript", {"ref_text": "Words"}, {"audio_sample": clip}),
        ("heard", "vector", {}, {"audio_sample": clip}),
        ("measured", "saved vector", {"speaker_embedding": json.dumps(vector)}, {}),
    ]:
        assert server.upload({"name": name, "consent": "test", **fields}, files).status == 200
        assert_same_audio(server.audio(**SAY, voice=name), embedded[expected])
    assert server.open("/v1/audio/voices/told", method="DELETE").status == 200
    assert server.speech(**SAY, voice="told").status == 400


def test_a_brief_speech_and_a_runaway_one_leave_the_other_running(server, assert_same_audio, embedded, clip, tmp_path):
    """The brief speech is two frames long, and so is its first chunk. So its last step brings no audio."""
    brief = {"ref_audio": inline(write_clip(tmp_path / "long.wav", 21)), "ref_text": "Words", "stream_format": "audio"}
    server.audio(**SAY, **brief)  # so that its clip is encoded already
    voice = {"ref_audio": inline(clip), "ref_text": "Words"}
    with ThreadPoolExecutor(2) as pool:
        runaway = pool.submit(server.refusal, 500, input="Hi", seed=1, max_new_tokens=400, **voice)
        other = pool.submit(server.audio, **SAY | {"max_new_tokens": 150}, **voice)
        assert len(server.audio(**SAY, **brief, initial_codec_chunk_frames=2)) == 2 * 1920
        assert not other.done()
    assert "had not ended after 192 frames" in runaway.result(), "a runaway is an error, also under a cap"
    assert len(other.result()) == 150 * 1920
    assert_same_audio(other.result()[: 10 * 1920], embedded["transcript"])


def test_bad_clips_get_a_400(server, clip, tmp_path):
    for fields, cause in [
        ({"ref_audio": inline(clip)}, "ref_text"),
        ({"ref_audio": inline(write_clip(tmp_path / "short.wav", 0.5)), "ref_text": "A"}, "too short"),
        ({"ref_audio": "data:audio/wav;base64,bm90IGF1ZGlv", "ref_text": "A"}, "audio"),
        ({"ref_audio": [inline(clip)] * 2, "ref_text": "A"}, "ref_audio"),
        ({"task_type": "Base", "speaker_embedding": [0.5] * 3}, "expected 128"),
    ]:
        response = server.speech(**SAY, **fields)
        assert response.status == 400
        assert cause in json.load(response)["error"]["message"]


@pytest.mark.parametrize(
    ("make", "subtype", "cause"),
    [
        (np.zeros_like, "PCM_16", "only silence"),
        (lambda wave: np.sign(wave) / 32768, "PCM_16", "only silence"),
        (lambda wave: np.stack([wave, -wave], 1), "FLOAT", "cancel each other"),
        (lambda wave: wave * 11196 / abs(wave).max(), "FLOAT", "peaks at 11,196"),
        (lambda wave: np.resize(wave, 8000 * 601), "PCM_U8", "lasts 601"),
        (lambda wave: np.resize(wave, 8000 * 40), "PCM_U8", "too long"),
        (lambda wave: wave, "PCM_16", "cut short"),
    ],
)
def test_a_clip_with_no_voice_is_refused_inline_and_as_an_upload(server, clip, tmp_path, make, subtype, cause):
    soundfile.write(bad := tmp_path / "bad.wav", make(soundfile.read(clip)[0]), 8000, subtype)
    if cause == "cut short":
        bad.write_bytes(bad.read_bytes()[:30_000])
    assert cause in server.refusal(**SAY, ref_audio=inline(bad), ref_text="A")
    assert server.upload({"name": "kept", "consent": "test"}, {"audio_sample": clip}).status == 200
    refusal = server.upload({"name": "kept", "consent": "test"}, {"audio_sample": bad})
    assert refusal.status == 400 and cause in refusal.read().decode()
    assert "kept" in json.load(server.open("/v1/audio/voices"))["voices"]


def test_by_default_nothing_is_fetched_from_the_servers_own_network(server, clip):
    with clip_host(clip) as (port, asked):
        for host in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"):
            assert "private, loopback" in server.refusal(**SAY, ref_audio=f"http://{host}:{port}/a.wav", ref_text="A")
        part = {"type": "audio_url", "audio_url": {"url": f"http://127.0.0.1:{port}/a.wav"}}
        assert server.open("/v1/chat/completions", {"messages": [{"role": "user", "content": [part]}]}).status >= 400
    assert asked == []
    assert "allowed-local-media-path" in server.refusal(**SAY, ref_audio=clip.as_uri(), ref_text="A")


def test_with_the_stage_dead_no_stream_begins(server, clip):
    """It is the last test of this server."""
    server.stage.kill()
    assert "has died" in server.await_health(503)["reason"]
    for kind in ("audio", "sse", None):
        body = SAY | {"ref_audio": inline(clip), "ref_text": "A", "response_format": "pcm", "stream_format": kind}
        assert "has died" in server.refusal(503, **body)


@pytest.mark.slow
def test_a_copy_of_our_config_with_precomputed_voices(model, embedded, encoded, tmp_path):
    speaker, codes = (torch.tensor(encoded.arrays[part]) for part in ("speaker", "codes"))
    save_file({"speaker_embedding": speaker, "ref_code": codes}, tmp_path / "saved.safetensors")
    voices = {mode: {"mode": mode, "file": "saved.safetensors", "ref_text": "Words"} for mode in ("icl", "xvec")}
    (tmp_path / "custom_voice_manifest.json").write_text(json.dumps({"model_type": "qwen3_tts", "voices": voices}))
    config = (ROOT / "stage_configs" / "qwen3_tts.yaml").read_text().replace("max_num_seqs: 256", "max_num_seqs: 3")
    (tmp_path / "mine.yaml").write_text(f"{config}custom_voice_dir: {tmp_path}\n")
    with serve(model, tmp_path, f"--deploy-config {tmp_path / 'mine.yaml'} --max-model-len 512") as server:
        assert "3 x 512 positions" in server.log
        support.assert_same_audio(server.audio(**SAY, voice="icl"), embedded["saved transcript"])
        support.assert_same_audio(server.audio(**SAY, voice="xvec"), embedded["saved vector"])
