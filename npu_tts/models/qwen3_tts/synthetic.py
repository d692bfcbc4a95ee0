"""Seeded random checkpoints, drawn so that a comparison on them means something.

No tensor is left at zero or one, where a dropped or swapped one would go unseen. The codes answer to the text and
the audio to the codes, the wave stays clear of the clamp, and the speech ends.
"""

import json
import math
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from npu_tts.graph import Buckets
from npu_tts.models.qwen3_tts import tensors
from npu_tts.models.qwen3_tts.codec import Codec
from npu_tts.models.qwen3_tts.config import Config, parse
from npu_tts.models.qwen3_tts.releases import TEXT_IDS, config_files
from npu_tts.ops import Target

_LOUDNESS = 0.12  # RMS of the wave


@torch.inference_mode()
def write_checkpoint(name: str, folder: Path, size: str, seed: int, frames: int) -> None:
    files = config_files(name, size)
    config = parse(files["config.json"], files["speech_tokenizer/config.json"], files["generation_config.json"])
    (folder / tensors.CODEC_FILE).parent.mkdir(parents=True, exist_ok=True)

    model = {key: _draw(key, shape, seed).bfloat16() for key, shape in tensors.model_tensors(config).items()}
    _wire_clock(model, config, frames)
    save_file(model, folder / tensors.MODEL_FILE, {"format": "pt"})
    del model
    codec = {key: _draw(key, shape, seed) for key, shape in tensors.codec_tensors(config.codec).items()}
    _level(codec, config)
    save_file(codec, folder / tensors.CODEC_FILE, {"format": "pt"})

    merges, tokenizer_files = _tokenizer()
    (folder / "merges.txt").write_text(merges, encoding="utf-8")
    for path, content in (tokenizer_files | files).items():
        (folder / path).write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8")


def _draw(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """A tensor depends on the seed and its own name alone."""
    normal = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())))
    leaf = name.rpartition(".")[2]
    if leaf == "initialized":
        return torch.ones(shape)
    if leaf == "bias":  # the clip encoder must answer to its input, not to its biases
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


def _wire_clock(model: dict[str, Tensor], config: Config, frames: int) -> None:
    """Make the talker end about `frames` positions after the codec's bos, greedy or not; never if that is 0.

    Two channels of its residual stream are set aside: STEADY is 1 at every position, and MARK is 0 except at the bos.
    In the first layer one head gets a constant query, and a key and value at the bos alone. RoPE turns that query
    with the distance, so after `frames` the head swings to the bos and copies its MARK, which the eos logit reads.
    """
    steady, mark, shape = 0, 1, config.talker
    dim, attention = shape.head_dim, "talker.model.layers.0.self_attn"
    for name, tensor in model.items():
        if "codec_embedding" in name or name == "talker.codec_head.weight":
            tensor[:, [steady, mark]] = 0
        elif name.startswith(("talker.text_projection.linear_fc2", "speaker_encoder.fc.")):
            tensor[[steady, mark]] = 0
        elif name.startswith("talker.model.") and name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[mark] = 0
    model["talker.text_projection.linear_fc2.bias"][steady] = 1
    model["talker.model.codec_embedding.weight"][config.tokens.bos, mark] = 1
    eos = model["talker.codec_head.weight"][config.tokens.eos].zero_()
    if not frames:
        return
    eos[mark] = 4

    # Take the pair of dimensions that turns about one radian in that time, and aim the query to cross the key then.
    pair = round(dim / 2 * math.log(frames) / math.log(shape.theta))
    angle = frames * shape.theta ** (-2 * pair / dim)
    q, k, v, out = (model[f"{attention}.{x}_proj.weight"] for x in "qkvo")
    for weight, norm in ((q, "q_norm"), (k, "k_norm")):
        weight.view(-1, dim, shape.width)[:, [pair, pair + dim // 2]] = 0
        weight[:dim] = 0
        model[f"{attention}.{norm}.weight"][[pair, pair + dim // 2]] = 6
    q[pair, steady], q[pair + dim // 2, steady] = -math.sin(angle), -math.cos(angle)
    k[pair, mark] = 1
    v[0] = 0
    v[0, mark] = 1
    out[mark, 0] = 400


def _level(codec: dict[str, Tensor], config: Config) -> None:
    """Set the last convolution so that the wave is centred and well inside -1..1."""
    frames = 6
    decode = Codec(
        Target(torch.device("cpu"), torch.float32, "cpu"),
        config.codec,
        codec.__getitem__,
        Buckets((1,), (256,), (frames,)),
    )
    codes = torch.randint(config.code_vocab, (1, frames, config.groups), generator=torch.Generator().manual_seed(0))
    wave = decode(torch.tensor([0]), torch.arange(frames)[None], codes)
    last = f"decoder.decoder.{len(config.codec.strides) + 2}.conv"
    # Rounded, so that the last bits of this machine's arithmetic do not reach the file.
    gain, mean = (float(f"{value:.2g}") for value in (_LOUDNESS / wave.std(), wave.mean()))
    codec[f"{last}.weight"] *= gain
    codec[f"{last}.bias"] = (codec[f"{last}.bias"] - mean) * gain


def _tokenizer() -> tuple[str, dict[str, Any]]:
    """Bytes and a few words, with the real ids where the template relies on them."""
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
    return "\n".join(merges) + "\n", {"vocab.json": vocab, "tokenizer_config.json": settings}
