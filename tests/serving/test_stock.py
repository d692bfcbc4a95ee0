"""The cases in which the plugin changes nothing, or only chooses the config of the stock pipeline."""

import pytest

from tests.budget import exact
from tests.serving.server import frame_cost, serve
from tests.support import python_path, run, serving_python

pytestmark = pytest.mark.server


OFF_ASCEND = """
import sys
from npu_tts import hide_unusable_torch_npu, serving
hide_unusable_torch_npu()
serving.register()
assert "vllm.platforms" in sys.modules
assert not {"vllm_omni", "npu_tts.dryrun.vllm_patches"} & sys.modules.keys()

from vllm_omni.engine.omni_engine_base import OmniEngineBase
print("WRAPPED", hasattr(OmniEngineBase.__init__, "__wrapped__"), "npu_tts.serving.entries" in sys.modules)
"""


def test_off_ascend_the_plugin_changes_nothing(tmp_path):
    environment = {"VLLM_PLUGINS": "npu_tts", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "VLLM_NO_USAGE_STATS": "1"}
    environment |= {"HOME": str(tmp_path), "PYTHONPATH": python_path()}
    assert "WRAPPED False True" in run(serving_python(), "-c", OFF_ASCEND, env=environment).stdout


@pytest.mark.slow
def test_the_safe_profile_speaks_on_the_stock_stages(checkpoint, tmp_path):
    with serve(
        checkpoint(codebooks=16), tmp_path, "--max-num-seqs 1 --max-model-len 512", NPU_TTS_PROFILE="safe"
    ) as server:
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
        cost = frame_cost(server, lengths=(10, 35), input="Hello", voice="ryan")  # they differ by one of its chunks
    print("A frame of stock vLLM-Omni:", cost)
    assert cost["host_launches"] > 100 * exact("customvoice")["host_launches"]
    assert cost["syncs"] > 20 * exact("customvoice")["syncs"]
    assert cost["device_kernels"] > exact("customvoice")["device_kernels"]
