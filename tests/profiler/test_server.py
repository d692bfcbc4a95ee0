"""`profile record --url` against the real vLLM-Omni, on torch_npu's profiler. The dry run has no device events."""

import json

import pytest
import yaml

from npu_tts import InputError, NpuTtsError
from npu_tts.profiler.recorders import server as recorder
from tests.bench.mock_server import mock_server
from tests.profiler.helpers import warned
from tests.serving.server import serve
from tests.support import NPU_TTS, ROOT, run


@pytest.mark.server
@pytest.mark.slow
def test_record_a_running_server(checkpoint, tmp_path, monkeypatch):
    config, raw = yaml.safe_load((ROOT / "stage_configs" / "qwen3_tts.yaml").read_text()), tmp_path / "raw"
    profiler = {"profiler": "torch", "torch_profiler_dir": str(raw), "torch_profiler_with_stack": False}
    config["stages"][0] |= {"max_num_seqs": 1, "max_model_len": 256, "profiler_config": profiler}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(config))
    args = f"""--deploy-config {tmp_path / "mine.yaml"} --hf-overrides '{{"stage_graphs": true}}'"""
    with serve(checkpoint(), tmp_path, args) as server:
        url = f"http://127.0.0.1:{server.port}"
        record = *NPU_TTS, "profile", "record", "--url", url, "--server-dir", raw, "--json", "Hello"
        for frames in (1, 3):  # the second must not pick up the first one's capture
            report = json.loads(run(*record, "--frames", frames, "-o", tmp_path / str(frames)).stdout)
            assert (report["frames"], report["audio_seconds"]) == (frames, pytest.approx(0.08 * frames))
            calls = [report["stages"][name]["calls"] for name in ("prefill", "talker", "code predictor")]
            assert calls == [1, 2 * frames, frames]
        assert (report["engine"]["chip"], report["capture"]["server_stage"]) == ("Ascend910B3", 0)
        assert warned(report, "dry run")

        refused = run(*record, "--voice", "bob", "-o", tmp_path / "no", check=False)
        assert refused.returncode == 2
        assert "bob" in refused.stderr
        monkeypatch.setattr(recorder, "CAPTURE_SECONDS", 0)
        with pytest.raises(NpuTtsError, match="has a stage 3"):
            recorder.record(recorder.connect(url), {"input": "Hi", "max_new_tokens": 1}, 3, raw, tmp_path, 0)


def test_a_server_without_the_routes_is_told_how_to_get_them():
    with (
        mock_server(lambda reply: reply.whole(404, b"")) as server,
        pytest.raises(InputError, match="profiler_config"),
        recorder.profiling(recorder.connect(server.url), 0),
    ):
        pass


@pytest.mark.parametrize(("last", "error"), [("done", None), ("error", "failed during"), ("delta", "broke off")])
def test_a_speech_is_whole_only_with_its_last_event(last, error):
    with mock_server(lambda reply: reply.speak((0, 0.5), last=last)) as server:
        packets = recorder.connect(f"{server.url}/v1/").stream({})
        if error:
            with pytest.raises(NpuTtsError, match=error):
                list(packets)
        else:
            assert sum(packets) == 0.5


def test_a_failed_request_still_stops_the_profiler():
    statuses = {"/start_profile": 200, "/v1/audio/speech": 500, "/stop_profile": 200}
    with mock_server(lambda reply: reply.whole(statuses[reply.path], b"")) as server:
        client = recorder.connect(server.url)
        with pytest.raises(NpuTtsError, match="500"), recorder.profiling(client, 0):
            list(client.stream({}))
    assert [path for path, *_ in server.requests] == list(statuses)
