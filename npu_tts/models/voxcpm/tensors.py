"""The name and shape of every tensor in a checkpoint. The loader checks against it, and random checkpoints fill it."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.layers.transformer import Shapes, biased
from npu_tts.models.checkpoint import Weights
from npu_tts.models.lora import Adapter, find_adapter
from npu_tts.models.voxcpm import VAE_FILES
from npu_tts.models.voxcpm.config import Config, VaeShape
from npu_tts.platform.model_files import WEIGHT_FILES, first_of

DILATIONS = (1, 3, 9)
DIT = "feat_decoder.estimator."


def open_model(folder: Path, config: Config, lora: str | None = None) -> Weights:
    """A model that was saved whole holds its VAE too. As in the makers' code, the VAE's own file is what counts."""
    weights = Weights(first_of(folder, WEIGHT_FILES), model_tensors(config), r"audio_vae\.")
    if adapter := find_adapter(lora, folder):
        _check_targets(adapter)
        adapter.merge_into(weights)
    return weights


def _check_targets(adapter: Adapter) -> None:
    """The makers' code passes over the tensors of a layer that their config leaves out, and vLLM-Omni refuses them."""
    for module in adapter.modules:
        group = "lm" if module.startswith(("base_lm.", "residual_lm.")) else "dit" if DIT in module else "proj"
        targets = adapter.settings.get("target_proj_modules" if group == "proj" else f"target_modules_{group}")
        unlisted = isinstance(targets, list) and module.rpartition(".")[2] not in targets
        if unlisted or adapter.settings.get(f"enable_{group}") is False:
            raise InputError(f"{adapter.path} changes {module}, which its config leaves out. Give its own config.")


def open_vae(folder: Path, config: Config) -> Weights:
    return Weights(first_of(folder, VAE_FILES), vae_tensors(config.vae), r"encoder\.fc_logvar|decoder\.sr_bin")


def folded(read: Callable[[str], Tensor], name: str) -> tuple[Tensor, Tensor]:
    """A weight-normed convolution's weight and bias, in fp32."""
    direction, size, bias = (read(f"{name}.{part}").float() for part in ("weight_v", "weight_g", "bias"))
    return direction * (size / direction.square().sum((1, 2), keepdim=True).sqrt()), bias


def model_tensors(config: Config) -> Shapes:
    width, encoder, dit, latent = config.base.width, config.encoder.width, config.dit.width, config.vae.latent
    shapes = config.base.tensors("base_lm.") | config.residual.tensors("residual_lm.")
    shapes |= config.encoder.tensors("feat_encoder.encoder.") | config.dit.tensors(f"{DIT}decoder.")
    shapes["base_lm.embed_tokens.weight"] = (config.vocab, width)
    shapes["feat_encoder.special_token"] = (1, 1, 1, encoder)
    shapes["stop_head.weight"] = (2, width)
    linears = {
        "feat_encoder.in_proj": (encoder, latent),
        "enc_to_lm_proj": (width, encoder),
        "fsq_layer.in_proj": (config.fsq_width, width),
        "fsq_layer.out_proj": (width, config.fsq_width),
        "stop_proj": (width, width),
        f"{DIT}out_proj": (latent, dit),
        **{f"{x}_to_dit_proj": (dit, width) for x in ("lm", "res")},
        **{f"{DIT}{x}_proj": (dit, latent) for x in ("in", "cond")},
        **{f"{DIT}{x}_mlp.linear_{i}": (dit, dit) for x in ("time", "delta_time") for i in (1, 2)},
        **({"fusion_concat_proj": (width, 2 * width)} if config.version == 2 else {}),
    }
    for name, shape in linears.items():
        shapes |= biased(name, *shape)
    return shapes


def _conv(name: str, *shape: int, outputs: int | None = None) -> Shapes:
    return {f"{name}.weight_v": shape, f"{name}.weight_g": (shape[0], 1, 1), f"{name}.bias": (outputs or shape[0],)}


def _units(name: str, first: int, channels: int) -> Shapes:
    shapes: Shapes = {}
    for unit in (f"{name}.{first + i}.block" for i in range(len(DILATIONS))):
        shapes |= {f"{unit}.{i}.alpha": (1, channels, 1) for i in (0, 2)}
        shapes |= _conv(f"{unit}.1", channels, 1, 7) | _conv(f"{unit}.3", channels, channels, 1)
    return shapes


def vae_tensors(shape: VaeShape) -> Shapes:
    channels = shape.encoder_channels
    shapes = _conv("encoder.block.0", channels, 1, 7)
    for i, stride in enumerate(shape.encoder_strides, 1):
        block = f"encoder.block.{i}.block"
        shapes |= _units(block, 0, channels) | {f"{block}.3.alpha": (1, channels, 1)}
        shapes |= _conv(f"{block}.4", 2 * channels, channels, 2 * stride)
        channels *= 2
    for head in ("fc_mu", "fc_logvar"):  # the second is for training
        shapes |= _conv(f"encoder.{head}", shape.latent, channels, 3)

    channels, buckets = shape.decoder_channels, len(shape.rate_boundaries) + 1
    shapes |= _conv("decoder.model.0", shape.latent, 1, 7) | _conv("decoder.model.1", channels, shape.latent, 1)
    for i, stride in enumerate(shape.decoder_strides, 2):
        block = f"decoder.model.{i}.block"
        if shape.rate_boundaries:
            shapes |= {f"decoder.sr_cond_model.{i}.{x}_embed.weight": (buckets, channels) for x in ("scale", "bias")}
            shapes["decoder.sr_bin_boundaries"] = (buckets - 1,)
        shapes[f"{block}.0.alpha"] = (1, channels, 1)
        shapes |= _conv(f"{block}.1", channels, channels // 2, 2 * stride, outputs=channels // 2)
        channels //= 2
        shapes |= _units(block, 2, channels)
    end = len(shape.decoder_strides) + 2
    return shapes | {f"decoder.model.{end}.alpha": (1, channels, 1)} | _conv(f"decoder.model.{end + 1}", 1, channels, 7)
