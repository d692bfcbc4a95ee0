"""Writes random checkpoints in the layout of Spark-TTS and its fine-tunes."""

import math
from pathlib import Path

import torch
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from npu_tts.models.clips import HOST
from npu_tts.models.language import checkpoint as language
from npu_tts.models.language.synthetic import text_tokens
from npu_tts.models.random_weights import CONSTANT, TIMER, add_stop_timer, draw, set_loudness, write_files
from npu_tts.models.spark_tts import TUNED, releases, tensors
from npu_tts.models.spark_tts.config import Config, parse
from npu_tts.models.spark_tts.layout import WAV2VEC
from npu_tts.models.spark_tts.vocoder import BiCodec

_FRAMES = 240  # more than a launch count's 160 frames plus the lookahead, and less than the limit on runaway speech
# Without these gains, the state is mostly the last token's embedding or an average of the context, and greedy decoding
# repeats one token.
_GAINS = {"self_attn.q_proj": 2, "self_attn.o_proj": 0.3, "down_proj": 5, "project_in": 4}


@torch.inference_mode()
def write_checkpoint(name: str, folder: Path, size: str, seed: int, frames: int | None) -> None:
    """A fine-tune also gets a codec, because the released codec would not fit a random model's sizes."""
    write_configs(name, folder, size)
    _write_language(_language_folder(name, folder), size, seed, frames)
    config = parse(releases.OUTER, releases.codec(size))
    codec = draw(tensors.codec_tensors(config), seed, _scale)
    _set_loudness(codec, config)
    write_files(folder, {tensors.FILE: codec})
    _write_wav2vec(folder / WAV2VEC, size, seed)


def write_configs(name: str, folder: Path, size: str = "real") -> None:
    configs = {"config.yaml": releases.OUTER, "BiCodec/config.yaml": releases.codec(size)}
    write_files(folder, {file: yaml.safe_dump(content) for file, content in configs.items()})
    _write_language_configs(_language_folder(name, folder), size)


def _language_folder(name: str, folder: Path) -> Path:
    return folder if TUNED.hub_id.endswith(name) else folder / "LLM"


def _scale(name: str, normal: Tensor) -> Tensor:
    shape, leaf = normal.shape, name.rpartition(".")[2]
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
    settings, tokenizer = releases.language(size), _tokenizer(size)
    config = language.parse(settings, settings)
    model = draw(config.tensors(), seed, _scale)

    # The embeddings are also the head. The timer starts with the speech, and it raises the logit of the end token.
    table, scale = model[language.EMBEDDINGS].mul_(2), 2 / math.sqrt(config.shape.width)
    start, end, *others = (
        tokenizer.token_to_id(f"<|{name}|>")
        for name in ("start_semantic_token", "im_end", "endoftext", "end_semantic_token")
    )
    table[[end, *others]] = 0
    table[:, CONSTANT], table[:, TIMER] = scale, 0
    table[start, TIMER], table[end, TIMER] = scale, 4
    add_stop_timer(model, "model.", config.shape, _FRAMES if frames is None else frames)
    write_files(folder, {"model.safetensors": model})


def _write_language_configs(folder: Path, size: str) -> None:
    settings, tokenizer = releases.language(size), _tokenizer(size)
    write_files(folder, {"tokenizer.json": tokenizer.to_str()})
    write_files(
        folder, {"vocab.json": dict(sorted(tokenizer.get_vocab(False).items())), "merges.txt": "#version: 0.2\n"}
    )
    added = {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items()}
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    listed = {number: {"content": token, "special": False} for number, token in added.items()}
    about = {"tokenizer_class": "Qwen2Tokenizer", "unk_token": None, "added_tokens_decoder": listed, **special}
    files = {"config.json": settings, "tokenizer_config.json": about, "special_tokens_map.json": special}
    write_files(folder, files | {"added_tokens.json": {token: number for number, token in added.items()}})


def _tokenizer(size: str) -> Tokenizer:
    """The vocabulary has the bytes, and then the added tokens."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"<spare{i}>" for i in range(256, text_tokens(size)))]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_tokens([f"<|{name}|>" for name in releases.ADDED])
    return tokenizer


def _set_loudness(codec: dict[str, Tensor], config: Config) -> None:
    last, generator = f"decoder.model.{len(config.decoder.rates) + 2}", torch.Generator().manual_seed(0)
    codec[f"{last}.weight_g"].fill_(1e-3)  # so quiet that tanh is linear while we measure
    codec[f"{last}.bias"].zero_()
    vocoder = BiCodec(HOST, config, codec.__getitem__, 1)
    shape = 1, vocoder.lookahead + 10, 1 + config.speaker_encoder.token_num
    wave = vocoder(torch.tensor([0]), torch.empty(0), torch.randint(config.voice_codes, shape, generator=generator))
    set_loudness(wave[:, vocoder.lookahead :], codec[f"{last}.weight_g"], codec[f"{last}.bias"])


def _write_wav2vec(folder: Path, size: str, seed: int) -> None:
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    config = Wav2Vec2Config(**releases.wav2vec(size))
    with torch.device("meta"):
        shapes = {name: tuple(tensor.shape) for name, tensor in Wav2Vec2Model(config).state_dict().items()}
    write_files(folder, {"config.json": config.to_json_string(), "pytorch_model.bin": draw(shapes, seed, _scale)})
    write_files(folder, {"preprocessor_config.json": {"do_normalize": True, "sampling_rate": 16000}})
