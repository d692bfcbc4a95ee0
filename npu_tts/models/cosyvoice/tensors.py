"""The name and the shape of each tensor in llm.pt, flow.pt and hift.pt."""

import math
import re
from pathlib import Path

from npu_tts.layers.hift import PITCH_LAYERS
from npu_tts.layers.transformer import Shapes, biased
from npu_tts.models.checkpoint import Pair, Read, Weights, pair
from npu_tts.models.cosyvoice import layout
from npu_tts.models.cosyvoice.config import LOOKAHEAD, MELS, UP_LAYERS, CausalVocoder, Config, Conformer, Dit, UNet
from npu_tts.models.dac import conv_shapes, fold_weight_norm
from npu_tts.models.language.checkpoint import EMBEDDINGS, LanguageConfig

QWEN, ESTIMATOR = "llm.model.", "decoder.estimator."
POSITION_TAPS, POSITION_GROUPS, TIME_FEATURES = 31, 16, 256  # of the DiT
_PARAMETRISED = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def llm_tensors(config: Config, language: LanguageConfig) -> Shapes:
    width = language.shape.width
    qwen = _under(QWEN, language.shape.tensors("model.") | {EMBEDDINGS: (language.vocabulary, width)})
    speech: Shapes = dict.fromkeys(("speech_embedding.weight", "llm_decoder.weight"), (config.choices, width))
    second: Shapes = {"llm_embedding.weight": (2, width), "llm_decoder.bias": (config.choices,)}
    return qwen | speech | (second if config.version == 2 else {})


def _lookahead(width: int, hidden: int) -> Shapes:
    convs = biased("conv1", hidden, width, LOOKAHEAD + 1) | biased("conv2", width, hidden, 3)
    return _under("pre_lookahead_layer.", convs)


def conformer_layers(config: Conformer) -> tuple[list[str], list[str]]:
    """Those at the tokens' rate, and those at the mel's."""
    counts = {"encoders": config.num_blocks, "up_encoders": UP_LAYERS}
    first, second = ([f"encoder.{name}.{number}." for number in range(count)] for name, count in counts.items())
    return first, second


