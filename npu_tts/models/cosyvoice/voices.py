"""A voice is a speaker's embedding, and usually a clip's tokens and mel. It comes from a clip, or from spk2info.pt."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.models.checkpoint import WITHOUT_WEIGHTS, unpickle
from npu_tts.models.clips import Clip, ClipEncoder, are_codes
from npu_tts.models.cosyvoice import features, layout
from npu_tts.models.cosyvoice.config import FRAMES_A_TOKEN, MELS, TOKEN_RATE, Config
from npu_tts.platform.model_files import require

MAX_SECONDS = 30  # the speech tokenizer takes no more
PARTS = ("tokens", "mel", "speaker")
_SAVED_PARTS = ("flow_prompt_speech_token", "prompt_speech_feat", "flow_embedding")


class Voice(NamedTuple):
    tokens: np.ndarray
    mel: np.ndarray
    speaker: np.ndarray
    transcript: tuple[int, ...] = ()  # the text tokens of a saved speaker

    @classmethod
    def of(cls, tokens: np.ndarray, mel: np.ndarray, speaker: np.ndarray, transcript: tuple[int, ...] = ()) -> "Voice":
        """The longer of the tokens and the mel is cut to the other."""
        count = min(len(tokens), len(mel) // FRAMES_A_TOKEN)
        mel, speaker = (each.astype(np.float32) for each in (mel[: count * FRAMES_A_TOKEN], speaker))
        return cls(tokens[:count].astype(np.int64), mel, speaker, transcript)


def _check_part(config: Config, array: np.ndarray, part: str, owner: str) -> None:
    if part == "tokens":
        most = MAX_SECONDS * TOKEN_RATE
        fits = array.ndim == 1 and len(array) <= most and are_codes(array, config.codes)
        wanted = f"1 to {most} whole numbers from 0 to {config.codes - 1}"
    else:
        shaped = (
            array.ndim == 2 and array.shape[1] == MELS if part == "mel" else array.shape == (config.flow.spk_embed_dim,)
        )
        fits = shaped and array.dtype.kind == "f" and bool(np.isfinite(array).all() and array.any())
        wanted = f"rows of {MELS} finite numbers" if part == "mel" else f"{config.flow.spk_embed_dim} finite numbers"
    if not fits:
        raise InputError(f"The {part} of {owner} must be {wanted}.")


class CosyClipEncoder(ClipEncoder):
    def __init__(self, folder: Path, config: Config) -> None:
        super().__init__(f"CosyVoice {config.version}", PARTS)
        self._folder, self._config, self._session = folder, config, functools.cache(_open_onnx)

    def voice(self, clip: object) -> Voice:
        tokens, mel, speaker = (self.part(clip, part) for part in PARTS)
        return Voice.of(tokens, mel, speaker)

    def _encode(self, clip: Clip, part: str) -> Tensor:
        if (seconds := len(clip.samples) / clip.rate) > MAX_SECONDS:
            raise InputError(f"The reference audio lasts {seconds:.2f} s, and CosyVoice takes at most {MAX_SECONDS} s.")
        if part == "mel":
            return features.flow_mel(clip, self._config.feat_extractor)
        if WITHOUT_WEIGHTS.get():
            return torch.ones(round(seconds * TOKEN_RATE) if part == "tokens" else self._config.flow.spk_embed_dim)
        if part == "tokens":
            mel = features.whisper_mel(clip)
            name, inputs = layout.speech_tokenizer(self._config.version), [mel, np.array([mel.shape[2]], np.int32)]
        else:
            name, inputs = layout.SPEAKER_MODEL, [features.kaldi_fbank(clip)]
        session = self._session(self._folder / name)
        names = (each.name for each in session.get_inputs())
        result = session.run(None, dict(zip(names, inputs, strict=False)))[0].ravel()
        _check_part(self._config, result, part, f"a clip, as {self._folder / name} gives them,")
        return torch.from_numpy(result)

    def _check(self, array: np.ndarray, part: str) -> None:
        _check_part(self._config, array, part, "an encoded clip")


def _open_onnx(path: Path) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise InputError('Cloning with CosyVoice needs onnxruntime. Run: pip install "npu-tts[cosyvoice]"') from None
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the engine's thread needs its core
    file = str(require(path))
    try:
        return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime has an error class for each cause
        raise InputError(f"{path} is cut short or damaged ({error}). Download it again.") from None


def saved_voices(folder: Path, config: Config, text_tokens: int) -> dict[str, Voice]:
    """A speaker that was saved from a clip has all its parts. One of a fine-tune is used by its embedding alone."""
    if not (path := folder / layout.SPEAKERS).exists():
        return {}
    if not isinstance(saved := unpickle(require(path)), dict):
        raise InputError(f"{path} does not hold named speakers.")
    return {str(name): _saved(config, entry, text_tokens, f"{name!r} in {path}") for name, entry in saved.items()}


def _saved(config: Config, entry: Any, text_tokens: int, owner: str) -> Voice:
    def array(key: str, *shape: int) -> np.ndarray:
        try:
            tensor = torch.as_tensor(entry[key]).detach().reshape(*shape)
        except (IndexError, KeyError, RuntimeError, TypeError, ValueError):
            raise InputError(f"The speaker {owner} has no usable {key}.") from None
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()

    if not (isinstance(entry, dict) and _SAVED_PARTS[0] in entry):
        _check_part(config, speaker := array("embedding", -1), "speaker", owner)
        return Voice.of(np.zeros(0), np.zeros((0, MELS)), speaker)
    tokens, mel, speaker = (
        array(key, -1, *[MELS] * (part == "mel")) for part, key in zip(PARTS, _SAVED_PARTS, strict=True)
    )
    for part, values in zip(PARTS, (tokens, mel, speaker), strict=True):
        _check_part(config, values, part, owner)
    if (transcript := array("prompt_text", -1)).size and not are_codes(transcript, text_tokens):
        raise InputError(f"The prompt_text of {owner} has a token that this model lacks.")
    return Voice.of(tokens, mel, speaker, tuple(transcript.tolist()))
