"""Plain `vllm serve MODEL --omni` for each release of VoxCPM."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from tests.budget import exact
from tests.serving.server import embedded_audio, events, inline, quick_frame_cost, samples, serve
from tests.support import ROOT, assert_same_audio

pytestmark = [pytest.mark.server, pytest.mark.slow]

FRAME = {"voxcpm-0.5b": 1280, "voxcpm-1.5": 7056, "voxcpm2": 7680}
SAY = {"input": "Hello there", "seed": 7, "max_new_tokens": 12}
SAID = {"text": "Hello there", "seed": 7, "max_frames": 12}
LONG = "This text is long enough for the 180 patches that this checkpoint makes."


@pytest.fixture(
    scope="module",
    params=FRAME,
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(checkpoint, poisoned, name):
    return poisoned(checkpoint(name, frames=180))


@pytest.fixture(scope="module")
def embedded(model, name, clip, tmp_path_factory):
    requests = {
        "cost": {"text": LONG, "seed": 1},
        "plain": SAID,
        "guided": SAID | {"guidance": 3.0},
        "cloned": SAID | {"ref_audio": clip, "ref_text": "Words"},
        **{f"crowd{n}": {"text": "Word " * (n + 1), "seed": n, "max_frames": 3 + 2 * n} for n in range(5)},
    }
    if name == "voxcpm2":
        requests["reference"] = SAID | {"ref_audio": clip}
        requests["designed"] = SAID | {"ref_audio": clip, "instruct": "Softly"}
    return embedded_audio(model, tmp_path_factory.mktemp("embedded"), requests)


@pytest.fixture(scope="module")
def server(model, embedded, tmp_path_factory):
    with serve(model, tmp_path_factory.mktemp("server"), "--max-num-seqs 4 --max-model-len 512") as running:
        assert "npu-tts serves voxcpm on Ascend910B3" in running.log
        yield running
        assert running.open("/health").status == 200


def test_a_served_patch_costs_what_an_embedded_one_does(server, embedded, name):
    """tests/models/test_launches.py has the embedded engine's counts at the real depth."""
    cost = quick_frame_cost(server, FRAME[name], input=LONG, seed=1)
    assert [*cost.values()] == [*embedded["cost"]]
    assert cost == exact(name) | {"device_kernels": cost["device_kernels"]}


def test_plain_and_cloned_requests(server, embedded, name, clip):
    assert_same_audio(server.audio(**SAY, voice="default"), embedded["plain"])
    assert_same_audio(server.audio(**SAY, extra_params={"guidance": 3.0}), embedded["guided"])
    assert_same_audio(server.audio(**SAY, ref_audio=inline(clip), ref_text="Words"), embedded["cloned"])
    assert server.upload({"name": "me", "consent": "test", "ref_text": "Words"}, {"audio_sample": clip}).status == 200
    uploaded = embedded["reference" if name == "voxcpm2" else "cloned"]
    assert_same_audio(server.audio(**SAY, voice="me", stream_format="audio"), uploaded)
    if name == "voxcpm2":
        assert_same_audio(server.audio(**SAY, voice="me", ref_text="Words"), embedded["cloned"])
        assert_same_audio(server.audio(**SAY, voice="me", instructions="Softly"), embedded["designed"])
        assert_same_audio(server.audio(**SAY, ref_audio=inline(clip), instructions="Softly"), embedded["designed"])


