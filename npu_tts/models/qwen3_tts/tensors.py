"""The name and shape of every tensor in a checkpoint. The loader checks against it, and random checkpoints fill it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npu_tts.layers.transformer import Shapes, biased
from npu_tts.models.checkpoint import Weights
from npu_tts.models.dac import DILATIONS
from npu_tts.models.lora import find_adapter
from npu_tts.models.qwen3_tts.config import CodecShape, Config, SpeakerShape
from npu_tts.platform.model_files import WEIGHT_FILES, first_of

MODEL_FILE = "model.safetensors"
CODEC_FILE = "speech_tokenizer/model.safetensors"
_SPEAKER = r"speaker_encoder\."
# An adapter's config names the class that PEFT wrapped. This gives the prefix of that class's tensors.
_ADAPTER_ROOTS = {
    "Qwen3TTSForConditionalGeneration": "",
    "Qwen3TTSTalkerForConditionalGeneration": "talker.",
    "Qwen3TTSTalkerModel": "talker.model.",
    "Qwen3TTSTalkerCodePredictorModelForConditionalGeneration": "talker.code_predictor.",
    "Qwen3TTSTalkerCodePredictorModel": "talker.code_predictor.model.",
}


def open_model(folder: Path, config: Config) -> Weights:
    """A fine-tune of Base for preset voices may have kept the speaker encoder, which it never runs."""
    return Weights(first_of(folder, WEIGHT_FILES), model_tensors(config), None if config.speaker else _SPEAKER)


def open_talker(folder: Path, config: Config, lora: str | None) -> Weights:
    """The speaker encoder runs in the frontend, so it takes no adapter."""
    weights = Weights(first_of(folder, WEIGHT_FILES), model_tensors(config), _SPEAKER)
    if adapter := find_adapter(lora, folder):
        wrapped = adapter.settings.get("auto_mapping")
        root = _ADAPTER_ROOTS.get(str(wrapped.get("base_model_class"))) if isinstance(wrapped, dict) else None
        adapter.merge_into(weights, _ADAPTER_ROOTS.values() if root is None else [root])
    return weights


def open_codec(folder: Path, config: Config) -> Weights:
    unused = r"decoder\.quantizer\.\w+\.input_proj" + ("" if config.speaker else r"|encoder\.")
    return Weights(first_of(folder / "speech_tokenizer", WEIGHT_FILES), codec_tensors(config.codec), unused)


def _snake(name: str, channels: int) -> Shapes:
    return {f"{name}.alpha": (channels,), f"{name}.beta": (channels,)}


def model_tensors(config: Config) -> Shapes:
    width, narrow, text = config.talker.width, config.predictor.width, config.text_width
    shapes = config.talker.tensors("talker.model.") | config.predictor.tensors("talker.code_predictor.model.")
    shapes["talker.model.text_embedding.weight"] = (config.text_vocab, text)
    shapes["talker.model.codec_embedding.weight"] = shapes["talker.codec_head.weight"] = (config.first_vocab, width)
    shapes |= biased("talker.text_projection.linear_fc1", text, text)
    shapes |= biased("talker.text_projection.linear_fc2", width, text)
    for i in range(config.groups - 1):
        shapes[f"talker.code_predictor.model.codec_embedding.{i}.weight"] = (config.code_vocab, width)
        shapes[f"talker.code_predictor.lm_head.{i}.weight"] = (config.code_vocab, narrow)
    if narrow != width:
        shapes |= biased("talker.code_predictor.small_to_mtp_projection", narrow, width)
    if config.speaker:
        shapes |= {f"speaker_encoder.{name}": shape for name, shape in _speaker(config.speaker).items()}
    return shapes


def _speaker(shape: SpeakerShape) -> Shapes:
    channels, kernels, last = shape.enc_channels, shape.enc_kernel_sizes, shape.enc_channels[-1]
    shapes = biased("blocks.0.conv", channels[0], shape.mel_dim, kernels[0])
    for i, width in enumerate(channels[1:-1], 1):
        part = width // shape.enc_res2net_scale
        shapes |= biased(f"blocks.{i}.tdnn1.conv", width, channels[i - 1], 1)
        for j in range(shape.enc_res2net_scale - 1):
            shapes |= biased(f"blocks.{i}.res2net_block.blocks.{j}.conv", part, part, kernels[i])
        shapes |= biased(f"blocks.{i}.tdnn2.conv", width, width, 1)
        shapes |= biased(f"blocks.{i}.se_block.conv1", shape.enc_se_channels, width, 1)
        shapes |= biased(f"blocks.{i}.se_block.conv2", width, shape.enc_se_channels, 1)
    shapes |= biased("mfa.conv", last, last, kernels[-1])
    shapes |= biased("asp.tdnn.conv", shape.enc_attention_channels, 3 * last, 1)
    shapes |= biased("asp.conv", last, shape.enc_attention_channels, 1)
    return shapes | biased("fc", shape.enc_dim, 2 * last, 1)


def codec_tensors(shape: CodecShape) -> Shapes:
    halves = {"decoder": _decoder(shape), "encoder": _mimi_encoder(shape.encoder)}
    return {f"{half}.{name}": size for half, shapes in halves.items() for name, size in shapes.items()}


def _decoder(shape: CodecShape) -> Shapes:
    dim, latent, channels = shape.codebook_dim, shape.latent, shape.channels
    shapes = shape.stack.tensors("pre_transformer.")
    for name, books in (("quantizer.rvq_first", 1), ("quantizer.rvq_rest", shape.codebooks - 1)):
        shapes[f"{name}.input_proj.weight"] = (dim // 2, dim, 1)  # used in training only
        shapes[f"{name}.output_proj.weight"] = (dim, dim // 2, 1)
        for i in range(books):
            shapes[f"{name}.vq.layers.{i}._codebook.cluster_usage"] = (shape.codebook_size,)
            shapes[f"{name}.vq.layers.{i}._codebook.embedding_sum"] = (shape.codebook_size, dim // 2)
    shapes |= biased("pre_conv.conv", latent, dim, 3)
    shapes |= biased("pre_transformer.input_proj", shape.stack.width, latent)
    shapes |= biased("pre_transformer.output_proj", latent, shape.stack.width)
    for i, stride in enumerate(shape.upsamplers):
        block = f"upsample.{i}.1"
        shapes |= biased(f"upsample.{i}.0.conv", latent, latent, stride) | {f"{block}.gamma": (latent,)}
        shapes |= biased(f"{block}.dwconv.conv", latent, 1, 7) | biased(f"{block}.norm", latent)
        shapes |= biased(f"{block}.pwconv1", 4 * latent, latent) | biased(f"{block}.pwconv2", latent, 4 * latent)
    shapes |= biased("decoder.0.conv", channels, latent, 7)
    for i, stride in enumerate(shape.strides, 1):
        shapes |= _snake(f"decoder.{i}.block.0", channels)
        shapes |= biased(f"decoder.{i}.block.1.conv", channels, channels // 2, 2 * stride, outputs=channels // 2)
        channels //= 2
        for unit in (f"decoder.{i}.block.{2 + j}" for j in range(len(DILATIONS))):
            shapes |= _snake(f"{unit}.act1", channels) | biased(f"{unit}.conv1.conv", channels, channels, 7)
            shapes |= _snake(f"{unit}.act2", channels) | biased(f"{unit}.conv2.conv", channels, channels, 1)
    end = len(shape.strides) + 1
    return shapes | _snake(f"decoder.{end}", channels) | biased(f"decoder.{end + 1}.conv", 1, channels, 7)


def _mimi_encoder(raw: Mapping[str, Any]) -> Shapes:
    width, channels, dim = raw["hidden_size"], raw["num_filters"], raw["vector_quantization_hidden_dimension"]
    shapes = biased("encoder.layers.0.conv", channels, 1, raw["kernel_size"])
    for i, stride in enumerate(reversed(raw["upsampling_ratios"])):
        inner = channels // raw["compress"]
        shapes |= biased(f"encoder.layers.{3 * i + 1}.block.1.conv", inner, channels, raw["residual_kernel_size"])
        shapes |= biased(f"encoder.layers.{3 * i + 1}.block.3.conv", channels, inner, 1)
        shapes |= biased(f"encoder.layers.{3 * i + 3}.conv", 2 * channels, channels, 2 * stride)
        channels *= 2
    end = 3 * len(raw["upsampling_ratios"]) + 2
    shapes |= biased(f"encoder.layers.{end}.conv", width, channels, raw["last_kernel_size"])
    shapes["downsample.conv.weight"] = (width, width, 4)
    for layer in (f"encoder_transformer.layers.{i}" for i in range(raw["num_hidden_layers"])):
        shapes |= biased(f"{layer}.input_layernorm", width) | biased(f"{layer}.post_attention_layernorm", width)
        shapes |= {f"{layer}.self_attn.{x}_proj.weight": (width, width) for x in "qkvo"}
        shapes |= {f"{layer}.{x}_layer_scale.scale": (width,) for x in ("self_attn", "mlp")}
        shapes[f"{layer}.mlp.fc1.weight"] = (raw["intermediate_size"], width)
        shapes[f"{layer}.mlp.fc2.weight"] = (width, raw["intermediate_size"])
    semantic = raw["num_semantic_quantizers"]
    for kind, books in (("semantic", semantic), ("acoustic", raw["num_quantizers"] - semantic)):
        name = f"quantizer.{kind}_residual_vector_quantizer"
        shapes |= {f"{name}.input_proj.weight": (dim, width, 1), f"{name}.output_proj.weight": (width, dim, 1)}
        for book in (f"{name}.layers.{i}.codebook" for i in range(books)):
            shapes |= {f"{book}.initialized": (1,), f"{book}.cluster_usage": (raw["codebook_size"],)}
            shapes[f"{book}.embed_sum"] = (raw["codebook_size"], raw["codebook_dim"])
    return shapes
