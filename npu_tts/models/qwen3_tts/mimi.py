"""Mimi's encoder, which turns a clip into codes. It runs on the host, in fp32.

transformers has one too, but its modules and their tensors' names change between its releases.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.models.checkpoint import Weights
from npu_tts.models.qwen3_tts.config import Config, rope_theta


class MimiEncoder:
    def __init__(self, config: Config, read: Weights) -> None:
        self._settings, self._groups = config.codec.encoder, config.groups
        halves = (name.partition(".") for name in read.shapes)
        self._weights = {
            name: read(f"encoder.{name}").to(torch.float32, copy=True) for half, _, name in halves if half == "encoder"
        }

    def __call__(self, wave: Tensor) -> Tensor:
        """(samples,) to (frames, groups)."""
        strides = self._settings["upsampling_ratios"][::-1]
        x = self._conv("encoder.layers.0", wave[None])
        for i, stride in enumerate(strides):
            block = f"encoder.layers.{3 * i + 1}.block"
            x = x + self._conv(f"{block}.3", F.elu(self._conv(f"{block}.1", F.elu(x))))
            x = self._conv(f"encoder.layers.{3 * i + 3}", F.elu(x), stride)
        x = self._conv(f"encoder.layers.{3 * len(strides) + 2}", F.elu(x)).T
        for i in range(self._settings["num_hidden_layers"]):
            x = self._layer(f"encoder_transformer.layers.{i}", x)
        x, semantic = self._conv("downsample", x.T, 2, "replicate").T, self._settings["num_semantic_quantizers"]
        return torch.stack(
            [*self._codes("semantic", x, semantic), *self._codes("acoustic", x, self._groups - semantic)], 1
        )

    def _conv(self, name: str, x: Tensor, stride: int = 1, padding: str = "constant") -> Tensor:
        """A causal convolution over (channels, time). The end is padded to a whole stride."""
        weight, bias = self._weights[f"{name}.conv.weight"], self._weights.get(f"{name}.conv.bias")
        return F.conv1d(F.pad(x, (weight.shape[2] - stride, -x.shape[1] % stride), padding), weight, bias, stride)

    def _layer(self, name: str, x: Tensor) -> Tensor:
        """Over (time, width). There is no sliding window: `qwen-tts` pins transformers 4.57, which ignores it."""
        settings, heads = self._settings, self._settings["num_attention_heads"]

        def norm(part: str, x: Tensor) -> Tensor:
            weight, bias = (self._weights[f"{name}.{part}.{leaf}"] for leaf in ("weight", "bias"))
            return F.layer_norm(x, weight.shape, weight, bias, settings["norm_eps"])

        def linear(part: str, x: Tensor) -> Tensor:
            return F.linear(x, self._weights[f"{name}.{part}.weight"])

        normed, size = norm("input_layernorm", x), x.shape[1] // heads
        q, k, v = (linear(f"self_attn.{part}_proj", normed).view(1, -1, heads, size).transpose(1, 2) for part in "qkv")
        rates = 1 / rope_theta(settings) ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
        angles = (torch.arange(len(x))[:, None] * rates).repeat(1, 2)
        q, k = ops.ROPE.reference(q, k, angles.cos(), angles.sin())
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        y = linear("self_attn.o_proj", attended[0].transpose(0, 1).flatten(1))
        x = x + y * self._weights[f"{name}.self_attn_layer_scale.scale"]
        y = linear("mlp.fc2", F.gelu(linear("mlp.fc1", norm("post_attention_layernorm", x))))
        return x + y * self._weights[f"{name}.mlp_layer_scale.scale"]

    def _codes(self, kind: str, x: Tensor, books: int) -> Iterator[Tensor]:
        """Each codebook quantises the residual of the codebooks before it."""
        name = f"quantizer.{kind}_residual_vector_quantizer"
        rest = F.linear(x, self._weights[f"{name}.input_proj.weight"][..., 0])
        for book in (f"{name}.layers.{i}.codebook" for i in range(books)):
            table = self._weights[f"{book}.embed_sum"] / self._weights[f"{book}.cluster_usage"].clamp(min=1e-5)[:, None]
            codes = torch.cdist(rest, table).argmin(1)
            rest = rest - table[codes]
            yield codes
