"""The text encoder: a post-norm transformer with relative position embeddings for near positions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.linear import Linear
from npu_tts.models.vits.weights import VitsWeights

EPS = 1e-5
_SITE = "text encoder"
_MASKED_SCORE = -1e4  # as in training, and within float16


def taps(x: Tensor, kernel: int, dilation: int = 1) -> Tensor:
    """A view of each step's neighbours, with zeros past both ends: (batch, steps, kernel, channels)."""
    batch, steps, channels = x.shape
    padded = F.pad(x, (0, 0, (kernel - 1) // 2 * dilation, kernel // 2 * dilation))
    return padded.as_strided((batch, steps, kernel, channels), (padded.stride(0), channels, dilation * channels, 1))


def _band_to_full(band: Tensor) -> Tensor:
    """(..., steps, 2 * reach + 1) by distance, to (..., steps, steps) by position.

    In rows that are one longer than `steps`, each row starts one place further along. What a row holds for positions
    past either end would land in its neighbour, so that must be zero.
    """
    steps, width = band.shape[-2:]
    flat = F.pad(band, (0, steps + 1 - width)).flatten(-2)
    return flat[..., width // 2 :][..., : steps * steps].unflatten(-1, (steps, steps))


def _full_to_band(full: Tensor, width: int) -> Tensor:
    """The reverse of `_band_to_full`. Positions past either end hold a neighbouring row's values."""
    steps = full.shape[-1]
    flat = F.pad(full.flatten(-2), (width // 2, steps - width // 2))
    return flat.unflatten(-1, (steps, steps + 1))[..., :width]


class _Attention:
    def __init__(self, target: ops.Target, read: VitsWeights, name: str) -> None:
        self._near_keys, self._near_values = (target.put(read(f"{name}.emb_rel_{x}")[0]) for x in "kv")
        self.width, self._dim = self._near_keys.shape
        (q, q_bias), (k, k_bias), (v, v_bias) = (read.conv(f"{name}.conv_{x}") for x in "qkv")
        scale = self._dim**-0.5
        weight, bias = torch.cat([q * scale, k, v])[:, :, 0], torch.cat([q_bias * scale, k_bias, v_bias])
        self._qkv, self._out = Linear(target, _SITE, weight, bias=bias), read.linear(target, _SITE, f"{name}.conv_o")

    def __call__(self, x: Tensor, score_mask: Tensor, inside: Tensor) -> Tensor:
        """score_mask (batch, 1, 1, steps) is added to the scores. inside (steps, width) is 0 past either end."""
        q, k, v = self._qkv(x).unflatten(2, (3, -1, self._dim)).permute(2, 0, 3, 1, 4).contiguous()
        weights = (q @ k.mT + _band_to_full(F.linear(q, self._near_keys) * inside) + score_mask).softmax(3)
        mixed = weights @ v + (_full_to_band(weights, self.width) * inside) @ self._near_values
        return self._out(mixed.transpose(1, 2).flatten(2))


class _Layer:
    def __init__(self, target: ops.Target, read: VitsWeights, name: str) -> None:
        self.attention = _Attention(target, read, name)
        feed = name.replace("attn_layers", "ffn_layers")
        self._up, self._down = (read.linear(target, _SITE, f"{feed}.conv_{n}") for n in (1, 2))
        _, width, self._kernel = read.arrays[f"{feed}.conv_1.weight"].shape
        norms = (name.replace("attn_layers", f"norm_layers_{n}") for n in (1, 2))
        self._norms = [[target.put(read(f"{norm}.{part}")) for part in ("gamma", "beta")] for norm in norms]
        self._add_norm = target.choose(ops.ADD_LAYER_NORM, _SITE, width=width)

    def __call__(self, x: Tensor, mask: Tensor, score_mask: Tensor, inside: Tensor) -> Tensor:
        x = self._add_norm(self.attention(x, score_mask, inside), x, *self._norms[0], EPS)
        wide = self._up(self._columns(x * mask)).relu_()
        return self._add_norm(self._down(self._columns(wide * mask)), x, *self._norms[1], EPS)

    def _columns(self, x: Tensor) -> Tensor:
        return taps(x, self._kernel).contiguous().flatten(2)


class TextEncoder:
    def __init__(self, target: ops.Target, read: VitsWeights, lengths: tuple[int, ...]) -> None:
        table = read("enc_p.emb.weight")
        self._table = target.put(table * table.shape[1] ** 0.5)
        self._layers = [_Layer(target, read, name) for name in read.numbered("enc_p.encoder.attn_layers")]
        self._prior = read.linear(target, _SITE, "enc_p.proj")
        width = self._layers[0].attention.width
        places = {steps: torch.arange(steps)[:, None] + torch.arange(width) - width // 2 for steps in lengths}
        self._inside = {steps: target.put(((at >= 0) & (at < steps)).float()) for steps, at in places.items()}

    def __call__(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """ids (batch, steps) and mask (batch, steps, 1). Returns the states, and the prior's means and log scales."""
        x, score_mask = F.embedding(ids, self._table), ((1 - mask) * _MASKED_SCORE).view(len(ids), 1, 1, -1)
        for layer in self._layers:
            x = layer(x, mask, score_mask, self._inside[ids.shape[1]])
        x = x * mask
        return x, self._prior(x)
