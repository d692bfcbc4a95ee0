"""Our pipeline on the other releases of vLLM-Omni that it supports, and no patch on one that it does not know."""

import base64
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from npu_tts.platform.releases import KNOWN, MAIN, WITH_OUR_PIPELINE, spell
from tests.serving.server import clip_host, embedded_audio, events, inline, samples, serve
from tests.support import ROOT, assert_same_audio, dry_run, python_path, release_home, serving_python

pytestmark = [pytest.mark.server, pytest.mark.slow]

SIZES = "--max-num-seqs 2 --max-model-len 256"


@pytest.mark.parametrize("name", ["base", "voxcpm2"])
@pytest.mark.parametrize("minor", sorted(set(WITH_OUR_PIPELINE) - {MAIN}))
def test_it_speaks_as_the_embedded_engine(checkpoint, poisoned, clip, tmp_path, minor, name):
    model, asked = poisoned(checkpoint(name)), {"seed": 3, "ref_text": "Hm"}
    requests = {text: {"text": text, "max_frames": 5, "ref_audio": clip, **asked} for text in ("One", "Two", "Three")}
    wanted = embedded_audio(model, tmp_path, requests)
    asked |= {"max_new_tokens": 5, "ref_audio": inline(clip)}
    with (
        serve(model, tmp_path, SIZES, release=minor, NPU_TTS_STEP_TIMEOUT="15") as server,
        ThreadPoolExecutor() as pool,
    ):
        assert f"0.{minor}." in server.open("/version").read().decode() and "on its own pipeline" in server.log
        for text, audio in zip(wanted, pool.map(lambda text: server.audio(input=text, **asked), wanted), strict=True):
            assert_same_audio(audio, wanted[text])
        assert_same_audio(server.audio(input="One", stream_format="audio", **asked), wanted["One"])
        assert server.speech(input="One", **asked).headers["X-NPU-TTS-Finish-Reason"] == "length"
        assert server.open("/v1/npu-tts/status").status == 200
        assert server.speech(input=" ", **asked).status in (400, 422)
        failed = server.speech(input="a ~", **asked)
        assert failed.status == 500 and b"NaN" in failed.read()
        assert (
            events(server.speech(input="a ~", stream_format="sse", response_format="pcm", **asked))[-1]["type"]
            == "speech.audio.error"
        )
        assert_same_audio(server.audio(input="Two", **asked), wanted["Two"])
        check_the_guards(server, clip, asked, wanted["Two"])


def check_the_guards(server, clip, asked, two):
    """Each guard depends on a part of vLLM-Omni that is not public."""
    with clip_host(clip) as (port, fetched):
        assert "loopback" in server.refusal(input="Two", **asked | {"ref_audio": f"http://127.0.0.1:{port}/a"})
    assert fetched == []
    assert server.upload({"name": "me", "consent": "test"}, {"audio_sample": clip}).status == 200
    (heard,) = server.websocket("Two", asked | {"stream_audio": True, "response_format": "pcm"})
    assert heard["audio.done"]["finish_reason"] == "length" and heard["audio.start"]["sample_rate"] in (24000, 48000)
    (stage := server.stage).suspend()
    try:
        assert "The server hangs" in server.refusal(500, input="Two", **asked)
        stage.resume()
        server.await_health(200)
        running = server.speech(input="Two", stream=True, response_format="pcm", **asked)
        first = running.readline() + running.readline()  # the stage has the request
        stage.suspend()
        os.killpg(server.pid, signal.SIGTERM)
        assert "shutting down" in server.await_health(503)["reason"]
    finally:
        stage.resume()
    *deltas, _ = events([*first.splitlines(), *running])
    assert_same_audio(samples(b"".join(base64.b64decode(delta["audio"]) for delta in deltas)), two)


@pytest.mark.parametrize(
    ("version", "said"), [("0.40.0", f"knows vLLM-Omni {spell(KNOWN)}"), (f"0.{MAIN}.0", "does not recognise")]
)
def test_an_unknown_release_is_left_alone(tmp_path, version, said):
    home = tmp_path / "site"
    shutil.copytree(release_home(MAIN) / "vllm_omni", home / "vllm_omni", ignore=shutil.ignore_patterns("__pycache__"))
    (home / f"vllm_omni-{version}.dist-info").mkdir()
    (home / f"vllm_omni-{version}.dist-info/METADATA").write_text(f"Name: vllm-omni\nVersion: {version}\n")
    if version == f"0.{MAIN}.0":
        command = home / "vllm_omni/entrypoints/cli/serve.py"
        command.write_text(command.read_text().replace("def cmd(", "def run("))
    program = """
from vllm_omni.engine.omni_engine_base import OmniEngineBase
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm_omni.config.pipeline_registry import OMNI_PIPELINES
print("PATCHED", hasattr(OmniEngineBase.__init__, "__wrapped__"), any("npu_tts" in name for name in OMNI_PIPELINES))
"""
    variables = os.environ | {"PYTHONPATH": python_path(ROOT, home)}
    done, _ = dry_run(tmp_path, serving_python(), "-c", program, python=serving_python(), env=variables)
    assert "PATCHED False False" in done.stdout
    assert said in done.stdout + done.stderr
