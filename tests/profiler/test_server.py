"""`profile record --url` against a mock. tests/bench/test_real_server.py has the real server."""

import pytest

from npu_tts import InputError, NpuTtsError
from npu_tts.profiler.recorders import server as recorder
from tests.bench.mock_server import mock_server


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
