"""Where the plugin stands aside, and where it only chooses the config."""

import pytest

from tests.budget import exact
from tests.serving.server import frame_cost, serve
from tests.support import release_home, run, serving_python

pytestmark = pytest.mark.server


def test_off_ascend_the_plugin_changes_nothing():
    program = "import sys, npu_tts.serving as s; s.prepare_dry_run(); s.register(); print(sorted(sys.modules))"
    environment = {"VLLM_PLUGINS": "npu_tts", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "VLLM_NO_USAGE_STATS": "1"}
    modules = run(serving_python(), "-c", program, env=environment).stdout
    assert "'vllm.platforms'" in modules
    assert "vllm_omni" not in modules
    assert "npu_tts.serving.standin" not in modules


def test_off_ascend_no_way_in_is_wrapped(tmp_path):
    program = (
        "from vllm_omni.engine.omni_engine_base import OmniEngineBase as E; import sys; "
        "print('WRAPPED', hasattr(E.__init__, '__wrapped__'), 'npu_tts.serving.entries' in sys.modules)"
    )
    environment = {"VLLM_PLUGINS": "npu_tts", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "VLLM_NO_USAGE_STATS": "1"}
    hidden = "from npu_tts.platform.host import hide_unusable_torch_npu as hide; hide(); "
    assert (
        "WRAPPED False True"
        in run(serving_python(), "-c", hidden + program, env=environment | {"HOME": str(tmp_path)}).stdout
    )


@pytest.mark.slow
def test_the_cuda_yaml_gives_our_pipeline_on_the_real_server(checkpoint, tmp_path):
    cuda = release_home(30) / "vllm_omni/deploy/qwen3_tts.yaml"
    with serve(checkpoint(), tmp_path, f"--deploy-config {cuda} --max-num-seqs 2") as server:
        assert server.log.count(f"{cuda} is a CUDA config of vLLM-Omni's, so it was replaced") == 1
        assert "(910B), bfloat16, 2 x 4096 positions" in server.log
        assert len(server.audio(input="Hello", max_new_tokens=5)) == 5 * 1920


@pytest.mark.slow
def test_the_safe_profile_speaks_on_the_stock_stages(checkpoint, tmp_path):
    with serve(checkpoint("customvoice", "deep", frames=180), tmp_path, NPU_TTS_PROFILE="safe") as server:
        assert "on the stock pipeline" in server.log
        assert server.audio(input="Hello", max_new_tokens=12, stream_format="audio").std() > 0.02
        stream = {"voice": "ryan", "max_new_tokens": 3, "stream_audio": True, "response_format": "pcm"}
        (heard,) = server.websocket("Hello", stream)
        assert (heard["audio.start"]["sample_rate"], heard["audio.done"]["finish_reason"]) == (24000, "length")
        server.stage.kill()
        assert "has died" in server.await_health(503)["reason"]


@pytest.mark.slow
def test_stock_is_counted_beside_ours(checkpoint, tmp_path):
    with serve(checkpoint("customvoice", "deep", frames=180), tmp_path, NPU_TTS_DISABLE="1") as server:
        assert "npu-tts is switched off" in server.log
        server.audio(input="Warm", max_new_tokens=3)
        cost = frame_cost(server, input="Hello", voice="ryan")
    print("A frame of stock vLLM-Omni:", cost)
    assert cost["host_launches"] > 100 * exact("customvoice")["host_launches"]
    assert cost["syncs"] > 20 * exact("customvoice")["syncs"]
    assert cost["device_kernels"] > exact("customvoice")["device_kernels"]
