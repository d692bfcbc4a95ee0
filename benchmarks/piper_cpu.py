"""Compares npu-tts with piper-tts on onnxruntime, on the CPU, over whole sentences.

The other models are timed by the difference of two lengths. Here that would hide our cost at each sentence's start.
"""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.sentences import SENTENCES
from benchmarks.tables import markdown
from npu_tts.bench.traces import Json
from npu_tts.platform.host import hide_unusable_torch_npu
from npu_tts.platform.model_files import read_json
from npu_tts.tracing import facts

VOICES = tuple(
    f"rhasspy/piper-voices:{name}" for name in ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
)
TARGET = 1.5  # times onnxruntime's time, at most
_TEXTS = SENTENCES[:4]

Speak = Callable[[str], np.ndarray]


def piper_tts(file: Path, threads: int, **scales: float) -> Speak:
    """piper-tts with its defaults, except for the threads and its scaling of each sentence to full volume."""
    import onnxruntime
    from piper import PiperConfig, PiperVoice, SynthesisConfig

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])
    voice = PiperVoice(session, PiperConfig.from_dict(read_json(file.with_name(f"{file.name}.json"))))
    settings = SynthesisConfig(normalize_audio=False, **scales)
    return lambda text: np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, settings)])


def _compare(name: str, rounds: int, threads: int) -> Json:
    """With no noise in the durations both make the same samples, which is checked. They take turns by sentence."""
    import npu_tts
    from npu_tts.models.checkpoint import locate

    model = npu_tts.load(file := locate(name), device="cpu", batch_size=1)
    contenders: dict[str, Speak] = {
        "onnxruntime": piper_tts(file, threads, noise_w_scale=0),
        "ours": lambda text: model.speak(text, noise_w=0).audio,
    }
    record: dict[str, Any] = {name: [0.0] * (rounds + 1) for name in contenders}
    for number in range(rounds + 1):
        samples = dict.fromkeys(contenders, 0)
        for text in _TEXTS:
            for contender, speak in contenders.items():
                started = time.perf_counter()
                samples[contender] += len(speak(text))
                record[contender][number] += time.perf_counter() - started
        if samples["ours"] != samples["onnxruntime"]:
            raise npu_tts.NpuTtsError(f"The contenders made different numbers of samples for {name}: {samples}.")
    seconds = samples["ours"] / model.sample_rate
    return {contender: [each / seconds for each in times[1:]] for contender, times in record.items()}


def measure(rounds: int, threads: int) -> Json:
    """Each voice's RTF in each round, by contender. A first round is not counted."""
    hide_unusable_torch_npu()
    import torch

    torch.set_num_threads(threads)
    voices = {name.partition(":")[2]: _compare(name, rounds, threads) for name in VOICES}
    return {"versions": facts.versions("piper-tts", "onnxruntime"), "voices": voices}


def render(result: Json) -> str:
    def cell(rtfs: list[float]) -> str:
        return f"{median(rtfs):.3f} ({min(rtfs):.3f} to {max(rtfs):.3f})"

    rows = []
    for voice, record in result["piper"]["voices"].items():
        ratio = median(record["ours"]) / median(record["onnxruntime"])
        verdict = f"{TARGET}: {'met' if ratio <= TARGET else '**missed**'}"
        rows.append((voice, cell(record["onnxruntime"]), cell(record["ours"]), f"**{ratio:.2f}**", verdict))
    versions, host = result["piper"]["versions"], result["host"]
    conditions = (
        f"Median and range of {len(record['ours'])} rounds of {len(_TEXTS)} sentences on {host['processor']}, "
        f"{result['threads']} of {host['cores']} cores each, torch {versions['torch']}, "
        f"onnxruntime {versions['onnxruntime']}."
    )
    headings = "CPU, RTF", "piper-tts on onnxruntime", "npu-tts", "Our time over theirs", "Target"
    return f"{markdown(headings, rows)}\n{conditions}"
