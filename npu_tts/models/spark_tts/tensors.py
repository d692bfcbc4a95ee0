"""The name and shape of every tensor in BiCodec's file, including those that only training uses."""

from pathlib import Path

from npu_tts.layers.transformer import Shapes, biased
from npu_tts.models.checkpoint import Read, Weights
from npu_tts.models.dac import conv_shapes, decoder_shapes
from npu_tts.models.spark_tts.config import STAGE_LAYERS, Config, Net, Speaker

FILE = "BiCodec/model.safetensors"
# These sizes are constants in the reference implementation.
ECAPA, ECAPA_PARTS, ECAPA_DILATIONS, _BOTTLENECK = 512, 8, (2, 3, 4), 128
PERCEIVER_LAYERS, PERCEIVER_HEADS, _PERCEIVER_HEAD = 2, 8, 64


def open_codec(root: Path, config: Config) -> Read:
    """Every tensor is read in fp32."""
    weights = Weights(root / FILE, codec_tensors(config), r"postnet\.|quantizer\.cluster_size|mel_transformer\.")
    return lambda name: weights(name).float()


def codec_tensors(config: Config) -> Shapes:
    encoder, quantizer, wave = config.encoder, config.quantizer, config.decoder
    return {
        **_vocos("encoder.encoder", encoder, encoder.vocos_num_layers, encoder.input_channels),
        **_stages("encoder", encoder),
        **biased("encoder.project", encoder.out_channels, encoder.vocos_dim),
        **conv_shapes("quantizer.in_project", quantizer.codebook_dim, quantizer.input_dim, 1),
        **conv_shapes("quantizer.out_project", quantizer.input_dim, quantizer.codebook_dim, 1),
        "quantizer.codebook.weight": (quantizer.codebook_size, quantizer.codebook_dim),
        "quantizer.cluster_size": (quantizer.codebook_size,),
        **_ecapa("speaker_encoder.speaker_encoder", config.speaker_encoder),
        **_resampler("speaker_encoder", config.speaker_encoder),
        **_net("prenet", config.prenet),
        **_net("postnet", config.postnet),
        **conv_shapes("decoder.model.0", wave.channels, wave.input_channel, 7),
        **decoder_shapes("decoder.model", 1, wave.channels, wave.kernel_sizes, depthwise=False),
    }


def _vocos(name: str, net: Net, layers: int, inputs: int, condition: int | None = None) -> Shapes:
    width, inner = net.vocos_dim, net.vocos_intermediate_dim
    blocks = [f"{name}.convnext.{i}" for i in range(layers)]
    shapes = biased(f"{name}.embed", width, inputs, 7) | biased(f"{name}.final_layer_norm", width)
    for norm in (f"{each}.norm" for each in (name, *blocks)):
        for part in (".scale", ".shift") if condition else ("",):
            shapes |= biased(norm + part, width, *[condition] if condition else [])
    for block in blocks:
        shapes |= biased(f"{block}.dwconv", width, 1, 7) | {f"{block}.gamma": (width,)}
        shapes |= biased(f"{block}.pwconv1", inner, width) | biased(f"{block}.pwconv2", width, inner)
    return shapes


def _stages(name: str, net: Net) -> Shapes:
    stacks = (f"{name}.downsample.{i}.1" for i in range(len(net.sample_ratios)))
    return {key: shape for stack in stacks for key, shape in _vocos(stack, net, STAGE_LAYERS, net.vocos_dim).items()}


def _net(name: str, net: Net) -> Shapes:
    return {
        **biased(f"{name}.linear_pre", net.vocos_dim, net.input_channels),
        **_stages(name, net),
        **_vocos(f"{name}.vocos_backbone", net, net.vocos_num_layers, net.vocos_dim, net.condition_dim),
        **biased(f"{name}.linear", net.out_channels, net.vocos_dim),
    }


def _batch_norm(name: str, width: int) -> Shapes:
    statistics = {f"{name}.running_{each}": (width,) for each in ("mean", "var")}
    return biased(name, width) | statistics | {f"{name}.num_batches_tracked": ()}


def _ecapa(name: str, speaker: Speaker) -> Shapes:
    part, joined = ECAPA // ECAPA_PARTS, 3 * ECAPA
    shapes = biased(f"{name}.layer1.conv", ECAPA, speaker.input_dim, 5) | _batch_norm(f"{name}.layer1.bn", ECAPA)
    for block in (f"{name}.layer{i}.se_res2block" for i in ECAPA_DILATIONS):
        for i in (0, 2):
            shapes |= biased(f"{block}.{i}.conv", ECAPA, ECAPA, 1) | _batch_norm(f"{block}.{i}.bn", ECAPA)
        for i in range(ECAPA_PARTS - 1):
            shapes |= biased(f"{block}.1.convs.{i}", part, part, 3) | _batch_norm(f"{block}.1.bns.{i}", part)
        shapes |= biased(f"{block}.3.linear1", _BOTTLENECK, ECAPA) | biased(f"{block}.3.linear2", ECAPA, _BOTTLENECK)
    return {
        **shapes,
        **biased(f"{name}.conv", joined, joined, 1),
        **biased(f"{name}.pool.linear1", _BOTTLENECK, 3 * joined, 1),
        **biased(f"{name}.pool.linear2", joined, _BOTTLENECK, 1),
        **_batch_norm(f"{name}.bn", 2 * joined),
        **biased(f"{name}.linear", speaker.out_dim, 2 * joined),
    }


def _resampler(name: str, speaker: Speaker) -> Shapes:
    width, heads, sampler = speaker.latent_dim, PERCEIVER_HEADS * _PERCEIVER_HEAD, f"{name}.perceiver_sampler"
    inner, levels = int(width * 8 / 3), len(speaker.fsq_levels)
    shapes = {f"{sampler}.latents": (speaker.token_num, width), f"{sampler}.norm.gamma": (width,)}
    for layer in (f"{sampler}.layers.{i}" for i in range(PERCEIVER_LAYERS)):
        attention = {"q": (heads, width), "kv": (2 * heads, width), "out": (width, heads)}
        shapes |= {f"{layer}.0.to_{part}.weight": shape for part, shape in attention.items()}
        shapes |= biased(f"{layer}.1.0", 2 * inner, width) | biased(f"{layer}.1.2", width, inner)
    return {
        **shapes,
        **biased(f"{sampler}.proj_context", width, 3 * ECAPA),
        **biased(f"{name}.quantizer.project_in", levels, width),
        **biased(f"{name}.quantizer.project_out", width, levels),
        **biased(f"{name}.project", speaker.out_dim, width * speaker.token_num),
    }
