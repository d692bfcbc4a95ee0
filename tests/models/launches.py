"""Loads each deep checkpoint once, and prints all its counts as JSON. Run it under the dry run.

Usage: python -m tests.models.launches CLIP JOBS. JOBS is a JSON list of the keywords of `count`.
"""

import json
import sys

import npu_tts
from npu_tts.dryrun import counting
from tests.budget import per_frame

# As the manual's 60 and 160, these are 100 frames apart and end in chunks of 4 and 8. They take half the time.
FRAMES = (4, 104)


def first_audio(model, **settings):
    with counting() as added:
        chunks = model.stream("Hello there", **settings)
        next(chunks)
    chunks.close()
    assert not added["graphs"], "a graph was captured after start-up"
    return [added[key] for key in ("host_launches", "replays", "syncs", "device_kernels")]


def frame_cost(model, batch, **settings):
    texts, counts = [f"This is line {number}." for number in range(batch)], []
    for frames in FRAMES:
        with counting() as added:
            speeches = model.speak_many(texts, seed=1, max_frames=frames, **settings)
        assert [len(speech.audio) for speech in speeches] == [frames * model.engine.frame_samples] * batch
        counts.append(added)
    return per_frame(*counts)


def count(clip, folder, batches=(), clips=(), voice=None, max_length=256, triton=True):
    """Count a frame at each of `batches`, and the first audio of a request for each of `clips`: with one or without."""
    model = npu_tts.load(folder, batch_size=max(batches, default=1), max_length=max_length, triton=triton)
    assert "(910B), bfloat16" in model.engine.describe()
    return {
        "first audio": [first_audio(model, **{"ref_audio": clip, "ref_text": "Words"} if one else {}) for one in clips],
        "frame": {batch: frame_cost(model, batch, voice=voice) for batch in batches},
        "frame seconds": model.engine.frame_samples / model.sample_rate,
    }


if __name__ == "__main__":
    print(json.dumps([count(sys.argv[1], **job) for job in json.loads(sys.argv[2])]))
