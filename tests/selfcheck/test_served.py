"""The real server checks itself, from a worker that is a daemon process."""

import pytest

from tests.serving.server import embedded_audio, serve
from tests.support import assert_same_audio

pytestmark = [pytest.mark.server, pytest.mark.slow]


def test_the_server_goes_round_a_wrong_operator(checkpoint, tmp_path):
    variables = {"NPU_TTS_SELF_CHECK": "1", "NPU_TTS_DRY_RUN_FAULTS": "wrong:npu_swiglu"}
    variables["NPU_TTS_CACHE"] = str(tmp_path / "cache")
    with serve(checkpoint(), tmp_path, "--max-num-seqs 1 --max-model-len 256", **variables) as server:
        audio = server.audio(input="Hello.", voice="ryan", seed=3, max_new_tokens=4)
        assert "reference: npu_swiglu failed the self-check" in server.log
    request = {"text": "Hello.", "voice": "ryan", "seed": 3, "max_frames": 4}
    sound = embedded_audio(checkpoint(), tmp_path, {"a": request}, off=["swiglu"])
    assert_same_audio(audio, sound["a"])
