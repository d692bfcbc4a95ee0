"""Reads a server's /metrics."""

import re
import time
from collections import Counter


class Samples(dict):
    """Our samples, by name and labels. A call adds up those of one name that have the given labels."""

    def __call__(self, name, **labels):
        wanted = {(label, str(value)) for label, value in labels.items()}
        found = [value for (other, pairs), value in self.items() if other == name and wanted <= pairs]
        assert found, f"/metrics has no npu_tts_{name} with {labels}"
        return sum(found)

    def __sub__(self, before):
        return Samples({key: value - before.get(key, 0) for key, value in self.items()})

    def by(self, name, label):
        totals = Counter()
        for (other, pairs), value in self.items():
            if other == name:
                totals[dict(pairs)[label]] += value
        return dict(totals)


def parse(text):
    lines = re.findall(r"^npu_tts_(\w+)(\{.*\})? (\S+)$", text, re.MULTILINE)
    pairs = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"').findall
    return Samples({(name, frozenset(pairs(labels))): float(value) for name, labels, value in lines})


def scrape(server, until=lambda samples: True, seconds=60):
    """The gauges are set once a second, so this scrapes again until `until` holds."""
    deadline = time.monotonic() + seconds
    while not until(samples := parse(server.open("/metrics").read().decode())):
        assert time.monotonic() < deadline, {key: value for key, value in samples.items() if "_bucket" not in key[0]}
        time.sleep(0.1)
    return samples


def idle(server):
    """The samples once no request runs, waits or holds a page."""
    names = "requests_running", "requests_waiting", "kv_pages_used"  # they appear a second after the start
    return scrape(server, lambda now: all(set(now.by(name, "replica").values()) == {0} for name in names))


def check_requests_are_counted(server, failing):
    """For a server of Qwen3-TTS CustomVoice with 180 frames. `failing` is the body of a request that ends in NaN."""
    before, hello = idle(server), {"input": "Hello", "voice": "ryan", "seed": 1}
    samples = sum(len(server.audio(**hello, max_new_tokens=3, stream_format=form)) for form in (None, "audio"))
    added = idle(server) - before
    assert added("finished_total") == added("finished_total", reason="length") == 2
    assert added("first_packet_seconds_count") == added("rtf_count", streamed="false") == 1
    assert abs(added("audio_seconds_total") - samples / 24000) < 1e-6

    assert server.speech(**failing).status == 500
    with server.speech(**hello, response_format="pcm", stream_format="audio") as stream:
        stream.read(2)
    ended = scrape(server, lambda now: (now - before)("finished_total") == 4) - before
    assert ended.by("finished_total", "reason") == {"stop": 0, "length": 2, "error": 1, "cancelled": 1}

    totals = server.totals()
    time.sleep(2.2)  # two pings
    assert idle(server)("replica_up") == 1 and server.totals() == totals, "the metrics used the device"
