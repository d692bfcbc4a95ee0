"""256 callers at once on the real server. With -s it prints the CPU time that its API servers take."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.serving.server import events, samples, serve
from tests.support import assert_same_audio

pytestmark = [pytest.mark.server, pytest.mark.slow]

CALLERS = 256


def cpu_seconds(processes):
    return sum(sum(each.cpu_times()[:2]) for each in processes)


@pytest.mark.parametrize(("api_servers", "slots", "frames"), [(1, CALLERS, 50), (2, 16, 6)])
def test_no_stream_is_lost(checkpoint, tmp_path, api_servers, slots, frames):
    """A server at its capacity takes steps of 4 frames, so these do too."""
    args = f"""--max-num-seqs {slots} --max-model-len 256 --hf-overrides '{{"chunk_frames": 4}}'"""
    args += f" --api-server-count {api_servers}" * (api_servers > 1)
    bodies = [{"input": f"Hello, caller {n}", "voice": "ryan", "seed": n} for n in range(4)]
    with serve(checkpoint(frames=frames), tmp_path, args) as server, ThreadPoolExecutor(CALLERS) as pool:
        assert f"{slots} x 256 positions" in server.log
        alone, start = [server.audio(**body) for body in bodies], threading.Barrier(CALLERS)

        def call(number):
            start.wait()
            body = bodies[number % len(bodies)] | {"response_format": "pcm"}
            if number % 2:
                return samples(server.speech(**body, stream_format="audio").read())
            *deltas, done = events(server.speech(**body, stream_format="sse"))
            assert done["usage"]["output_tokens"] == len(alone[number % len(bodies)]) // 1920 + 1
            return samples(b"".join(base64.b64decode(delta["audio"]) for delta in deltas))

        front = [each for each in psutil.Process(server.pid).children(recursive=True) if each != server.stage]
        front = [each for each in front if "dry-run" not in each.cmdline()]
        before = cpu_seconds(front)
        heard = list(pool.map(call, range(CALLERS)))
        spent = cpu_seconds(front) - before
    for number, audio in enumerate(heard):
        assert_same_audio(audio, alone[number % len(bodies)])
    print(f"API servers: {1000 * spent / (sum(map(len, heard)) / 24000):.2f} ms of CPU for each second of audio")
