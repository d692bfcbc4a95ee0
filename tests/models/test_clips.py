"""The cache of encoded clips, as a server's threads use it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from npu_tts.models.clips import ClipEncoder

OLD, NEW = ((np.sin(np.arange(8000) * rate), 8000) for rate in (0.1, 0.2))


class Encoder(ClipEncoder):
    def __init__(self):
        super().__init__("a test", ("part",))
        self.calls, self.during = 0, lambda: None

    def _encode(self, clip, part):
        self.calls += 1
        self.during()
        return torch.tensor([self.calls])

    def _check(self, array, part):
        raise NotImplementedError


def test_a_slow_clip_is_encoded_once_and_a_cached_one_does_not_wait_for_it():
    encoder, begun, done = Encoder(), threading.Event(), threading.Event()
    encoder.part(OLD, "part")
    encoder.during = lambda: (begun.set(), done.wait(10))
    with ThreadPoolExecutor(3) as pool:
        same = [pool.submit(encoder.part, NEW, "part") for _ in range(2)]
        assert begun.wait(10)
        try:
            assert pool.submit(encoder.part, OLD, "part").result(5) == 1
        finally:
            done.set()
        assert [each.result() for each in same] == [2, 2]


def test_a_failed_encoding_is_tried_again():
    encoder = Encoder()
    encoder.during = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        encoder.part(NEW, "part")
    encoder.during = lambda: None
    assert encoder.part(NEW, "part") == 2
