"""Writes random checkpoints in the layout of VoxCPM's releases."""

import math
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, normalizers
from torch import Tensor

from npu_tts.models import random_weights
from npu_tts.models.clips import HOST
from npu_tts.models.random_weights import CONSTANT, TIMER, add_stop_timer, draw, set_loudness, write_files
from npu_tts.models.voxcpm import tensors
from npu_tts.models.voxcpm.config import AUDIO_START, Config, parse
from npu_tts.models.voxcpm.releases import config_file
from npu_tts.models.voxcpm.vae import VaeDecoder

# At the real depth, speech must last for the 160 frames of a launch count. At the tiny size it must end before even a
# short word counts as a runaway.
_FRAMES, _TINY_FRAMES = 180, 16
_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
# VoxCPM2's tokenizer_config.json names code of its own, which vLLM loads only if it is trusted. We copy that layout.
_MODULE, _CLASS = "tokenization_voxcpm2", "VoxCPM2Tokenizer"
_CODE = f"from transformers import LlamaTokenizerFast\n\n\nclass {_CLASS}(LlamaTokenizerFast):\n    pass\n"


@torch.no_grad()
def write_checkpoint(name: str, folder: Path, size: str, seed: int, frames: int | None) -> None:
    config = parse(config_file(name, size))
    model = draw(tensors.model_tensors(config), seed, _scale, torch.bfloat16)
    _make_it_stop(model, config, (_TINY_FRAMES if size == "tiny" else _FRAMES) if frames is None else frames)
    pickled = name == "VoxCPM-0.5B"
    write_files(folder, {"pytorch_model.bin": {"state_dict": model}} if pickled else {"model.safetensors": model})
    del model
    vae = draw(tensors.vae_tensors(config.vae), seed, _scale)
    if config.vae.rate_boundaries:
        vae["decoder.sr_bin_boundaries"] = torch.tensor(config.vae.rate_boundaries, dtype=torch.int32)
    _set_loudness(vae, config)
    write_files(folder, {"audiovae.pth": {"state_dict": vae}})
    write_configs(name, folder, size)


def write_configs(name: str, folder: Path, size: str = "real") -> None:
    raw = config_file(name, size)
    write_files(folder, {"tokenizer.json": _tokenizer().to_str(pretty=True)})
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True, **_SPECIAL}
    if parse(raw).version == 2:
        settings |= {"tokenizer_class": _CLASS, "auto_map": {"AutoTokenizer": [f"{_MODULE}.{_CLASS}", None]}}
        write_files(folder, {f"{_MODULE}.py": _CODE})
    write_files(folder, {"tokenizer_config.json": settings, "special_tokens_map.json": _SPECIAL, "config.json": raw})


def _scale(name: str, normal: Tensor) -> Tensor:
    if name.endswith((".bias", "bias_embed.weight")):
        return normal.mul_(0.02)
    if name.endswith((".alpha", ".weight_g", "scale_embed.weight")) or normal.dim() == 1:
        gain = 1.0
        if name == "encoder.block.0.weight_g":
            gain = 5.0  # a clip is quiet, and the encoder's output must still depend on it
        elif name.endswith(".block.3.weight_g"):
            gain = 0.3  # residual branches add up
        return normal.mul_(0.15).exp_().mul_(gain)
    if name.endswith(("embed_tokens.weight", "special_token")):
        return normal
    return normal.div_(math.sqrt(normal[0].numel()))


def _make_it_stop(model: dict[str, Tensor], config: Config, frames: int) -> None:
    """The timer starts at the audio's start token. It reaches the stop head through one quantised channel."""
    words = model["base_lm.embed_tokens.weight"]
    words[:, CONSTANT], words[:, TIMER] = 1, 0
    words[AUDIO_START, TIMER] = 1
    for name, row in (
        ("enc_to_lm_proj", [CONSTANT, TIMER]),
        ("fsq_layer.in_proj", [0]),
        ("fsq_layer.out_proj", [TIMER]),
    ):
        model[f"{name}.weight"][row] = 0
        model[f"{name}.bias"][row] = 0
    model["enc_to_lm_proj.bias"][CONSTANT] = 1
    model["fsq_layer.in_proj.weight"][0, TIMER] = model["fsq_layer.out_proj.weight"][TIMER, 0] = 1
    add_stop_timer(model, "base_lm.", config.base, frames)

    # One unit of the stop head always raises the logit to continue. Another reads the timer, and raises the logit to
    # stop.
    model["stop_proj.weight"][:2] = 0
    model["stop_proj.weight"][1, TIMER] = 16
    model["stop_proj.bias"][:2] = torch.tensor([4, 0])
    model["stop_head.weight"][:, :2] = 2 * torch.eye(2)


def _set_loudness(vae: dict[str, Tensor], config: Config) -> None:
    decoder = VaeDecoder(HOST, config.vae, vae.__getitem__, slots=1)
    latents = 1.5 * random_weights.normal("latents", (1, config.vae.latent, 8), 0)
    last = f"decoder.model.{len(config.vae.decoder_strides) + 3}"
    set_loudness(decoder.before_tanh(latents.mT, torch.tensor([0])), vae[f"{last}.weight_g"], vae[f"{last}.bias"])


def _tokenizer() -> Tokenizer:
    """A Llama tokenizer of characters and bytes. It has a few Chinese words, which the frontend must split."""
    merges = [("你", "好"), ("世", "界"), ("▁", "你好"), ("t", "h"), ("th", "e"), ("▁", "the")]
    pieces = [*_SPECIAL.values(), *(f"<reserved_{i}>" for i in range(len(_SPECIAL), 105))]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    pieces += [*"▁你好世界，。", *string.ascii_letters, *string.digits, *string.punctuation, *map("".join, merges)]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(list(_SPECIAL.values()))
    return tokenizer
