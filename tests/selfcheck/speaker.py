"""Run under the dry run: loads a model once for each set of options, speaks, and saves what happened."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import npu_tts
from npu_tts.dryrun import counting
from npu_tts.engine.selfcheck import process

TEXTS = ["Hello.", "Good day."]
SETTINGS = {"seed": 3, "max_frames": 3}
SIZES = {"dtype": "float32", "batch_size": 1, "max_length": 256, "chunk_frames": 1}


def start(model, options):
    started = time.monotonic()
    with mock.patch.object(process, "Child", wraps=process.Child) as child, counting() as counts:
        try:
            loaded = npu_tts.load(model, **SIZES | options)
            audio = [speech.audio.tolist() for speech in loaded.speak_many(TEXTS, **SETTINGS)]
            outcome = {"audio": audio, "table": loaded.engine.describe(), "cold_start": loaded.engine.cold_start}
        except npu_tts.NpuTtsError as error:
            outcome = {"error": str(error)}
    return outcome | {"children": child.call_count, "counts": counts, "seconds": time.monotonic() - started}


if __name__ == "__main__":
    model, result, starts = sys.argv[1:]
    Path(result).write_text(json.dumps([start(model, options) for options in json.loads(starts)]))
