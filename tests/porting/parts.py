"""Small modules of the kinds that speech models have, and what the tests do with them."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import npu_tts

WIDTH = 32


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


class RMSNorm(nn.Module):
    """It computes whatever it is given, under this name."""

    def __init__(self, formula=None, fill=1.0):
        super().__init__()
        self.weight, self.formula, self.eps = nn.Parameter(torch.full((WIDTH,), fill)), formula, 1e-6

    def forward(self, x):
        return self.formula(x, self.weight) if self.formula else rms(x.float(), self.eps).to(x.dtype) * self.weight


class MLP(nn.Module):
    def __init__(self, formula=None, bias=False, dropout=0.0):
        super().__init__()
        self.up, self.gate = nn.Linear(WIDTH, 48, bias), nn.Linear(WIDTH, 48, bias)
        self.down, self.act, self.drop, self.formula = nn.Linear(48, WIDTH), nn.SiLU(), nn.Dropout(dropout), formula

    def forward(self, x):
        up, gate = self.up(x), self.gate(x)
        return self.down(self.drop(self.formula(gate, up) if self.formula else self.act(gate) * up))


class Snake(nn.Module):
    def __init__(self, beta=False, log=False, wave=torch.sin):
        super().__init__()
        self.beta = nn.Parameter(torch.ones(WIDTH)) if beta else None
        self.alpha, self.log, self.wave = nn.Parameter(torch.ones(WIDTH)), log, wave

    def forward(self, x):
        alpha, beta = self.alpha[:, None], (self.alpha if self.beta is None else self.beta)[:, None]
        if self.log:
            alpha, beta = alpha.exp(), beta.exp()
        return x + 1 / (beta + 1e-9) * self.wave(x * alpha) ** 2


def turn(q, k, cos, sin):
    return tuple(
        x * cos + torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1) * sin for x in (q, k)
    )


class Attention(nn.Module):
    """The last position attends to all. It also uses q from before the rotation."""

    def __init__(self, **options):
        super().__init__()
        self.q, self.k, self.options = nn.Linear(WIDTH, 256), nn.Linear(WIDTH, 128), options

    def forward(self, x):
        q, v = (layer(x).unflatten(2, (-1, 64)).transpose(1, 2) for layer in (self.q, self.k))
        angles = torch.arange(x.shape[1] * 64, device=x.device, dtype=x.dtype).view(-1, 64) / 64
        turned, k = turn(q, v, angles.cos(), angles.sin())
        seen = F.scaled_dot_product_attention(turned[:, :, -1:], k, v, enable_gqa=True, **self.options)
        return (seen + q).mean(1)[..., :WIDTH]


def everything():
    """(batch, WIDTH, WIDTH) in and out."""
    old, new = nn.utils.weight_norm, nn.utils.parametrizations.weight_norm
    convolutions = old(nn.Conv1d(WIDTH, WIDTH, 1)), new(nn.ConvTranspose1d(WIDTH, WIDTH, 1))
    return shaken(nn.Sequential(RMSNorm(), Attention(), MLP(bias=True), Snake(True, True), *convolutions))


def shaken(model, seed=0):
    """With weights that all differ, in eval mode."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn(weight.shape, generator=generator))
    return model.eval()


def sample(*shape, scale=1.0):
    return scale * torch.randn(shape or (2, WIDTH, WIDTH), generator=torch.Generator().manual_seed(1))


def assert_close(got, want, tolerance=1e-5):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    got, want = got.cpu().double(), want.cpu().double()
    assert (got - want).norm() <= tolerance * want.norm()


def optimized_beside(model):
    """The report, and a copy from before."""
    with torch.no_grad():
        for layer in model.modules():  # torch cannot copy the older weight norm's weight with its history
            if hasattr(layer, "weight_g"):
                layer.weight = layer.weight.detach()
    plain = copy.deepcopy(model)
    return npu_tts.optimize(model), plain


def swapped(report):
    return {change.operator for change in report.changed}


def assert_all_ran(report):
    assert report.changed
    for change in report.changed:
        assert change.forms, change
        assert not [why for why in change.fallbacks if "several queries" not in why], change.fallbacks
