"""`vllm serve MODEL --omni` on the real vllm, vllm-ascend and vLLM-Omni, with a CustomVoice checkpoint."""

import base64
import http.client
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import islice

import pytest
import soundfile

from tests.budget import assert_within_budget, exact
from tests.serving.scrape import check_requests_are_counted, scrape
from tests.serving.server import embedded_audio, events, frame_cost, quick_frame_cost, samples, serve
from tests.support import assert_same_audio, run, serving_python

pytestmark = pytest.mark.server

HELLO = {"input": "Hello there", "voice": "Ryan", "language": "english", "seed": 7, "max_new_tokens": 20}
CROWD = [{"input": "Word " * n + "end", "voice": "eric", "seed": n, "max_new_tokens": 6 + n % 5} for n in range(9)]
BRIEF = {"max_new_tokens": 6}
SENTENCE = "Word " * 59 + "end."
LONG = " ".join([SENTENCE] * 20)
TUNED = {"temperature": 1.3, "top_k": -1, "top_p": 0.8}


def as_request(body):
    names = {"input": "text", "max_new_tokens": "max_frames"}
    return {names.get(key, key): value for key, value in body.items()}


@pytest.fixture(scope="module")
def model(checkpoint, poisoned):
    return poisoned(checkpoint("customvoice", frames=180))


@pytest.fixture(scope="module")
def embedded(model, tmp_path_factory):
    requests = {
        "cost": {"text": "Hello", "seed": 1},
        "whole": {"text": "To its own end", "seed": 1},
        "hello": as_request(HELLO),
        "tuned": as_request(HELLO | BRIEF) | TUNED | {"instruct": "Sad", "force_instruct": True, "whole_text": False},
        "first part": as_request(HELLO | BRIEF | {"input": SENTENCE}),
        **{f"crowd{n}": as_request(body) for n, body in enumerate(CROWD)},
    }
    return embedded_audio(model, tmp_path_factory.mktemp("embedded"), requests, max_length=512)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with serve(model, tmp_path_factory.mktemp("server")) as running:
        graphs = running.totals()["graphs"]
        yield running
        assert running.open("/health").status == 200
        assert running.totals()["graphs"] == graphs, "a graph was captured during a request"


def test_a_served_frame_costs_what_an_embedded_one_does(server, embedded):
    """tests/models/test_launches.py has the embedded engine's counts at the real depth."""
    cost = quick_frame_cost(server, input="Hello", seed=1)
    assert [*cost.values()] == [*embedded["cost"]]
    assert cost == exact("customvoice") | {"device_kernels": cost["device_kernels"]}


@pytest.mark.slow
def test_long_requests_meet_the_budget_at_the_real_depth(checkpoint, tmp_path):
    model = checkpoint("customvoice", "deep", frames=180)
    with serve(model, tmp_path, "--max-num-seqs 1 --max-model-len 256") as server:
        assert frame_cost(server, input="Hello", seed=1) == exact("customvoice", new_pages=1)
        assert_within_budget(frame_cost(server, input="Hello", seed=1, stream_format="audio"), "customvoice")


def test_plain_requests(server, embedded):
    response = server.speech(**HELLO)
    assert (response.status, response.headers["x-vllm-omni-output-tokens"]) == (200, "20")
    audio, rate = soundfile.read(io.BytesIO(response.read()))
    assert rate == 24000
    assert_same_audio(audio, embedded["hello"])
    tuned = server.audio(**HELLO | BRIEF, extra_params=TUNED, instructions="Sad", non_streaming_mode=False)
    assert_same_audio(tuned, embedded["tuned"])


@pytest.mark.parametrize(
    ("fields", "container", "seconds"),
    [
        ({"response_format": "flac"}, "FLAC", 0.32),
        ({"response_format": "mp3"}, "MP3", 0.32),
        ({"response_format": "opus"}, "OGG", 0.32),
        ({"sample_rate": 8000}, "WAV", 0.32),
        ({"speed": 2.0}, "WAV", 0.16),
    ],
)
def test_formats(server, fields, container, seconds):
    found = soundfile.info(io.BytesIO(server.speech(**HELLO | {"max_new_tokens": 4} | fields).read()))
    assert (found.format, found.samplerate) == (container, fields.get("sample_rate", 24000))
    assert found.duration == pytest.approx(seconds, abs=0.05)


