"""Prints the launches and waits for a frame of every stream, while sentences of 2 to 6 s come and go.

Run it under the dry run. Usage: python -m tests.models.traffic FOLDER STREAMS...
"""

import itertools
import json
import random
import sys
from dataclasses import replace

import npu_tts
from npu_tts.dryrun import counting


def cost(model, streams):
    engine, chance, (prompt,) = model.engine, random.Random(0), model.plan("Hello there").prompts

    def sentence(frames):
        return engine.submit(replace(prompt, fixed_frames=frames), first_chunk=1)

    def run(sentences):
        """Returns the frames of audio that were made until so many had ended."""
        made, ended = -sum(job.frames for job in jobs), itertools.count()
        while True:
            engine.step()
            for index in [index for index, job in enumerate(jobs) if job.finish]:
                assert jobs[index].finish == "stop"
                made, jobs[index] = made + jobs[index].frames, sentence(chance.randint(25, 75))
                if next(ended) == sentences:
                    return made + sum(job.frames for job in jobs)

    jobs = [sentence(chance.randint(1, 50)) for _ in range(streams)]
    run(streams // 2)
    with counting() as counts:
        frames = run(2 * streams) / streams
    engine.cancel(*jobs)
    return {key: round(counts[key] / frames, 2) for key in ("host_launches", "syncs")}


if __name__ == "__main__":
    loaded = npu_tts.load(sys.argv[1], batch_size=256, max_length=256)
    print(json.dumps([cost(loaded, int(streams)) for streams in sys.argv[2:]]))
