"""The layers that codecs take from the Descript Audio Codec: weight-normed convolutions and Snake activations."""

from npu_tts.layers.transformer import Shapes
from npu_tts.models.checkpoint import Pair, Read

DILATIONS = (1, 3, 9)  # of the three residual units in a block


def fold_weight_norm(read: Read, name: str) -> Pair:
    """Return the plain weight and the bias of a weight-normed convolution, in fp32."""
    direction, size, bias = (read(f"{name}.{part}").float() for part in ("weight_v", "weight_g", "bias"))
    return direction * (size / direction.norm(dim=(1, 2), keepdim=True)), bias


def snake_parameters(read: Read, name: str) -> Pair:
    """Return the frequency and the gain of a Snake activation, each (channels, 1) in fp32."""
    alpha = read(f"{name}.alpha")[0].float()
    return alpha, 1 / (alpha + 1e-9)


def conv_shapes(name: str, *shape: int, outputs: int | None = None) -> Shapes:
    return {f"{name}.weight_v": shape, f"{name}.weight_g": (shape[0], 1, 1), f"{name}.bias": (outputs or shape[0],)}


def snake_shapes(name: str, channels: int) -> Shapes:
    return {f"{name}.alpha": (1, channels, 1)}


def residual_shapes(block: str, first: int, channels: int, depthwise: bool) -> Shapes:
    """The residual units of a block are numbered from `first`."""
    shapes: Shapes = {}
    inputs = 1 if depthwise else channels
    for unit in (f"{block}.{first + i}.block" for i in range(len(DILATIONS))):
        shapes |= snake_shapes(f"{unit}.0", channels) | conv_shapes(f"{unit}.1", channels, inputs, 7)
        shapes |= snake_shapes(f"{unit}.2", channels) | conv_shapes(f"{unit}.3", channels, channels, 1)
    return shapes


def decoder_shapes(name: str, first: int, channels: int, kernels: tuple[int, ...], depthwise: bool) -> Shapes:
    """The upsampling blocks are numbered from `first`, and each halves the channels. The output layer follows them."""
    shapes: Shapes = {}
    for i, kernel in enumerate(kernels, first):
        block, half = f"{name}.{i}.block", channels // 2
        shapes |= snake_shapes(f"{block}.0", channels) | conv_shapes(f"{block}.1", channels, half, kernel, outputs=half)
        shapes |= residual_shapes(block, 2, half, depthwise)
        channels = half
    end = first + len(kernels)
    return shapes | snake_shapes(f"{name}.{end}", channels) | conv_shapes(f"{name}.{end + 1}", 1, channels, 7)
