"""What the canary makes of each way in which a server answers a speech that does not end."""

import io
import json
import time
import wave

import httpx
import pytest

from npu_tts.config import models
from npu_tts.supervisor import canary
from npu_tts.supervisor.arguments import endpoint_of
from npu_tts.supervisor.attempt import Attempt, Deadlines, Failure

SOUND = b"\x00\x20\x00\xe0"


def wav(seconds, rate=48000, **headers):
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(SOUND * int(seconds * rate / 2))
    return httpx.Response(200, content=data.getvalue(), headers=headers)


def broken_stream():
    yield SOUND * 4000
    raise httpx.RemoteProtocolError("incomplete chunked read")


ENDLESS = {
    "capped by ours": lambda: wav(1, **{"X-NPU-TTS-Finish-Reason": "length"}),
    "our guard": lambda: httpx.Response(500, json={"message": "The speech had not ended after 192 frames (15 s)"}),
    "capped by stock": lambda: wav(255 / 6.25),
    "stock's guard": lambda: httpx.Response(500, json={"message": "Base did not emit codec EOS before its budget"}),
}


def wait(what, seconds, done):
    while not done():
        time.sleep(0.005)


def send_canaries(answer, replicas=1):
    """`answer` is given each request's number and body. Returns the bodies."""
    bodies = []

    def handle(request):
        bodies.append(json.loads(request.content))
        whole = httpx.Response(200, content=SOUND * 24000 * 29) if bodies[-1].get("stream") else wav(29)
        return answer(len(bodies), bodies[-1]) or whole

    attempt = Attempt(lambda: models.find("VoxCPM2"), endpoint_of({}), Deadlines(), replicas)
    attempt._client.http = httpx.Client(base_url="http://server", transport=httpx.MockTransport(handle))
    attempt._await = wait
    assert attempt._send_canaries()
    return bodies


@pytest.mark.parametrize("how", ENDLESS)
def test_a_model_that_never_stops_fails(how):
    with pytest.raises(Failure, match="The warm-up request failed"):
        send_canaries(lambda number, body: ENDLESS[how]())


def test_a_stream_that_never_stops_fails():
    with pytest.raises(Failure, match="The streamed request failed: The stream broke off"):
        send_canaries(lambda number, body: body.get("stream") and httpx.Response(200, content=broken_stream()))


@pytest.mark.parametrize("how", ENDLESS)
def test_one_runaway_or_one_after_the_hum_is_no_failure(how):
    bodies = send_canaries(lambda number, body: (number == 1 or "ref_text" in body) and ENDLESS[how]())
    assert ["seed" in body for body in bodies] == [False, True, False, False, False, False]


@pytest.mark.parametrize("bad", range(4))
def test_one_replica_that_never_stops_is_not_hidden_by_the_others(bad):
    with pytest.raises(Failure, match="The warm-up request failed"):
        send_canaries(lambda number, body: number % 4 == bad and ENDLESS["our guard"](), replicas=4)


def test_two_replicas_may_each_have_one_runaway():
    bodies = send_canaries(lambda number, body: number in (1, 4) and ENDLESS["our guard"](), replicas=2)
    assert ["seed" in body for body in bodies] == [False, False, True, True, *[False] * 8]


def test_another_error_gets_no_second_try():
    with pytest.raises(Failure, match="NaN"):
        send_canaries(lambda number, body: number == 1 and httpx.Response(500, text="The model produced NaN"))


@pytest.mark.parametrize("name", ["customvoice", "voxcpm2", "spark-tts"])
@pytest.mark.heavy
def test_a_random_checkpoint_ends_within_the_cap_and_the_guard(checkpoint, name):
    """180 frames is the default at real depth, and the most that the tests ask for."""
    from npu_tts.models import Request, family_of

    folder = checkpoint(name)
    request, *_ = canary.requests(model := models.at(folder))
    frames = 240 if name == "spark-tts" else 180
    prompt = family_of(folder).frontend(folder).prepare(Request(request.body["input"]))
    assert frames / model.frame_rate < request.too_long
    assert frames < prompt.runaway_frames and prompt.retry(frames) is None
