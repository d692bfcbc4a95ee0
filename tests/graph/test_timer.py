"""Noise must not decide between two implementations."""

import random

import pytest
import torch

from npu_tts.graph.timer import Timer


def wins(ratio, noise, comparisons=300):
    """How often a challenger that takes `ratio` of the holder's time wins, with this relative error in each time."""
    timer, chance = Timer(torch.device("cpu")), random.Random(0)
    timer.time = lambda work, cold: work * chance.gauss(1, noise)
    return sum(timer.beats(ratio, 1) for _ in range(comparisons)) / comparisons


@pytest.mark.parametrize(("ratio", "noise", "share"), [(1, 0.015, 0), (0.96, 0, 0), (0.94, 0, 1), (0.85, 0.015, 1)])
def test_a_challenger_has_to_win_by_a_margin_twice(ratio, noise, share):
    assert wins(ratio, noise) == share