@pytest.mark.parametrize(("first", "ramp"), [(None, [1, 2, 4, 8, 5]), (4, [4, 8, 8])])
def test_streams(server, embedded, first, ramp):
    fields = HELLO | {"initial_codec_chunk_frames": first}
    *deltas, done = events(server.speech(**fields, stream=True, response_format="pcm"))
    chunks = [base64.b64decode(delta["audio"]) for delta in deltas]
    assert [len(chunk) // 3840 for chunk in chunks] == ramp
    assert done["type"] == "speech.audio.done"
    assert_same_audio(samples(b"".join(chunks)), embedded["hello"])
    assert_same_audio(server.audio(**fields, stream_format="audio"), embedded["hello"])


def test_a_speech_to_its_own_end(server, embedded):
    assert_same_audio(server.audio(input="To its own end", seed=1), embedded["whole"])


def test_a_client_is_told_of_a_cap(server):
    capped = HELLO | {"max_new_tokens": 2, "response_format": "pcm"}
    assert server.speech(**capped).headers["x-npu-tts-finish-reason"] == "length"
    assert events(server.speech(**capped, stream=True))[-1]["usage"]["finish_reason"] == "length"
    with pytest.raises(http.client.IncompleteRead) as cut:
        server.speech(**capped, stream_format="audio").read()
    assert len(cut.value.partial) == 2 * 3840


def test_a_text_that_is_longer_than_a_slot(server, embedded):
    assert_same_audio(server.audio(**HELLO | BRIEF | {"input": LONG}), embedded["first part"])


def test_more_concurrent_requests_than_slots(server, embedded):
    """Each of the nine requests is sent twice, once as a stream. The server has 16 slots."""

    def ask(n):
        return server.audio(**CROWD[n // 2], stream_format="audio" if n % 2 else None)

    before = server.totals()
    with ThreadPoolExecutor(18) as pool:
        answers = list(pool.map(ask, range(18)))
    for n, audio in enumerate(answers):
        assert_same_audio(audio, embedded[f"crowd{n // 2}"])
    frame_replays = server.totals()["replays"] - before["replays"] - 2 * len(answers)
    assert frame_replays < sum(body["max_new_tokens"] for body in CROWD), "the requests did not share steps"


def test_the_batch_and_voices_routes(server, embedded):
    items = [{"input": HELLO["input"]}, {"input": "Hi", "voice": "bob"}]
    shared = {"voice": "ryan", "max_new_tokens": 3, "response_format": "pcm"}
    good, bad = json.load(server.open("/v1/audio/speech/batch", {"items": items, **shared}))["results"]
    assert samples(base64.b64decode(good["audio_data"])).shape == (3 * 1920,)
    assert good["usage"]["finish_reason"] == "length"
    assert "Invalid voice 'bob'" in bad["error"]
    assert {"ryan", "vivian", "uncle_fu"} <= set(json.load(server.open("/v1/audio/voices"))["voices"])


def test_the_openai_client(server, model, embedded, tmp_path):
    program = f"""
import openai
client = openai.OpenAI(base_url="http://127.0.0.1:{server.port}/v1", api_key="none")
extra = {{"language": "English", "seed": 7, "max_new_tokens": 6}}
fields = dict(model="{model}", input="Hello there", voice="ryan", response_format="pcm", extra_body=extra)
client.audio.speech.create(**fields).write_to_file("plain")
with client.audio.speech.with_streaming_response.create(**fields, stream_format="audio") as response:
    try:
        response.stream_to_file("streamed")
    except Exception as error:
        print(error)
"""
    assert "incomplete chunked read" in run(serving_python(), "-c", program, cwd=tmp_path).stdout
    for name in ("plain", "streamed"):
        assert_same_audio(samples((tmp_path / name).read_bytes()), embedded["hello"][: 6 * 1920])


@pytest.mark.parametrize("stream_format", [None, "audio"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": "  "}, "empty"),
        ({"input": "a" * 30_000}, "the limit is 20,000"),
        ({"voice": "bob"}, "Invalid voice 'bob'"),
        ({"language": "Latin"}, "Invalid language"),
        ({"task_type": "Base"}, "does not support task_type"),
        ({"max_new_tokens": 10**6}, "max_new_tokens"),
        ({"extra_params": {"temperature": -1}}, "temperature"),
        ({"extra_params": {"top_k": "many"}}, "top_k"),
        ({"extra_params": {"temprature": 1}}, "Did you mean temperature?"),
        ({"extra_params": {"subtalker_top_k": 1}}, "Did you mean predictor_top_k?"),
        ({"extra_params": {"seed": 1}}, "Move it out of extra_params"),
        ({"temperature": 1}, "Did you mean temperature in extra_params?"),
        ({"instruct": "Sad"}, "Did you mean instructions?"),
        ({"duration_seconds": 3}, "does not use duration_seconds"),
    ],
)
def test_an_invalid_request_gets_a_400_with_its_cause(server, fields, cause, stream_format):
    response = server.speech(**HELLO | fields, stream_format=stream_format)
    assert response.status == 400
    assert cause in json.load(response)["error"]["message"]


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_is_refused_and_the_server_goes_on(server, level):
    refusal = server.open("/v1/omni/sleep", {"stage_ids": [0], "level": level})
    assert refusal.status == 400 and b"cannot sleep" in refusal.read()
    assert len(server.audio(input="Hi", max_new_tokens=1, user="a gateway's own key")) == 1920


def test_a_request_for_text_fails_alone(server):
    assert "takes speech requests only" in server.open("/v1/completions", {"prompt": "Hi"}).read().decode()


def test_a_request_that_fails_midway_never_looks_whole(server, embedded):
    failing = {"input": "This one fails~ midway", "non_streaming_mode": False, "response_format": "pcm"}
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(server.audio, **HELLO)
        response = server.speech(**failing)
    assert response.status == 500
    assert "NaN or infinity after" in response.read().decode()
    assert_same_audio(bystander.result(), embedded["hello"])

    kinds = [event["type"] for event in events(server.speech(**failing, stream=True))]
    assert (kinds[0], kinds[-1]) == ("speech.audio.delta", "speech.audio.error")
    with pytest.raises(http.client.IncompleteRead):
        server.speech(**failing, stream_format="audio").read()
    assert_same_audio(server.audio(**HELLO | BRIEF), embedded["hello"][: 6 * 1920])


@pytest.mark.parametrize("streamed", [True, False])
def test_a_disconnect_frees_the_slot(server, streamed):
    def one_frame():
        server.audio(input="Hi", max_new_tokens=1)
        return server.totals()

    start, before = server.totals(), one_frame()
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=600)
    body = {"input": "Long", "response_format": "pcm", "stream_format": "audio" if streamed else None}
    connection.request("POST", "/v1/audio/speech", json.dumps(body), {"Content-Type": "application/json"})
    if streamed:
        connection.getresponse().read(3840)
    deadline = time.monotonic() + 60
    while server.report()["replays"] == before["replays"] and time.monotonic() < deadline:
        time.sleep(0.05)
    connection.close()
    after = server.totals()
    assert 0 < after["replays"] - before["replays"] < 120, "it ran to its end, after 180 frames"
    alone = before["device_kernels"] - start["device_kernels"]
    assert one_frame()["device_kernels"] - after["device_kernels"] == alone, "it is still in the batch"


def test_metrics(server):
    check_requests_are_counted(server, {"input": "This one fails~ midway", "non_streaming_mode": False})


def test_a_full_queue_gets_429_and_loses_nobody(server):
    """The stage is held, so that no request ends before all have come. It has 16 slots, and 256 more may wait."""
    body = {"input": "Hi", "voice": "ryan", "seed": 1, "max_new_tokens": 1, "response_format": "pcm"}

    def call():
        response = server.speech(**body, stream_format="sse")
        return response.status, response.headers, response.read()

    stage, (alone, _) = server.stage, events(server.speech(**body, stream_format="sse"))
    with ThreadPoolExecutor(275) as pool:
        stage.suspend()
        try:
            calls = [pool.submit(call) for _ in range(275)]
            refused = [each.result() for each in islice(as_completed(calls, 60), 3)]
            assert server.is_healthy()
        finally:
            stage.resume()
    for status, headers, error in refused:
        assert (status, headers["Retry-After"]) == (429, "1") and b"272 requests are running or waiting" in error
    heard = [events(data.splitlines()) for status, _, data in (each.result() for each in calls) if status == 200]
    assert len(heard) == 272
    assert scrape(server)("refused_total", reason="full") == 3
    for delta, done in heard:
        assert_same_audio(*(samples(base64.b64decode(each["audio"])) for each in (delta, alone)))
        assert done["usage"]["output_tokens"] == 1
