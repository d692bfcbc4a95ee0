"""Rules for each model's own settings: how long it may speak, how it streams, and what its stages must agree on."""

import math
import re
from itertools import accumulate

from npu_tts.config.document import shown
from npu_tts.config.findings import SHORTEST_CAP_SECONDS, Findings, error, note, warning
from npu_tts.config.sglang import models
from npu_tts.config.sglang.effective import RULES, SglangConfig, valid
from npu_tts.config.sglang.loader import REFUSED
from npu_tts.config.sglang.memory import FRACTION
from npu_tts.config.sglang.models import PROMPT_TOKENS, Model
from npu_tts.config.sglang.schema import COUNT, COUNTS

_FIRST = "initial_chunk_frames"
_HIGGS_CADENCE = ("stream_stride", "stream_followup_stride", _FIRST)
# By model: the frames of the first chunk, the key for the next, and its frames.
_CHUNKS = {
    models.HIGGS: (20, "stream_stride", 75),
    models.MOSS: (4, "stream_chunk_frames", 16),
    models.MOSS_LOCAL: (5, "stream_chunk_frames", 25),
    models.QWEN3: (8, "stream_followup_stride", 8),
}
_STEEPEST = 5  # a chunk may be this many times longer than all earlier chunks, as in upstream's own defaults


def request_limits(model: Model) -> str | None:
    """Describe the limits that end a long speech early and that no key of the file can change."""
    if model is models.DOTS or model.seconds(model.request_frames) >= SHORTEST_CAP_SECONDS:
        return None
    return (
        f"A request that sends no max_new_tokens of its own stops at {model.request_frames:,} frames "
        f"({model.seconds(model.request_frames):.0f} s). Prompt and speech share a context of {model.context:,} tokens "
        f"({model.seconds(model.context):.0f} s). No key of the file changes either."
    )


def batches(model_name: str) -> bool:
    """Whether a dots.tts checkpoint is a MeanFlow one, by its name."""
    return re.search(r"dots\.tts-mf", model_name, re.IGNORECASE) is not None


@RULES("https://github.com/HaujetZhao/Qwen3-TTS-GGUF/issues/24; each codec's own hop")
def frame_cap(cfg: SglangConfig) -> Findings:
    model, key, frames = cfg.model, cfg.model.cap_key, cfg.frame_cap
    if key is None or frames is None:
        return
    if model.seconds(frames) < SHORTEST_CAP_SECONDS:
        message = (
            f"{key} is {frames:,}{'' if cfg.wrote(model.engine, 'factory', key) else ' by default'}, which cuts "
            f"speech off at {model.seconds(frames):.0f} seconds ({model.frame_rate:.3g} frames a second)."
        )
        least = math.ceil(SHORTEST_CAP_SECONDS * model.frame_rate)
        yield warning(cfg.factory, key, message, f"Set it to {least:,} or more under {model.engine}.factory.")
    elif model is models.DOTS and frames >= model.context:
        message = f"{key} is {frames:,}, but shares {model.context:,} tokens with the text, so requests are refused."
        yield error(cfg.factory, key, message, f"Lower it to {model.context - PROMPT_TOKENS:,} or less.")


@RULES("sglang_omni/models/*/request_builders.py; scheduling/omni_scheduler.py, request_kv_capacity_error")
def request_length(cfg: SglangConfig) -> Findings:
    if limits := request_limits(cfg.model):
        most = cfg.model.context - PROMPT_TOKENS
        fix = f"Send max_new_tokens with long requests, up to about {most:,}, and split longer texts."
        yield note(cfg.factory, "max_new_tokens", limits, fix)


@RULES("sglang_omni/scheduling/engine_factory.py; models/*/engine_builder.py")
def unsupported_setting(cfg: SglangConfig) -> Findings:
    model, engine = cfg.model, cfg.engine
    if "context_length" in engine and model not in (models.MOSS, models.MOSS_LOCAL):
        message = f"{model.name}'s context_length is fixed at {model.context:,} and cannot be set, {REFUSED}."
        yield error(engine, "context_length", message, "Remove it.")
    if engine.get("enable_torch_compile") and model in (models.QWEN3, models.DOTS):
        message = f"{model.name} has no enable_torch_compile, {REFUSED}."
        yield error(engine, "enable_torch_compile", message, "Remove it.")
    if model is models.MOSS_LOCAL and (cfg.engine_stage[FRACTION] or 1) < 0.1:
        yield error(cfg.engine_stage, FRACTION, f"The engine's {FRACTION} is under 0.1, {REFUSED}.", "Raise it.")
    flow = re.search(r"dots\.tts-(soar|base)", cfg.model_name, re.IGNORECASE)
    if model is models.DOTS and flow and cfg.streams > 1:
        message = f"max_running_requests is {cfg.streams}, and only dots.tts-mf can batch, so the start fails."
        yield error(engine, "max_running_requests", message, "Set it to 1 under latent_engine.engine.")