def _conformer(config: Conformer) -> Shapes:
    width, heads = config.output_size, config.attention_heads
    layer: Shapes = {"self_attn.linear_pos.weight": (width, width)}
    layer |= {f"self_attn.pos_bias_{each}": (heads, width // heads) for each in "uv"}
    for each in ("q", "k", "v", "out"):
        layer |= biased(f"self_attn.linear_{each}", width, width)
    layer |= biased("feed_forward.w_1", config.linear_units, width) | biased("norm_ff", width)
    layer |= biased("feed_forward.w_2", width, config.linear_units) | biased("norm_mha", width)
    shapes = _lookahead(width, width) | biased("after_norm", width) | biased("up_layer.conv", width, width, 5)
    for each in ("embed", "up_embed"):
        shapes |= biased(f"{each}.out.0", width, width) | biased(f"{each}.out.1", width)
    shapes = _under("encoder.", shapes) | biased("encoder_proj", MELS, width)
    return shapes | {
        p + name: shape for group in conformer_layers(config) for p in group for name, shape in layer.items()
    }


def unet_levels(config: UNet) -> dict[str, int]:
    """Each level has a residual block and then transformer blocks. This gives its input's channels."""
    (width,) = config.channels
    middle = dict.fromkeys((f"mid_blocks.{number}." for number in range(config.num_mid_blocks)), width)
    return {"down_blocks.0.": 4 * MELS, **middle, "up_blocks.0.": 2 * width}


def _unet(config: UNet) -> Shapes:
    (width,), inner = config.channels, config.num_heads * config.attention_head_dim

    def conv_block(name: str, inputs: int) -> Shapes:
        return biased(f"{name}.block.0", width, inputs, 3) | biased(f"{name}.block.2", width)

    block: Shapes = {f"attn1.to_{each}.weight": (inner, width) for each in "qkv"}
    block |= biased("attn1.to_out.0", width, inner) | biased("norm1", width) | biased("norm3", width)
    block |= biased("ff.net.0.proj", 4 * width, width) | biased("ff.net.2", width, 4 * width)
    shapes = biased("time_mlp.linear_1", 4 * width, 4 * MELS) | biased("time_mlp.linear_2", 4 * width, 4 * width)
    for level, inputs in unet_levels(config).items():
        shapes |= conv_block(f"{level}0.block1", inputs) | conv_block(f"{level}0.block2", width)
        shapes |= biased(f"{level}0.mlp.1", width, 4 * width) | biased(f"{level}0.res_conv", width, inputs, 1)
        for number in range(config.n_blocks):
            shapes |= _under(f"{level}1.{number}.", block)
    shapes |= biased("down_blocks.0.2", width, width, 3) | biased("up_blocks.0.2", width, width, 3)
    return shapes | conv_block("final_block", width) | biased("final_proj", MELS, width, 1)


def _dit(config: Dit) -> Shapes:
    width, inner, ffn = config.dim, config.heads * config.dim_head, config.dim * config.ff_mult
    block = biased("attn_norm.linear", 6 * width, width) | biased("attn.to_out.0", width, inner)
    block |= biased("ff.ff.0.0", ffn, width) | biased("ff.ff.2", width, ffn)
    for each in "qkv":
        block |= biased(f"attn.to_{each}", inner, width)
    shapes = biased("time_embed.time_mlp.0", width, TIME_FEATURES) | biased("time_embed.time_mlp.2", width, width)
    shapes |= biased("input_embed.proj", width, 4 * MELS) | {"rotary_embed.inv_freq": (config.dim_head // 2,)}
    for each in "12":
        shapes |= biased(f"input_embed.conv_pos_embed.conv{each}.0", width, width // POSITION_GROUPS, POSITION_TAPS)
    for number in range(config.depth):
        shapes |= _under(f"transformer_blocks.{number}.", block)
    return shapes | biased("norm_out.linear", 2 * width, width) | biased("proj_out", MELS, width)


def flow_tensors(config: Config) -> Shapes:
    flow, estimator = config.flow, config.flow.decoder.estimator
    if isinstance(estimator, Dit):
        assert flow.lookahead
        width, shapes = MELS, _lookahead(MELS, flow.lookahead.channels) | _under(ESTIMATOR, _dit(estimator))
    else:
        assert flow.encoder
        width, shapes = flow.encoder.input_size, _conformer(flow.encoder) | _under(ESTIMATOR, _unet(estimator))
    speaker = biased("spk_embed_affine_layer", MELS, flow.spk_embed_dim)
    return shapes | speaker | {"input_embedding.weight": (config.codes, width)}


def hift_tensors(config: Config) -> Shapes:
    hift, causal, bins = config.hift, isinstance(config.hift, CausalVocoder), config.hift.istft_params.n_fft + 2
    width, pitch = hift.base_channels, hift.f0_predictor.cond_channels

    def block(name: str, kernel: int, dilations: tuple[int, ...]) -> Shapes:
        shapes: Shapes = {}
        for unit in (f"{half}.{number}" for number in range(len(dilations)) for half in (1, 2)):
            shapes |= conv_shapes(f"{name}.convs{unit}", width, width, kernel)
            shapes[f"{name}.activations{unit}.alpha"] = (width,)
        return shapes

    shapes = conv_shapes("conv_pre", width, MELS, hift.conv_pre_look_right + 1 if causal else 7)
    shapes |= conv_shapes(PITCH_LAYERS[0], pitch, MELS, 4 if causal else 3)
    for name in PITCH_LAYERS[1:]:
        shapes |= conv_shapes(name, pitch, pitch, 3)
    shapes |= biased("f0_predictor.classifier", 1, pitch) | biased("m_source.l_linear", 1, hift.nb_harmonics + 1)
    blocks = [*zip(hift.resblock_kernel_sizes, hift.resblock_dilation_sizes, strict=True)]
    for number, kernel in enumerate(hift.upsample_kernel_sizes):
        inputs, width, stride = width, width // 2, math.prod(hift.upsample_rates[number + 1 :])
        sides = (width, inputs) if causal else (inputs, width)
        shapes |= conv_shapes(f"ups.{number}", *sides, kernel, outputs=width)
        shapes |= biased(f"source_downs.{number}", width, bins, 2 * stride if stride > 1 else 1)
        source = hift.source_resblock_kernel_sizes[number], hift.source_resblock_dilation_sizes[number]
        shapes |= block(f"source_resblocks.{number}", *source)
        for index, each in enumerate(blocks, number * len(blocks)):
            shapes |= block(f"resblocks.{index}", *each)
    return shapes | conv_shapes("conv_post", bins, width, 7)


def parametrised(name: str) -> str:
    """The name under which torch's newer weight norm saves a tensor."""
    layer, _, leaf = name.rpartition(".")
    return f"{layer}.{_PARAMETRISED.get(leaf, leaf)}"


def open_llm(folder: Path, config: Config, language: LanguageConfig) -> Weights:
    return Weights(folder / layout.LLM, llm_tensors(config, language), unused=re.escape(f"{QWEN}lm_head."))


def open_flow(folder: Path, config: Config) -> Weights:
    return Weights(folder / layout.FLOW, flow_tensors(config))


def open_hift(folder: Path, config: Config) -> Weights:
    """Either kind of weight norm may have saved it. Training adds a prefix, and a discriminator."""
    shapes = hift_tensors(config)
    others = (
        (p + stored, name) for name in shapes for stored in (name, parametrised(name)) for p in ("", "generator.")
    )
    ties = {other: name for other, name in others if other != name}
    return Weights(folder / layout.HIFT, shapes, r"generator\.|discriminator\.|.*\.parametrizations\.", ties)


def hift_layer(read: Read, name: str) -> Pair:
    """A layer's plain weight and its bias, in fp32."""
    if name.startswith(("source_downs", "m_source", "f0_predictor.classifier")):
        weight, bias = pair(read, name)
        return weight.float(), bias.float()
    return fold_weight_norm(read, name)
