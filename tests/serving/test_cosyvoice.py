"""CosyVoice under plain `vllm serve --omni`, on the real torch-npu."""

import json
import os

import pytest

from npu_tts.models import make_checkpoint
from tests.serving.server import embedded_audio, inline, samples, serve
from tests.support import assert_same_audio, run, serving_python

pytestmark = [pytest.mark.server, pytest.mark.slow]

ARGS = """--max-num-seqs 2 --max-model-len 256 --dtype float32 --hf-overrides '{"flow_steps": 2}'"""
DRIFT = 1e-3
LEFT_ALONE = """
import json, sys
from npu_tts.config import bundled
from npu_tts.serving.configs import choose
asked = ({}, False), ({"deploy_config": "cosyvoice3.yaml"}, True), ({"stage_id": 1}, True), ({}, True)
print(json.dumps([bool(choose(sys.argv[1], settings, api)) for settings, api in asked]))
"""


def in_a_hub_cache(name, release, folder):
    home, commit = folder / f"models--{name.replace('/', '--')}", "0" * 40
    make_checkpoint(release, home / "snapshots" / commit, frames=100)
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text(commit)
    return home / "snapshots" / commit


@pytest.mark.parametrize("version", [2, 3])
def test_served_audio_is_the_embedded_engines(clip, tmp_path, version):
    """Version 2 is a fine-tune on the hub, which only its yaml identifies."""
    name = "someone/tuned" if version == 2 else "FunAudioLLM/Fun-CosyVoice3-0.5B-2512"
    folder, short = in_a_hub_cache(name, f"cosyvoice{version}", tmp_path / "hub"), {"text": "Hello.", "seed": 1}
    requests = {
        "streamed": short | {"voice": "ada", "causal": True},
        "cloned": short | {"ref_audio": clip, "ref_text": "Hm.", "max_frames": 9},
        "instructed": short | {"ref_audio": clip, "instruct": "Shout.", "max_frames": 9},
    }
    want = embedded_audio(folder, tmp_path, requests, batch_size=1, max_length=256, dtype="float32", flow_steps=2)
    with serve(name, tmp_path, ARGS, HF_HUB_CACHE=str(tmp_path / "hub")) as server:
        assert "on its own pipeline" in server.log
        assert {"ada", "bo"} <= set(json.load(server.open("/v1/audio/voices"))["voices"])
        streamed = server.speech(
            input="Hello.", voice="Ada", seed=1, stream=True, stream_format="audio", response_format="pcm"
        )
        assert_same_audio(samples(streamed.read()), want["streamed"], DRIFT)

        # As clients of vLLM-Omni's own CosyVoice 3 ask.
        stock = {"input": "Hello.", "seed": 1, "max_new_tokens": 9, "voice": "alloy", "language": "Japanese"}
        transcripts = ["Hm.", *["You are a helpful assistant.<|endofprompt|>Hm."] * (version == 3)]
        for transcript in transcripts:
            assert_same_audio(server.audio(**stock, ref_audio=inline(clip), ref_text=transcript), want["cloned"], DRIFT)
        assert server.upload({"name": "Ann", "consent": "yes", "ref_text": "Hm."}, {"audio_sample": clip}).status == 200
        assert_same_audio(server.audio(**stock | {"voice": "Ann"}), want["cloned"], DRIFT)
        assert_same_audio(server.audio(**stock | {"voice": "Ann"}, instructions="Shout."), want["instructed"], DRIFT)
        assert "no voice 'alloy'" in server.refusal(input="Hello.", voice="alloy")


def test_arguments_for_the_stock_stages_are_left_alone(checkpoint):
    python, folder = serving_python(), checkpoint("cosyvoice3", "tiny", 100)
    done = run(python, "-m", "npu_tts", "dry-run", "--", python, "-c", LEFT_ALONE, folder, env=os.environ)
    assert json.loads(done.stdout.splitlines()[-1]) == [False, False, False, True]
