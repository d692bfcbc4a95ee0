"""`npu-tts bench --url` against the real vLLM-Omni, under the dry run."""

import pytest

from npu_tts.errors import InputError
from tests.bench.commands import SHORT, invoke, measured
from tests.serving.server import serve

pytestmark = [pytest.mark.server, pytest.mark.slow]


def test_the_plugin(checkpoint, clip, tmp_path):
    with serve(checkpoint("voxcpm2"), tmp_path, "--max-num-seqs 2 --max-model-len 256") as server:
        url = f"http://127.0.0.1:{server.port}/v1"
        run = measured("--url", url, "-c", "1,3", *SHORT, "--max-frames", 6, "--ref-audio", clip)["runs"]["server"]
        with pytest.raises(InputError, match="answered 400: Invalid voice"):
            invoke("--url", url, "--voice", "nobody")
    assert [[row["audio_s"] for row in level["requests"]] for level in run["levels"]] == [
        pytest.approx([6 * 0.16] * count) for count in (2, 3)
    ]
    assert (run["evidence"], run["chip"], run["streams"]) == ("dry run", "Ascend910B3", None)
    assert (run["config"]["slots"], run["versions"]["vllm-omni"]) == (2, "0.30.0")
    assert any(choice["form"].startswith("npu_") for choice in run["fast_paths"]["operators"])


def test_stock(checkpoint, tmp_path):
    with serve(checkpoint(), tmp_path, NPU_TTS_DISABLE="1") as server:
        flags = "-c", 2, *SHORT, "--max-frames", 30, "--voice", "ryan"
        run = measured("--url", f"http://127.0.0.1:{server.port}", *flags)["runs"]["server"]
    assert [row["audio_s"] for row in run["levels"][0]["requests"]] == pytest.approx([29 * 0.08] * 2)
    assert (run["evidence"], run["model"], run["versions"]) == ("unknown", str(checkpoint()), {"server": "0.30.0"})