def test_a_stream(server, embedded, name):
    *deltas, _ = events(server.speech(**SAY, stream=True, response_format="pcm"))
    chunks = [samples(base64.b64decode(delta["audio"])) for delta in deltas]
    assert [len(chunk) // FRAME[name] for chunk in chunks] == ([1, 2, 4, 5] if "0.5b" in name else [1, 2, 4, 4, 1])
    assert_same_audio(server.audio(**SAY, stream_format="audio"), embedded["plain"])


def test_the_first_chunk_comes_early_and_a_disconnect_ends_the_work(server, name):
    before = server.totals()["replays"]
    with server.speech(input=LONG, stream_format="audio", response_format="pcm") as response:
        assert len(response.read(2 * FRAME[name])) == 2 * FRAME[name]
    assert 0 < server.totals()["replays"] - before < 60, "it ran to its end, after 180 patches"


def test_requests_that_end_or_fail_leave_the_others_running(server, embedded):
    def ask(n):
        body = {"input": "Word " * (n + 1), "seed": n, "max_new_tokens": 3 + 2 * n}
        return server.audio(**body, stream_format="audio" if n % 2 else None)

    with ThreadPoolExecutor(5) as pool:
        answers = pool.map(ask, range(5))
        failed = server.speech(input="NaN ~")
        assert (failed.status, "NaN or infinity" in failed.read().decode()) == (500, True)
        for n, audio in enumerate(answers):
            assert_same_audio(audio, embedded[f"crowd{n}"])


def test_a_client_is_told_of_a_cap(server):
    assert server.speech(**SAY).headers["x-npu-tts-finish-reason"] == "length"


def test_invalid_requests(server, name, clip):
    cases = [
        ({"input": " "}, "empty"),
        ({"voice": "ryan"}, "Invalid voice"),
        ({"ref_text": "Words"}, "needs its reference audio"),
        ({"extra_params": {"guidance": -1}}, "guidance"),
        ({"extra_params": {"flow_steps": 4}}, "fixed at start-up"),
        ({"extra_params": {"cfg_value": 3}}, "Did you mean guidance?"),
        ({"language": "Latin"}, "finds the language by itself"),
        *[({"ref_audio": inline(clip)}, "with its transcript")] * (name != "voxcpm2"),
    ]
    for fields, cause in cases:
        response = server.speech(**SAY | fields)
        assert response.status == 400
        assert cause in json.load(response)["error"]["message"]


def test_a_split_text_outlasts_max_model_len_in_one_voice(checkpoint, tmp_path):
    model, text = checkpoint("voxcpm2", frames=24), "Hello you. " + "We sat down at last. 你好世界。" * 36
    embedded = embedded_audio(model, tmp_path, {"long": {"text": text, "seed": 2, "max_frames": 999}})["long"]
    frames, body = len(embedded) // FRAME["voxcpm2"], {"input": text, "seed": 2, "response_format": "pcm"}
    assert 256 < frames < 999
    with serve(model, tmp_path, "--max-model-len 256 --max-num-seqs 2") as server, ThreadPoolExecutor(1) as pool:
        streamed = pool.submit(lambda: events(server.speech(**body, stream=True)))
        whole = server.speech(**body)
        assert_same_audio(samples(whole.read()), embedded)
        assert whole.headers["x-npu-tts-finish-reason"] == "stop"
        assert whole.headers["x-vllm-omni-output-tokens"] == str(frames + 1)
        *deltas, done = streamed.result()
        assert_same_audio(samples(b"".join(base64.b64decode(delta["audio"]) for delta in deltas)), embedded)
        assert (done["usage"]["finish_reason"], done["usage"]["output_tokens"]) == ("stop", frames + 1)

        capped = body | {"max_new_tokens": 30}
        response = server.speech(**capped)
        assert response.headers["x-npu-tts-finish-reason"] == "length"
        assert_same_audio(samples(response.read()), embedded[: 30 * FRAME["voxcpm2"]])
        assert events(server.speech(**capped, stream=True))[-1]["usage"]["finish_reason"] == "length"
        (item,) = json.load(server.open("/v1/audio/speech/batch", {"items": [capped]}))["results"]
        assert item["usage"]["finish_reason"] == "length"


def test_retries_flow_steps_and_precomputed_voices(checkpoint, on_cpu, clip, tmp_path):
    model, encoded = checkpoint("voxcpm2"), on_cpu("voxcpm2").encode_clip(clip)
    encoded.save(saved := tmp_path / "voice.safetensors")
    voice = encoded.arrays
    parts = {"ref_audio_feat": torch.tensor(voice["reference"]), "audio_feat": torch.tensor(voice["continuation"])}
    save_file(parts, tmp_path / "both.safetensors")
    manifest = {"model_type": "voxcpm2", "voices": {"both": {"prompt_text": "Words"}}}
    (tmp_path / "custom_voice_manifest.json").write_text(json.dumps(manifest))
    config = (ROOT / "stage_configs" / "voxcpm.yaml").read_text()
    (tmp_path / "mine.yaml").write_text(f"{config}custom_voice_dir: {tmp_path}\n")
    requests = {
        "retried": {"text": "Hey", "seed": 3},  # as in the parity test, its third attempt is kept
        "both": SAID | {"ref_audio": saved, "ref_text": "Words", "with_reference": True},
    }
    embedded = embedded_audio(model, tmp_path, requests, flow_steps=4)
    args = f"""--deploy-config {tmp_path / "mine.yaml"} --hf-overrides '{{"flow_steps": 4}}'"""
    with serve(model, tmp_path, f"{args} --max-num-seqs 1 --max-model-len 512") as server:
        assert_same_audio(server.audio(input="Hey", seed=3), embedded["retried"])
        assert_same_audio(server.audio(input="Hey", seed=3, max_new_tokens=400), embedded["retried"])
        assert server.log.count("is made again") == 4
        assert_same_audio(server.audio(**SAY, voice="both"), embedded["both"])


def test_int8_nz_and_no_triton(checkpoint, tmp_path):
    model, options = checkpoint("voxcpm2"), {"int8": True, "nz": True, "triton": False}
    embedded = embedded_audio(model, tmp_path, {"plain": SAID}, **options)
    with serve(
        model, tmp_path, f"--max-num-seqs 1 --max-model-len 256 --hf-overrides '{json.dumps(options)}'"
    ) as server:
        assert_same_audio(server.audio(**SAY), embedded["plain"])
        assert "Triton is switched off" in server.log
        kernels = server.totals()["kernels"]
    assert "triton" not in kernels
    assert all(any(part in kernel for kernel in kernels) for part in ("WeightQuant", "WeightNz"))
