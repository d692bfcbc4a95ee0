"""One server that starts with two problems: vLLM-Omni's CUDA config, and an operator that gives wrong results."""

import pytest

from npu_tts.platform.releases import MAIN
from tests.serving.server import embedded_audio, serve
from tests.support import assert_same_audio, release_home

pytestmark = [pytest.mark.server, pytest.mark.slow]


@pytest.fixture(scope="module")
def cuda_config():
    return release_home(MAIN) / "vllm_omni/deploy/qwen3_tts.yaml"


@pytest.fixture(scope="module")
def server(checkpoint, cuda_config, tmp_path_factory):
    args, fault = f"--deploy-config {cuda_config} --max-num-seqs 2", {"NPU_TTS_DRY_RUN_FAULTS": "wrong:npu_swiglu"}
    fault["NPU_TTS_AUTOTUNE"] = "0"  # the embedded engine, whose audio must be the same, has not been timed
    with serve(checkpoint(), tmp_path_factory.mktemp("server"), args, user_defaults=True, **fault) as running:
        yield running


def test_the_cuda_config_is_replaced_by_our_pipeline(server, cuda_config):
    assert server.log.count(f"{cuda_config} is a CUDA config of vLLM-Omni's, so it was replaced") == 1
    assert "(910B), bfloat16, 2 x 4096 positions" in server.log
    assert len(server.audio(input="Hello", max_new_tokens=5)) == 5 * 1920


def test_the_self_check_switches_the_wrong_operator_off(server, checkpoint, tmp_path):
    assert "reference: npu_swiglu failed the self-check" in server.log
    request = {"text": "Hello.", "voice": "ryan", "seed": 3, "max_frames": 4}
    expected = embedded_audio(checkpoint(), tmp_path, {"a": request}, off=["swiglu"])["a"]
    assert_same_audio(server.audio(input="Hello.", voice="ryan", seed=3, max_new_tokens=4), expected)
