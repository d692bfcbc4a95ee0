"""Writes random checkpoints in the layout of Qwen3-TTS's releases."""

import math
from pathlib import Path
from typing import Any

import torch
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from npu_tts.graph import Buckets
from npu_tts.models.clips import HOST
from npu_tts.models.qwen3_tts import tensors
from npu_tts.models.qwen3_tts.codec import Codec
from npu_tts.models.qwen3_tts.config import Config, parse
from npu_tts.models.qwen3_tts.releases import TEXT_IDS, config_files
from npu_tts.models.random_weights import CONSTANT, TIMER, add_stop_timer, draw, set_loudness, write_files

_FRAMES = 180  # more than the 160 frames of a launch count, and less than the smallest limit on runaway speech


@torch.inference_mode()
def write_checkpoint(name: str, folder: Path, size: str, seed: int, frames: int | None) -> None:
    files = config_files(name, size)
    config = parse(files["config.json"], files["speech_tokenizer/config.json"], files["generation_config.json"])
    model = draw(tensors.model_tensors(config), seed, _scale, torch.bfloat16)
    _make_it_stop(model, config, _FRAMES if frames is None else frames)
    write_files(folder, {tensors.MODEL_FILE: model})
    del model
    codec = draw(tensors.codec_tensors(config.codec), seed, _scale)
    _set_loudness(codec, config)
    for_modelscope = {"framework": "pytorch", "task": "feature-extraction", "allow_remote": True}
    write_files(folder, {tensors.CODEC_FILE: codec, "speech_tokenizer/configuration.json": for_modelscope})
    write_configs(name, folder, size)


def write_configs(name: str, folder: Path, size: str = "real") -> None:
    write_files(folder, config_files(name, size) | _tokenizer_files())


def _scale(name: str, normal: Tensor) -> Tensor:
    shape = normal.shape
    leaf = name.rpartition(".")[2]
    if leaf == "initialized":
        return torch.ones(shape)
    if leaf == "bias":  # the clip encoder's output must depend on its input more than on its biases
        return normal.mul_(0.002 if name.startswith("encoder.") else 0.02)
    if leaf in ("alpha", "beta", "embedding_sum", "embed_sum"):
        return normal.mul_(0.25)
    if leaf in ("scale", "gamma"):
        return normal.mul_(0.2).exp_().mul_(0.4)
    if len(shape) == 1:  # norm gains, codebook usage
        return normal.mul_(0.15).exp_()
    if "embedding" in name:
        return normal.mul_(0.5 if "code_predictor" in name else 1.0)
    gain, inputs = 1.0, math.prod(shape[1:])
    if name.startswith("decoder.decoder.") and name.endswith(".block.1.conv.weight"):
        inputs = 2 * shape[0]  # transposed: two taps of each input channel reach an output
    elif name.startswith("decoder.") and ".conv2." in name:
        gain = 0.3  # twelve residual branches add up
    elif "_head." in name:
        gain = 2.0
    elif name == "encoder.encoder.layers.0.conv.weight":
        gain = 5.0
    return normal.mul_(gain / math.sqrt(inputs))


def _make_it_stop(model: dict[str, Tensor], config: Config, frames: int) -> None:
    """The timer starts at the codec's bos token, and it raises the logit of eos."""
    for name, tensor in model.items():
        if "codec_embedding" in name or name == "talker.codec_head.weight":
            tensor[:, [CONSTANT, TIMER]] = 0
        elif name.startswith(("talker.text_projection.linear_fc2", "speaker_encoder.fc.")):
            tensor[[CONSTANT, TIMER]] = 0
    model["talker.text_projection.linear_fc2.bias"][CONSTANT] = 1
    model["talker.model.codec_embedding.weight"][config.tokens.bos, TIMER] = 1
    model["talker.codec_head.weight"][config.tokens.eos].zero_()[TIMER] = 4
    add_stop_timer(model, "talker.model.", config.talker, frames)


def _set_loudness(codec: dict[str, Tensor], config: Config) -> None:
    frames = 6
    decode = Codec(HOST, config.codec, codec.__getitem__, Buckets((1,), (256,), (frames,), pages=2))
    codes = torch.randint(config.code_vocab, (1, frames, config.groups), generator=torch.Generator().manual_seed(0))
    wave = decode(torch.tensor([0]), torch.arange(frames)[None], codes)
    last = f"decoder.decoder.{len(config.codec.strides) + 2}.conv"
    set_loudness(wave, codec[f"{last}.weight"], codec[f"{last}.bias"])


def _tokenizer_files() -> dict[str, Any]:
    """The vocabulary has the bytes and a few words. Tokens of the chat template have their real ids."""
    vocab = {piece: i for i, piece in enumerate(sorted(ByteLevel.alphabet()))}
    spell = ByteLevel(add_prefix_space=False, use_regex=False)
    fixed, merges = {"assistant": TEXT_IDS["assistant"], "user": 872}, ["#version: 0.2"]
    for word in (spell.pre_tokenize_str(word)[0][0] for word in (*fixed, "你好", "世界", " the")):
        for end in range(2, len(word) + 1):
            if word[:end] not in vocab:
                merges.append(f"{word[: end - 1]} {word[end - 1]}")
                vocab[word[:end]] = fixed.get(word[:end], 256 + len(merges))
    start, taken = TEXT_IDS["im_start"], set(vocab.values())
    special = {start - 1: "<|endoftext|>", start: "<|im_start|>", TEXT_IDS["im_end"]: "<|im_end|>"}
    vocab |= {f"<spare{i}>": i for i in range(min(special)) if i not in taken}  # added tokens are numbered after these
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": {i: {"content": t, "special": True, "normalized": False} for i, t in special.items()},
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "unk_token": None,
        "model_max_length": 131072,
    }
    return {"merges.txt": "\n".join(merges) + "\n", "vocab.json": vocab, "tokenizer_config.json": settings}
