"""A clean program, whose launches can be counted by eye: a Linear is one, and so is each other operator."""

import threading

import torch
from torch import nn

import npu_tts


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Talker(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def advance(self, x):
        for layer in self.layers[:3]:
            x = layer(x)
        return x


def chunks(x):
    for _ in range(2):
        yield x * 2


@torch.inference_mode()
def speak():
    talker, x = Talker().npu(), torch.zeros(1, 8, device="npu")
    for number in range(5):
        with npu_tts.stage("frame"):
            x = talker.advance(x * 3 if number == 4 else x)
    with npu_tts.stage("text"):
        torch.ones(2) + 1
    with npu_tts.stage("audio"):
        torch.cat(list(chunks(x))).cpu()


thread = threading.Thread(target=speak)
thread.start()
thread.join()
assert not torch.cuda.is_available() and not torch.zeros(1).is_cuda
