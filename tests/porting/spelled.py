"""Small modules that spell out attention, a residual LayerNorm or an STFT, each in the ways that people write them."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.porting.parts import WIDTH, sample

HIDDEN = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])[:, None, None]


def additive(hidden=HIDDEN, value=-math.inf):
    return torch.zeros(hidden.shape).masked_fill(hidden, value)


def heads():
    return sample(3, 2, 3, 5, 16).unbind()


class Signs(nn.Module):
    """With `@`, a buffer for its causal mask, and modules for the softmax and the dropout."""

    def __init__(self):
        super().__init__()
        self.softmax, self.drop = nn.Softmax(-1), nn.Dropout(0.5)
        self.register_buffer("past", torch.ones(1, 1, 9, 9).tril())

    def forward(self, q, k, v, mask=None):
        x = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        x = x.masked_fill(self.past[:, :, : q.size(2), : k.size(2)] == 0, float("-inf"))
        if mask is not None:
            x = mask + x
        x = self.drop(self.softmax(x))
        return (x @ v).transpose(1, 2).flatten(2)


class OneLine(nn.Module):
    def forward(self, q, k, v, mask=None):
        return torch.softmax(q @ k.mT / 3, -1) @ v


class InPlace(nn.Module):
    def forward(self, q, k, v, mask=None):
        x = torch.matmul(q, k.mT)
        same = x
        x *= 0.3
        if mask is not None and mask.dtype is torch.bool:
            x.masked_fill_(mask, torch.finfo(x.dtype).min)
        elif mask is not None:
            x += mask
        x = F.softmax(same.float(), dim=-1).type_as(v)
        x = torch.matmul(x, v)
        return x.view(-1)


class Rows(nn.Module):
    """Batch and heads are one dimension, and its mask says what is visible."""

    def forward(self, q, k, v, mask):
        q, k, v, visible = (x.flatten(0, 1) for x in (q, k, v, ~mask.expand(-1, 3, -1, -1)))
        x = torch.bmm(q, k.mT).masked_fill(~visible, -math.inf)
        return x.softmax(2, dtype=torch.float32).to(v.dtype).bmm(v)


class Odd(nn.Module):
    """Each `way` is nearly attention."""

    def __init__(self, way):
        super().__init__()
        self.way, self.calls = way, 0

    def count(self):
        self.calls += 1

    def forward(self, q, k, v):
        way, k, scores = self.way, k.clone(), None
        x = q @ k.mT
        if way == "soft cap":
            x = torch.tanh(x)
        elif way == "far clamp":
            x = x.clamp(-1e9, 1e9)
        elif way == "negative scale":
            x = x * -1
        elif way == "finite fill":
            x = x.masked_fill(HIDDEN, -3.0)
        elif way == "scale after the mask":
            x = x.masked_fill(HIDDEN, torch.finfo(x.dtype).min) * 1e-38
        elif way == "write to the keys":
            k *= 2
            x = x + q @ k.mT
        elif way == "write to the values":
            v.mul_(2)
        elif way == "write through a view":
            view = x.view(6, 5, 5)
            view *= 2
        elif way == "view that mixes rows":
            x = x.view(2, 3, 1, 25)
        elif way == "counter":
            self.calls += 1
        elif way == "method":
            self.count()
        elif way == "scores used later":
            scores = [x]
        x = x.softmax(-2 if way == "softmax over queries" else -1).view(2, 3, 5, 5)
        if way == "mask after the softmax":
            x = x + additive(value=-0.5)
        elif way == "scale after the softmax":
            x = 2 * x
        y = x @ v
        return y + (scores[0].sum() if scores else 0) + self.calls


class Returning(nn.Module):
    def forward(self, q, k, v, output_attentions=False):
        weights = (q @ k.mT).masked_fill(HIDDEN.to(q.device), -math.inf).softmax(-1)
        result = weights @ v
        return result, weights


class LayerNorm(nn.Module):
    """It computes whatever it is given, under this name."""

    def __init__(self, formula):
        super().__init__()
        self.beta, self.gamma = (nn.Parameter(torch.ones(WIDTH)) for _ in "bg")
        self.formula = formula

    def forward(self, x):
        return self.formula(x, self.gamma, self.beta)


class Block(nn.Module):
    """Three sums go into the norm, and the fourth is changed before it does."""

    def __init__(self, norm=None):
        super().__init__()
        self.norm, self.mix = norm or nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, extra=None):
        x = self.norm(x + (self.mix(x) if extra is None else extra))
        x = x + self.mix(x)
        x = self.norm(x)
        x = x + self.mix(x)
        x = x + self.mix(self.norm(x))
        x = x + self.mix(x)
        return x.mul_(x) + self.norm(x)


class Layer(Block):
    """One method with both."""

    def forward(self, x):
        x = self.norm(x + self.mix(x))
        weights = (x @ x.mT / 9).softmax(-1)
        seen = weights @ x
        return super().forward(self.norm(x + seen))


def magnitudes(wave, window, **options):
    return torch.view_as_real(torch.stft(wave, 16, 4, window=window, return_complex=True, **options)).square().sum(-1)


class Vocoder(nn.Module):
    """Its window is a buffer or, as in HiFT, stays on the host and is uploaded for each call."""

    def __init__(self, buffer, **options):
        super().__init__()
        self.options = options
        if buffer:
            self.register_buffer("window", torch.hann_window(16))
        else:
            self.window = torch.hann_window(16)

    def analyse(self, wave):
        return magnitudes(wave, self.window.to(wave.device), **self.options)

    def synthesise(self, x):
        return torch.istft(torch.complex(x.cos(), x.sin()), 16, 4, 16, self.window.to(x.device), **self.options)

    def forward(self, wave):
        return self.synthesise(0.1 * self.analyse(wave))
