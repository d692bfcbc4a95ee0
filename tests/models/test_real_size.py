"""Checkpoints of the real size: their memory, their contracts, and their audio against the reference implementations.

Each is written once, and deleted before the next. `make test-all` runs these tests alone, for their memory.
"""

import os
import shutil

import pytest
import torch

from tests.budget import KERNELS
from tests.models.test_memory import MEASURE, measured
from tests.support import NPU_TTS, ROOT, assert_same_audio, dry_run, python_path, read_wav, run

pytestmark = pytest.mark.slow

ONE_SLOT = "batch_size=1", "max_length=256", "frames=2"  # the smallest KV cache, and so the tightest budget


def check_memory(name, folder, scratch):
    """The allocator does not depend on values. So only the run that also checks the contracts computes them."""
    no_values = {"env": os.environ | {"PYTHONPATH": python_path(ROOT / "benchmarks/values_off")}, "cwd": ROOT}
    one_slot, report = dry_run(scratch, *MEASURE, folder, *ONE_SLOT, cwd=ROOT)
    assert report["cpu_fallbacks"] == 0 and not measured(one_slot)["unfused"]
    runs = {
        "910B3": dry_run(scratch, *MEASURE, folder, **no_values)[0],
        "910B3, one slot": one_slot,
        "910B3, one slot, int8": dry_run(scratch, *MEASURE, folder, *ONE_SLOT, "int8=true", **no_values)[0],
        "CPU, one slot": run(*MEASURE, folder, *ONE_SLOT, 'device="cpu"', 'dtype="bfloat16"', cwd=ROOT, fork=False),
    }
    for title, memory in zip(runs, map(measured, runs.values()), strict=True):
        ratio = memory["peak"] / (memory["weights"] + memory["kv"])
        mib = {key: memory[key] >> 20 for key in ("weights", "kv", "peak")}
        print(f"{name}, {title}: {mib} MiB, {ratio:.3f}; {memory['per_frame'] / 1e9:.2f} GB read for a frame")
        assert (0.8 if "int8" in title else 1) <= ratio <= 1.25


def check_qwen3_tts(name, folder, scratch, clip):
    from qwen_tts import Qwen3TTSModel

    out, cloning = scratch / "out.wav", name == "base"
    flags = ("--ref-audio", clip, "--ref-text", "Words") if cloning else ("--instruct", "Calm", "--voice", "ryan")
    speak = *NPU_TTS, "speak", folder, "Hello", *flags, "--greedy", "--max-frames", 5, "--max-length", 256, "-o", out
    for chip in ("910B3", "310P") if cloning else ("310P",):  # `check_memory` runs the other checkpoint on 910B3
        done, report = dry_run(scratch, *speak, chip=chip)
        assert report["cpu_fallbacks"] == 0
        assert chip == "310P" or "reference" not in done.stderr.partition("Dry run for")[0]
        assert read_wav(out).std() > 0.02
    run(*speak, "--device", "cpu")
    theirs = Qwen3TTSModel.from_pretrained(folder, dtype=torch.float32)
    settings = {"do_sample": False, "subtalker_dosample": False, "max_new_tokens": 6}
    if cloning:
        (audio,), _ = theirs.generate_voice_clone("Hello", ref_audio=str(clip), ref_text="Words", **settings)
    else:
        (audio,), _ = theirs.generate_custom_voice("Hello", "ryan", instruct="Calm", **settings)
    assert_same_audio(read_wav(out), audio[len(audio) % 1920 :], 2e-3)


def check_voxcpm(folder, scratch):
    from tests.models.voxcpm.test_parity import reference, their_audio

    flags = "--seed", 1, "--max-frames", 3, "--max-length", 256, "--device", "cpu"
    run(*NPU_TTS, "speak", folder, "Hello", *flags, "-o", scratch / "out.wav")
    theirs = their_audio(folder, "Hello", 1, max_len=3)
    reference.cache_clear()
    assert_same_audio(read_wav(scratch / "out.wav"), theirs, 2e-3)


@pytest.mark.parametrize("name", [*KERNELS, "base"])
def test_real_size(tmp_path, clip, name):
    folder = tmp_path / "model"
    try:
        run(*NPU_TTS, "make-checkpoint", name if "vox" in name else f"qwen-{name}", folder, "--size", "real")
        if name in KERNELS:
            check_memory(name, folder, tmp_path)
        if "vox" in name:
            check_voxcpm(folder, tmp_path)
        elif name != "customvoice":  # base has the same sizes
            check_qwen3_tts(name, folder, tmp_path, clip)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
