"""Spark-TTS: a Qwen2.5 language model picks BiCodec's tokens, 32 for the voice and then 50 a second for the speech.

This file is its registration, so it imports no torch. docs/porting.md walks through the rest.
"""

from dataclasses import replace

from npu_tts.config.ports import Port, Reader, Release

_LANGUAGE_FILES = (
    ("LLM/config.json", "config.json"),
    ("LLM/tokenizer.json", "tokenizer.json"),
    ("LLM/model.safetensors", "model.safetensors", "model.safetensors.index.json"),
)
_CODEC_FILES = ("config.yaml",), ("BiCodec/config.yaml",), ("BiCodec/model.safetensors",)
BASE = Release("SparkAudio/Spark-TTS-0.5B", 506_634_112, 156_354_601, 6_144, 50.0, _LANGUAGE_FILES + _CODEC_FILES, True)
TUNED = replace(BASE, hub_id="Sunbird/spark-tts-salt", files=tuple(names[1:] for names in _LANGUAGE_FILES))
_TELLING = "<|bicodec_semantic_0|>"


def _describes(read: Reader) -> Release | None:
    """A fine-tune is the language model alone. Only its tokenizer tells it from any other Qwen2."""
    for release, folder in ((BASE, "LLM/"), (TUNED, "")):
        if (read(f"{folder}config.json") or {}).get("model_type") == "qwen2":
            added = read(f"{folder}added_tokens.json") or (read(f"{folder}tokenizer.json") or {}).get("added_tokens")
            if _TELLING in str(added):
                return release
    return None


PORT = Port(
    name="spark_tts",
    title="Spark-TTS",
    family="npu_tts.models.spark_tts.family:FAMILY",
    releases=(BASE, TUNED),
    describes=_describes,
    config_folder="LLM",
    sampling={"temperature": 0.8, "top_k": 50, "top_p": 0.95},
)
