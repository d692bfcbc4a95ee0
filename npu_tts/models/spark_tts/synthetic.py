"""Seeded random checkpoints, drawn so that a comparison on them can fail. They make noise, not speech."""

import math
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from npu_tts.models import random_weights
from npu_tts.models.language import checkpoint as language
from npu_tts.models.random_weights import MARK, STEADY, write_json
from npu_tts.models.spark_tts import TUNED, releases, tensors
from npu_tts.models.spark_tts.config import Config, parse
from npu_tts.models.spark_tts.layout import WAV2VEC
from npu_tts.models.spark_tts.vocoder import BiCodec
from npu_tts.ops import Target

_FRAMES = 240  # past the 160 of a launch count with the vocoder's lookahead, and within the guard against runaways
# A greedy model repeats one token if its state is mostly that token's embedding, or an average of its context.
_GAINS = {"self_attn.q_proj": 2, "self_attn.o_proj": 0.3, "down_proj": 5, "project_in": 4}


@torch.inference_mode()
def write_checkpoint(name: str, folder: Path, size: str, seed: int, frames: int | None) -> None:
    """A fine-tune gets its codec beside it, since the released one would not fit a random model's sizes."""
    _write_language(folder if TUNED.hub_id.endswith(name) else folder / "LLM", size, seed, frames)
    inner = releases.codec(size)
    config = parse(releases.OUTER, inner)
    codec = {key: _draw(key, shape, seed) for key, shape in tensors.codec_tensors(config).items()}
    _level(codec, config)
    (folder / "BiCodec").mkdir()
    save_file(codec, folder / tensors.FILE)
    (folder / "config.yaml").write_text(yaml.safe_dump(releases.OUTER))
    (folder / "BiCodec/config.yaml").write_text(yaml.safe_dump(inner))
    _write_wav2vec(folder / WAV2VEC, size, seed)


def _draw(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    normal, leaf = random_weights.normal(name, shape, seed), name.rpartition(".")[2]
    if leaf == "num_batches_tracked":
        return torch.tensor(1)
    if leaf in ("bias", "running_mean"):
        return normal.mul_(0.05) + name.endswith("norm.scale.bias")
    if len(shape) == 1 or leaf in ("alpha", "weight_g", "original0"):  # gains; a residual branch's are small
        return normal.mul_(0.15).exp_().mul_(0.4 if name.endswith(("gamma", ".block.3.weight_g")) else 1)
    if leaf == "latents" or "codebook" in name:
        return normal
    gain = next((gain for part, gain in _GAINS.items() if part in name), 1)
    return normal.mul_(gain / math.sqrt(math.prod(shape[1:])))


def _write_language(folder: Path, size: str, seed: int, frames: int | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    settings, tokenizer = releases.language(size), _tokenizer(releases.text_tokens(size))
    config = language.parse(settings, settings)
    model = {key: _draw(key, shape, seed) for key, shape in config.tensors().items()}

    # The embeddings are the head too. The clock starts where the speech does, and the logit of the end reads it.
    table, scale = model[language.EMBEDDINGS].mul_(2), 2 / math.sqrt(config.shape.width)
    start, end, *others = (
        tokenizer.token_to_id(f"<|{name}|>")
        for name in ("start_semantic_token", "im_end", "endoftext", "end_semantic_token")
    )
    table[[end, *others]] = 0
    table[:, STEADY], table[:, MARK] = scale, 0
    table[start, MARK], table[end, MARK] = scale, 4
    random_weights.wire_clock(model, "model.", config.shape, _FRAMES if frames is None else frames)

    save_file(model, folder / "model.safetensors", {"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    tokenizer.model.save(str(folder))  # vocab.json and merges.txt
    added = {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items()}
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    listed = {number: {"content": token, "special": False} for number, token in added.items()}
    about = {"tokenizer_class": "Qwen2Tokenizer", "unk_token": None, "added_tokens_decoder": listed, **special}
    files = {"config.json": settings, "tokenizer_config.json": about, "special_tokens_map.json": special}
    write_json(folder, files | {"added_tokens.json": {token: number for number, token in added.items()}})


def _tokenizer(text_tokens: int) -> Tokenizer:
    """Bytes, and then the added tokens."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"<spare{i}>" for i in range(256, text_tokens))]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_tokens([f"<|{name}|>" for name in releases.ADDED])
    return tokenizer


def _level(codec: dict[str, Tensor], config: Config) -> None:
    """Set the last convolution so that the wave is centred and well inside -1..1."""
    last, generator = f"decoder.model.{len(config.decoder.rates) + 2}", torch.Generator().manual_seed(0)
    codec[f"{last}.weight_g"].fill_(1e-3)  # for now, tanh changes nothing
    codec[f"{last}.bias"].zero_()
    vocoder = BiCodec(Target(torch.device("cpu"), torch.float32, "cpu"), config, codec.__getitem__, 1)
    shape = 1, vocoder.lookahead + 10, 1 + config.speaker_encoder.token_num
    wave = vocoder(torch.tensor([0]), torch.empty(0), torch.randint(config.voice_codes, shape, generator=generator))
    gain, mean = random_weights.level(wave[:, vocoder.lookahead :])
    codec[f"{last}.weight_g"] *= gain
    codec[f"{last}.bias"] -= mean * gain


def _write_wav2vec(folder: Path, size: str, seed: int) -> None:
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    config = Wav2Vec2Config(**releases.wav2vec(size))
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tuple(tensor.shape) for name, tensor in Wav2Vec2Model(config).state_dict().items()}
    torch.save({name: _draw(name, shape, seed) for name, shape in shapes.items()}, folder / "pytorch_model.bin")
    write_json(folder, {"preprocessor_config.json": {"do_normalize": True, "sampling_rate": 16000}})
