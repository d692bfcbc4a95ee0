"""Qwen3-TTS 12Hz: a talker picks each frame's first code, a predictor picks the other 15, and a codec makes audio.

This file registers the port, so it imports no torch.
"""

from dataclasses import replace
from pathlib import Path

from npu_tts.config.ports import Port, Reader, Release
from npu_tts.platform.model_files import WEIGHT_FILES

_FILES = (
    *((name,) for name in ("config.json", "generation_config.json", "speech_tokenizer/config.json")),
    *((name, "tokenizer.json") for name in ("vocab.json", "merges.txt")),
    *(tuple(folder + name for name in WEIGHT_FILES) for folder in ("", "speech_tokenizer/")),
)
_TASKS = {"base": "Base", "voice_design": "VoiceDesign"}  # by config.json's name; any other is CustomVoice
_NEEDS = {"Base": "ref_audio", "VoiceDesign": "instruct"}


def _release(size: str, task: str, parameters: int) -> Release:
    sized = Release(f"Qwen/Qwen3-TTS-12Hz-{size}-{task}", parameters, 170_557_441, 57_344, 12.5, _FILES, task == "Base")
    return replace(
        sized, needs=_NEEDS.get(task), task_type=task if task in _NEEDS else None, stock_pipeline="qwen3_tts"
    )


# A test compares these sizes with the model's tensor lists.
_RELEASES = {
    (size, task): _release(size, task, parameters)
    for size, task, parameters in (
        ("0.6B", "CustomVoice", 905_788_672),
        ("0.6B", "Base", 914_643_008),
        ("1.7B", "CustomVoice", 1_916_676_352),
        ("1.7B", "Base", 1_928_677_440),
        ("1.7B", "VoiceDesign", 1_916_676_352),
    )
}


def _describes(read: Reader) -> Release | None:
    config = read("config.json") or {}
    if config.get("model_type") != "qwen3_tts" or config.get("tokenizer_type") != "qwen3_tts_tokenizer_12hz":
        return None
    task = _TASKS.get(str(config.get("tts_model_type")), "CustomVoice")
    return _RELEASES["0.6B" if config.get("tts_model_size") == "0b6" and task != "VoiceDesign" else "1.7B", task]


PORT = Port(
    name="qwen3_tts",
    title="Qwen3-TTS 12Hz",
    family="npu_tts.models.qwen3_tts.family:FAMILY",
    adapter="npu_tts.models.qwen3_tts.adapter:Qwen3Adapter",
    releases=tuple(_RELEASES.values()),
    describes=_describes,
    check_tensors="npu_tts.models.qwen3_tts.family:check_tensors",
    options={"lora": Path},
    architecture="Qwen3TTSTalkerForConditionalGeneration",
    sampling={"temperature": 0.9, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.05},
)
