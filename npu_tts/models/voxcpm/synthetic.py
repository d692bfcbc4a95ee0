"""Seeded random checkpoints, drawn so that a comparison on them means something.

No tensor is left at zero or one. The VAE answers to its latents, the wave stays clear of the tanh's flat ends, and the
speech ends.
"""

import math
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers
from torch import Tensor

from npu_tts.models import random_weights
from npu_tts.models.random_weights import MARK, STEADY
from npu_tts.models.voxcpm import tensors
from npu_tts.models.voxcpm.config import AUDIO_START, Config, parse
from npu_tts.models.voxcpm.releases import config_file
from npu_tts.models.voxcpm.vae import VaeDecoder
from npu_tts.ops import Target

# Real depth must outlast the 160 frames of a launch count. A tiny one ends within the guard of any short word.
_FRAMES, _TINY_FRAMES = 180, 16
_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
# VoxCPM2's tokenizer_config.json names code of its own, which vLLM refuses to load untrusted. This stands in for it.
_MODULE, _CLASS = "tokenization_voxcpm2", "VoxCPM2Tokenizer"
_CODE = f"from transformers import LlamaTokenizerFast\n\n\nclass {_CLASS}(LlamaTokenizerFast):\n    pass\n"


@torch.no_grad()
def write_checkpoint(name: str, folder: Path, size: str, seed: int, frames: int | None) -> None:
    raw = config_file(name, size)
    config = parse(raw)
    folder.mkdir(parents=True, exist_ok=True)

    model = {key: _draw(key, shape, seed).bfloat16() for key, shape in tensors.model_tensors(config).items()}
    _wire_ending(model, config, (_TINY_FRAMES if size == "tiny" else _FRAMES) if frames is None else frames)
    if name == "VoxCPM-0.5B":
        torch.save({"state_dict": model}, folder / "pytorch_model.bin")
    else:
        save_file(model, folder / "model.safetensors", {"format": "pt"})
    del model
    vae = {key: _draw(key, shape, seed) for key, shape in tensors.vae_tensors(config.vae).items()}
    if config.vae.rate_boundaries:
        vae["decoder.sr_bin_boundaries"] = torch.tensor(config.vae.rate_boundaries, dtype=torch.int32)
    _level(vae, config)
    torch.save({"state_dict": vae}, folder / "audiovae.pth")

    _tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True, **_SPECIAL}
    if config.version == 2:
        settings |= {"tokenizer_class": _CLASS, "auto_map": {"AutoTokenizer": [f"{_MODULE}.{_CLASS}", None]}}
        (folder / f"{_MODULE}.py").write_text(_CODE)
    files = {"tokenizer_config.json": settings, "special_tokens_map.json": _SPECIAL, "config.json": raw}
    random_weights.write_json(folder, files)


def _draw(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    normal = random_weights.normal(name, shape, seed)
    if name.endswith((".bias", "bias_embed.weight")):
        return normal.mul_(0.02)
    if name.endswith((".alpha", ".weight_g", "scale_embed.weight")) or len(shape) == 1:
        gain = 1.0
        if name == "encoder.block.0.weight_g":
            gain = 5.0  # a clip is quiet, and the encoder must answer to it
        elif name.endswith(".block.3.weight_g"):
            gain = 0.3  # residual branches add up
        return normal.mul_(0.15).exp_().mul_(gain)
    if name.endswith(("embed_tokens.weight", "special_token")):
        return normal
    return normal.div_(math.sqrt(math.prod(shape[1:])))


def _wire_ending(model: dict[str, Tensor], config: Config, frames: int) -> None:
    """The clock starts at the audio's start token. It reaches the stop head through one quantised channel."""
    words = model["base_lm.embed_tokens.weight"]
    words[:, STEADY], words[:, MARK] = 1, 0
    words[AUDIO_START, MARK] = 1
    for name, row in (("enc_to_lm_proj", [STEADY, MARK]), ("fsq_layer.in_proj", [0]), ("fsq_layer.out_proj", [MARK])):
        model[f"{name}.weight"][row] = 0
        model[f"{name}.bias"][row] = 0
    model["enc_to_lm_proj.bias"][STEADY] = 1
    model["fsq_layer.in_proj.weight"][0, MARK] = model["fsq_layer.out_proj.weight"][MARK, 0] = 1
    random_weights.wire_clock(model, "base_lm.", config.base, frames)

    # One unit of the stop head is always on and votes to go on. Another reads the clock and outvotes it.
    model["stop_proj.weight"][:2] = 0
    model["stop_proj.weight"][1, MARK] = 16
    model["stop_proj.bias"][:2] = torch.tensor([4, 0])
    model["stop_head.weight"][:, :2] = 2 * torch.eye(2)


def _level(vae: dict[str, Tensor], config: Config) -> None:
    decoder = VaeDecoder(Target(torch.device("cpu"), torch.float32, "cpu"), config.vae, vae.__getitem__, slots=1)
    latents = 1.5 * random_weights.normal("latents", (1, config.vae.latent, 8), 0)
    gain, mean = random_weights.level(decoder.before_tanh(latents, torch.tensor([0])))
    last = f"decoder.model.{len(config.vae.decoder_strides) + 3}"
    vae[f"{last}.weight_g"] *= gain
    vae[f"{last}.bias"] = (vae[f"{last}.bias"] - mean) * gain


def _tokenizer() -> Tokenizer:
    """Llama's kind, by characters and bytes, with a few Chinese words for the frontend to split."""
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