@RULES("sglang_omni/models/dots_tts/config.py and higgs_tts/config.py")
def stages_disagree(cfg: SglangConfig) -> Findings:
    vocoder, first = cfg.stages["vocoder"]["factory"], cfg.stages["preprocessing"]["factory"]
    pairs = []  # a key that follows another, where that one belongs, and its value
    if cfg.model is models.HIGGS:
        pairs = [(cfg.factory, key, "the vocoder", vocoder.get(key)) for key in _HIGGS_CADENCE]
    elif cfg.model is models.DOTS:
        pairs = [
            (first, "num_steps", "latent_engine", cfg.factory.get("num_steps", 4)),
            (first, "max_generate_length", "latent_engine", cfg.frame_cap),
            (vocoder, "stream_slots", "latent_engine's max_running_requests", cfg.streams),
        ]
    for section, key, owner, value in pairs:
        if section.get(key) not in (None, value):
            message = f"{key} is {shown(section[key])} here and must follow {owner}, {REFUSED}."
            yield error(section, key, message, f"Remove it here, and set it through {owner}.")


@RULES("sglang_omni/models/qwen3_tts/streaming_vocoder.py")
def bad_ramp(cfg: SglangConfig) -> Findings:
    vocoder, key = cfg.stages["vocoder"]["factory"], "stream_chunk_ramp"
    if cfg.model is not models.QWEN3 or not (ramp := valid(vocoder, key, COUNTS)):
        return
    for other in _FIRST, "stream_initial_followup_stride":
        if vocoder.get(other) is not None:
            yield error(vocoder, key, f"{key} and {other} are both set, {REFUSED}.", f"Remove {other}.")
    if ramp[0] > valid(vocoder, "stream_stride", COUNT, 16):
        yield error(vocoder, key, f"{key} starts above stream_stride, {REFUSED}.", "Start it lower.")


@RULES("https://github.com/vllm-project/vllm-omni/issues/4913")
def chunk_gap(cfg: SglangConfig) -> Findings:
    if cfg.model not in _CHUNKS:
        return
    vocoder, (first, steady_key, steady) = cfg.stages["vocoder"]["factory"], _CHUNKS[cfg.model]
    steady = valid(vocoder, steady_key, COUNT, steady)
    chunks, key = [valid(vocoder, _FIRST, COUNT, first), steady], _FIRST if _FIRST in vocoder else steady_key
    if cfg.model is models.QWEN3:
        second = valid(vocoder, "stream_initial_followup_stride", COUNT)
        if ramp := valid(vocoder, "stream_chunk_ramp", COUNTS):
            chunks, key = [*ramp, steady], "stream_chunk_ramp"
        else:
            chunks = [chunks[0], second or min(8, steady), steady] if second or _FIRST in vocoder else [1, 2, 4, steady]
    for played, chunk in zip(accumulate(chunks), chunks[1:], strict=False):
        if chunk > _STEEPEST * played and vocoder.get(_FIRST) != 0:
            message = (
                f"With {key}, a chunk of {chunk} frames follows {cfg.model.seconds(played):.2f} seconds of speech. "
                f"Playback has a gap there unless the RTF is under {played / chunk:.2f}."
            )
            yield warning(vocoder, key, message, "Make the early chunks longer, or the later ones shorter.")
            return


@RULES("sglang_omni/models/zonos2/config.py")
def batched_vocoder(cfg: SglangConfig) -> Findings:
    vocoder = cfg.stages["vocoder"]["factory"]
    if cfg.model is models.ZONOS2 and vocoder.get("dac_batch"):
        message = "dac_batch pads the shorter clips of a batch, and the padding corrupts their audio."
        yield error(vocoder, "dac_batch", message, "Remove it.")
