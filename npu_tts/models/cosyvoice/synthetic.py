"""Writes random checkpoints in the layout of CosyVoice 2 and 3."""

import math
from pathlib import Path

import torch
from tokenizers import pre_tokenizers
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.models.cosyvoice import RELEASES, layout, releases, tensors
from npu_tts.models.cosyvoice.config import MELS, Config, read_config
from npu_tts.models.language import checkpoint as language
from npu_tts.models.language.synthetic import text_tokens
from npu_tts.models.random_weights import CONSTANT, TIMER, add_stop_timer, draw, normal, write_files

_FRAMES = 180
# The language model's gains keep greedy decoding varied. The others keep each residual branch below its input.
_GAINS = {"self_attn.q_proj": 2, "self_attn.o_proj": 0.3, "down_proj": 5, "llm_decoder": 2}
_GAINS |= {"norm.linear": 0.5, "embed.proj": 0.5, "source_downs": 2}
_SIZES = {
    "convs2": 0.4,
    "conv_pre": 0.4,
    "conv_post": 0.3,
    "up_embed.out.1": 0.1,
    ".embed.out.1": 0.1,
}  # of a norm's gain


def _version(name: str) -> int:
    return next(version for version, release in RELEASES.items() if release.name == name)


def write_configs(name: str, folder: Path, size: str = "real") -> None:
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"<{i}>" for i in range(256, text_tokens(size)))]
    markers = {
        number: {"content": token, "special": True} for number, token in enumerate(releases.MARKERS, len(pieces))
    }
    about = {"tokenizer_class": "Qwen2Tokenizer", "unk_token": None, "added_tokens_decoder": markers}
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    qwen = {"config.json": releases.language(size), "tokenizer_config.json": about, "vocab.json": vocabulary}
    write_files(folder / layout.LANGUAGE, qwen | {"merges.txt": "#version: 0.2\n"})
    write_files(folder, {layout.yaml_name(_version(name)): releases.hyperyaml(_version(name), size), "config.json": {}})


@torch.inference_mode()
def write_checkpoint(name: str, folder: Path, size: str, seed: int, frames: int | None) -> None:
    """It also has two saved speakers: `ada` as from a clip, and `bo` as from a fine-tune."""
    try:
        from npu_tts.models.cosyvoice.synthetic_onnx import onnx_models
    except ImportError:
        raise InputError('A random CosyVoice needs the package onnx. Run: pip install "npu-tts[cosyvoice]"') from None
    write_configs(name, folder, size)
    config = read_config(folder)
    _write_llm(folder, config, seed, _FRAMES if frames is None else frames)
    write_files(
        folder, {layout.FLOW: draw(tensors.flow_tensors(config), seed, _scale), layout.HIFT: _hift(config, seed)}
    )
    write_files(folder, {layout.SPEAKERS: _speakers(config, seed), **onnx_models(config, seed)})


def _scale(name: str, values: Tensor) -> Tensor:
    shape, leaf = values.shape, name.rpartition(".")[2]
    if leaf == "inv_freq":
        return 10_000 ** -(torch.arange(len(values)) / len(values))
    if leaf == "bias":
        return values.mul_(0.05)
    if len(shape) == 1 or leaf == "weight_g":
        return values.mul_(0.15).exp_().mul_(next((size for part, size in _SIZES.items() if part in name), 1))
    if "embedding" in name or "embed_tokens" in name or "pos_bias" in name:
        return values
    return values.mul_(
        next((gain for part, gain in _GAINS.items() if part in name), 1) / math.sqrt(math.prod(shape[1:]))
    )


def _write_llm(folder: Path, config: Config, seed: int, frames: int) -> None:
    """The timer starts at the token that precedes the speech, and it raises the logit of the end token.

    Until then the constant channel keeps the end tokens' logits low, since a repeated token is drawn again from all.
    """
    qwen = language.read_config(folder / layout.LANGUAGE)
    model, scale = draw(tensors.llm_tensors(config, qwen), seed, _scale), 2 / math.sqrt(qwen.shape.width)
    for table in (tensor for name, tensor in model.items() if "embed" in name):
        table.mul_(scale)
        table[:, CONSTANT], table[:, TIMER] = scale, 0
    third, head = config.version == 3, model["llm_decoder.weight"]
    start = model["speech_embedding.weight"][config.codes + 2] if third else model["llm_embedding.weight"][1]
    head[config.codes :], start[TIMER] = 0, scale
    head[config.codes :, CONSTANT], head[config.codes + third, TIMER] = -200 / scale, 4
    for tensor in (tensor for name, tensor in model.items() if name.endswith(("o_proj.weight", "down_proj.weight"))):
        tensor[CONSTANT] = 0
    add_stop_timer(model, f"{tensors.QWEN}model.", qwen.shape, frames)
    blank = {name.removeprefix(tensors.QWEN): each.bfloat16() for name, each in model.items() if tensors.QWEN in name}
    model[f"{tensors.QWEN}lm_head.weight"] = model[tensors.QWEN + language.EMBEDDINGS]
    write_files(folder, {layout.LLM: model, f"{layout.LANGUAGE}/model.safetensors": blank})


def _hift(config: Config, seed: int) -> dict[str, Tensor]:
    """Its pitch is mostly low, so that some frames are unvoiced. Version 3 has the names of the newer weight norm."""
    hift = draw(tensors.hift_tensors(config), seed, _scale)
    hift["f0_predictor.classifier.weight"].mul_(60)
    hift["m_source.l_linear.weight"].mul_(5)
    hift["conv_post.bias"][: len(hift["conv_post.bias"]) // 2] -= 0.5
    return {tensors.parametrised(name) if config.version == 3 else name: each for name, each in hift.items()}


def _speakers(config: Config, seed: int) -> dict[str, dict[str, Tensor]]:
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(config.codes, (1, 20), generator=generator, dtype=torch.int32)
    ada, bo = (normal(name, (1, config.flow.spk_embed_dim), seed) for name in ("ada", "bo"))
    end_of_prompt = [text_tokens("real" if config.codes > 243 else "tiny") + len(releases.MARKERS)]
    cloned = {
        "prompt_text": torch.tensor([end_of_prompt * (config.version == 3) + [32, 71, 13]], dtype=torch.int32),
        **dict.fromkeys(("llm_prompt_speech_token", "flow_prompt_speech_token"), tokens),
        "prompt_speech_feat": normal("mel", (1, 2 * tokens.shape[1], MELS), seed),
        **dict.fromkeys(("llm_embedding", "flow_embedding"), ada),
    }
    return {"ada": cloned, "bo": {"embedding": bo}}
