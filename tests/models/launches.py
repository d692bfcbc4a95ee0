"""Loads each deep checkpoint once, and prints all its counts as JSON. Run it under the dry run.

Usage: python -m tests.models.launches CLIP JOBS. JOBS is a JSON list of the keywords of `count`.
"""

import importlib
import json
import sys

import npu_tts
from npu_tts.dryrun import counting
from tests.budget import per_frame, per_frame_from_chunks


def first_audio(model, **settings):
    with counting() as added:
        chunks = model.stream("Hello there", **settings)
        next(chunks)
    chunks.close()
    assert not added["graphs"], "a graph was captured after start-up"
    return [added[key] for key in ("host_launches", "replays", "syncs", "device_kernels")]


def frame_cost(model, batch, voice):
    """Spark-TTS, the only model with a `voice` here, takes 101 steps to start.

    So two requests are quicker than three.
    """

    def speak(frames):
        texts = [f"This is line {number}." for number in range(batch)]
        with counting() as added:
            speeches = model.speak_many(texts, voice=voice, seed=1, max_frames=frames)
        assert [len(speech.audio) for speech in speeches] == [frames * model.engine.frame_samples] * batch
        return added

    if voice:
        return per_frame(speak(4), speak(104))
    speak(1)  # the first request after a clip also loads the blank vocoder state
    return per_frame_from_chunks(*map(speak, (4, 8, 12)))


def count(clip, folder, batches=(), clips=(), voice=None, max_length=256, triton=True):
    """Count a frame at each of `batches`, and the first audio of a request for each of `clips`: with one or without."""
    model = npu_tts.load(folder, batch_size=max(batches, default=1), max_length=max_length, triton=triton)
    assert "(910B), bfloat16" in model.engine.describe()
    return {
        "first audio": [first_audio(model, **{"ref_audio": clip, "ref_text": "Words"} if one else {}) for one in clips],
        "frame": {batch: frame_cost(model, batch, voice) for batch in batches},
        "frame seconds": model.engine.frame_samples / model.sample_rate,
    }


def skip_values():
    """Each call is still checked and counted. No count depends on a value, and those take most of the time."""
    importlib.import_module("torch_npu")
    importlib.import_module("npu_tts.dryrun.capture").issue = lambda step: None


if __name__ == "__main__":
    skip_values()
    print(json.dumps([count(sys.argv[1], **job) for job in json.loads(sys.argv[2])]))
