"""Mixed requests against the real server: valid, invalid, and given up midway."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.serving.server import inline, samples, serve
from tests.support import assert_same_audio, write_clip

pytestmark = [pytest.mark.server, pytest.mark.slow]

SLOTS = 4
INVALID = [
    {"input": " "},
    {"input": "Hi", "max_new_tokens": 0},
    {"input": "Hi", "ref_audio": "data:audio/wav;base64,AAAA"},
]


def soak(server, bodies, count, seed):
    """Each valid request must get the audio that it got alone."""
    rng = random.Random(seed)
    kinds = rng.choices(["plain", "stream", "invalid", "drop", "early drop"], [4, 3, 1, 1, 1], k=count)

    def send(kind, choice):
        body, alone = bodies[choice % len(bodies)]
        if kind == "invalid":
            assert server.speech(**INVALID[choice % len(INVALID)]).status in (400, 422)
        elif kind == "early drop":
            server.send_and_hang_up(body | {"max_new_tokens": 200})
        elif kind == "drop":
            with server.speech(
                **body | {"max_new_tokens": 200}, stream_format="audio", response_format="pcm"
            ) as response:
                assert len(samples(response.read(640))) == 320
        else:
            assert_same_audio(server.audio(**body, **({"stream_format": "audio"} if kind == "stream" else {})), alone)

    with ThreadPoolExecutor(2 * SLOTS) as pool:
        list(pool.map(send, kinds, [rng.randrange(1000) for _ in kinds]))


def megabytes(server):
    return sum(each.memory_info().rss for each in psutil.Process(server.pid).children(recursive=True)) / 2**20


@pytest.mark.parametrize("name", ["base", "voxcpm2"])
def test_nothing_is_lost_and_nothing_leaks(checkpoint, tmp_path, name):
    count = 500
    clips = [inline(write_clip(tmp_path / f"{n}.wav", 1.1 + 0.3 * n, seed=n)) for n in range(2)]
    bodies = [
        {
            "input": "Word " * n + "end",
            "seed": n,
            "max_new_tokens": 2 + n % 3,
            "ref_audio": clips[n % 2],
            "ref_text": "Hm",
        }
        for n in range(6)
    ]
    engine = json.dumps({"chunk_frames": 2} | ({} if name == "base" else {"flow_steps": 2}))
    flags = f"--max-num-seqs {SLOTS} --max-model-len 256 --hf-overrides '{engine}'"
    with serve(checkpoint(name, frames=0), tmp_path, flags) as server:
        bodies = [(body, server.audio(**body)) for body in bodies]

        def cost_of_a_full_house():
            """A leaked slot would go on making frames, or make the last of these wait for a second round."""
            before = server.totals()["replays"]
            streams = [
                server.speech(**bodies[0][0] | {"max_new_tokens": 200}, stream_format="audio", response_format="pcm")
                for _ in range(SLOTS)
            ]
            assert all(len(stream.read(640)) == 640 for stream in streams)
            for stream in streams:
                stream.close()
            return server.totals()["replays"] - before

        soak(server, bodies, count // 5, seed=0)
        server.totals()
        settled = megabytes(server)
        soak(server, bodies, count - count // 5, seed=1)
        assert cost_of_a_full_house() < 200
        grown = megabytes(server) - settled
        print(f"{name}: {settled:.0f} MiB after {count // 5} requests, {grown:+.1f} MiB after {count}")
        assert grown < 0.02 * settled
        assert server.open("/health").status == 200
