"""Spark-TTS: a Qwen2.5 language model picks BiCodec's tokens, 32 for the voice and then 50 a second for the speech.

This file registers the port, so it imports no torch. docs/porting.md explains the other files.
"""

from dataclasses import replace
from pathlib import Path

from npu_tts.config.ports import Port, Reader, Release
from npu_tts.models.spark_tts import layout

BASE = Release(layout.RELEASE, 506_634_112, 156_354_601, 6_144, 50.0, clones=True)
TUNED = replace(BASE, hub_id="Sunbird/spark-tts-salt")
_OWN_TOKEN = "<|bicodec_semantic_0|>"
_TOKEN_LISTS = (
    ("added_tokens.json", None),
    ("tokenizer.json", "added_tokens"),
    ("tokenizer_config.json", "added_tokens_decoder"),
)


def _describes(read: Reader) -> Release | None:
    """A fine-tune has only the language model, so only its tokenizer distinguishes it from any other Qwen2."""
    for release, folder in ((TUNED, ""), (BASE, "LLM/")):
        if (read(f"{folder}config.json") or {}).get("model_type") == "qwen2":
            for name, key in _TOKEN_LISTS:
                listing = read(folder + name) or {}
                if _OWN_TOKEN in str(listing.get(key, "") if key else listing):
                    return release
    return None


PORT = Port(
    name="spark_tts",
    title="Spark-TTS",
    family="npu_tts.models.spark_tts.family:FAMILY",
    releases=(BASE, TUNED),
    describes=_describes,
    more_files=layout.files_of,
    check_tensors="npu_tts.models.spark_tts.family:check_tensors",
    options={"lora": Path},
    config_folder="LLM",
    sampling={"temperature": 0.8, "top_k": 50, "top_p": 0.95},
)
