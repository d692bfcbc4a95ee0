"""The name and shape of every tensor in a checkpoint. The loader checks against it, and random checkpoints fill it."""

from itertools import product
from pathlib import Path

from npu_tts.errors import InputError
from npu_tts.layers.transformer import Shapes, biased
from npu_tts.models.checkpoint import Weights
from npu_tts.models.dac import conv_shapes, decoder_shapes, residual_shapes, snake_shapes
from npu_tts.models.lora import Adapter, find_adapter
from npu_tts.models.voxcpm import VAE_FILES
from npu_tts.models.voxcpm.config import Config, VaeShape
from npu_tts.platform.model_files import WEIGHT_FILES, first_of

DIT = "feat_decoder.estimator."


def open_model(folder: Path, config: Config, lora: str | None = None) -> Weights:
    """A model that was saved whole also holds its VAE. Like the reference, we use the VAE's own file."""
    weights = Weights(first_of(folder, WEIGHT_FILES), model_tensors(config), r"audio_vae\.")
    if adapter := find_adapter(lora, folder):
        _check_targets(adapter)
        adapter.merge_into(weights)
    return weights


def _check_targets(adapter: Adapter) -> None:
    """Refuse tensors that the adapter's config leaves out, as vLLM-Omni does. The reference ignores them."""
    for module in adapter.modules:
        group = "lm" if module.startswith(("base_lm.", "residual_lm.")) else "dit" if DIT in module else "proj"
        targets = adapter.settings.get("target_proj_modules" if group == "proj" else f"target_modules_{group}")
        unlisted = isinstance(targets, list) and module.rpartition(".")[2] not in targets
        if unlisted or adapter.settings.get(f"enable_{group}") is False:
            raise InputError(f"{adapter.path} changes {module}, which its config leaves out. Give its own config.")


def open_vae(folder: Path, config: Config) -> Weights:
    return Weights(first_of(folder, VAE_FILES), vae_tensors(config.vae), r"encoder\.fc_logvar|decoder\.sr_bin")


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


def vae_tensors(shape: VaeShape) -> Shapes:
    channels = shape.encoder_channels
    shapes = conv_shapes("encoder.block.0", channels, 1, 7)
    for i, stride in enumerate(shape.encoder_strides, 1):
        block = f"encoder.block.{i}.block"
        shapes |= residual_shapes(block, 0, channels, depthwise=True) | snake_shapes(f"{block}.3", channels)
        shapes |= conv_shapes(f"{block}.4", 2 * channels, channels, 2 * stride)
        channels *= 2
    for head in ("fc_mu", "fc_logvar"):  # the second is for training
        shapes |= conv_shapes(f"encoder.{head}", shape.latent, channels, 3)

    channels, buckets = shape.decoder_channels, len(shape.rate_boundaries) + 1
    shapes |= conv_shapes("decoder.model.0", shape.latent, 1, 7)
    shapes |= conv_shapes("decoder.model.1", channels, shape.latent, 1)
    kernels = tuple(2 * stride for stride in shape.decoder_strides)
    if shape.rate_boundaries:
        shapes["decoder.sr_bin_boundaries"] = (buckets - 1,)
        for i, part in product(range(len(kernels)), ("scale", "bias")):
            shapes[f"decoder.sr_cond_model.{i + 2}.{part}_embed.weight"] = (buckets, channels >> i)
    return shapes | decoder_shapes("decoder.model", 2, channels, kernels, depthwise=True)
