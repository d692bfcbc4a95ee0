"""`bench --url` and `profile record --url` against one real server, under the dry run.

tests/supervisor/test_real_server.py runs the benchmark against the stock pipeline.
"""

import json

import pytest
import yaml

from npu_tts.errors import InputError, NpuTtsError
from npu_tts.profiler.recorders import server as recorder
from tests.bench.commands import SHORT, invoke, measured
from tests.profiler import helpers as profile
from tests.serving.server import serve
from tests.support import ROOT

pytestmark = [pytest.mark.server, pytest.mark.slow]


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    config = yaml.safe_load((ROOT / "stage_configs" / "voxcpm.yaml").read_text())
    profiler = {"profiler": "torch", "torch_profiler_dir": str(folder / "raw"), "torch_profiler_with_stack": False}
    config["stages"][0] |= {"max_num_seqs": 2, "max_model_len": 256, "profiler_config": profiler}
    (folder / "mine.yaml").write_text(yaml.safe_dump(config))
    args = f"""--deploy-config {folder / "mine.yaml"} --hf-overrides '{{"stage_graphs": true}}'"""
    with serve(checkpoint("voxcpm2"), folder, args) as running:
        yield running


def test_bench(server, clip):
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


def test_profile_record(server, tmp_path, monkeypatch):
    """torch_npu's profiler runs, but the dry run gives it no device events."""
    url, raw = f"http://127.0.0.1:{server.port}", server.folder / "raw"
    record = "record", "--url", url, "--server-dir", raw, "--json", "Hello"
    for frames in (1, 3):  # the second must not pick up the first one's capture
        report = json.loads(profile.invoke(*record, "--frames", frames, "-o", tmp_path / str(frames)))
        assert (report["frames"], report["audio_seconds"]) == (frames, pytest.approx(0.16 * frames))
        assert [report["stages"][name]["calls"] for name in ("prefill", "flow solve", "base LM")] == [1, frames, frames]
    assert (report["engine"]["chip"], report["capture"]["server_stage"]) == ("Ascend910B3", 0)
    assert profile.warned(report, "dry run")

    with pytest.raises(InputError, match="bob"):
        profile.invoke(*record, "--voice", "bob", "-o", tmp_path / "no")
    monkeypatch.setattr(recorder, "CAPTURE_SECONDS", 0)
    with pytest.raises(NpuTtsError, match="has a stage 3"):
        recorder.record(recorder.connect(url), {"input": "Hi", "max_new_tokens": 1}, 3, raw, tmp_path, 0)
