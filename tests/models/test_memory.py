"""Peak memory against the weights plus the KV cache, as `tests/models/memory.py` measures it."""

import json
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import npu_tts
from npu_tts.layers.kv_cache import PagedCache
from npu_tts.models import step_graphs
from npu_tts.models.checkpoint import Weights
from tests.models.memory import resident
from tests.support import ROOT, assert_same_audio, dry_run, run

MEASURE = sys.executable, "-m", "tests.models.memory"


def measured(done):
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("file", ["model.safetensors", "model.bin"])
def test_what_has_been_read_of_a_file_does_not_stay_in_memory(tmp_path, file):
    tensors = {str(i): torch.full((1 << 20,), float(i)) for i in range(48)}
    (save_file if file.endswith("safetensors") else torch.save)(tensors, tmp_path / file)
    read, before = Weights(tmp_path / file, dict.fromkeys(tensors, (1 << 20,))), resident("RssFile")
    for name in tensors:
        assert read(name).max() == int(name)
        assert resident("RssFile") - before < 64 << 20, "a third of the file"


@pytest.mark.parametrize("name", ["customvoice", "voxcpm2"])
@pytest.mark.heavy
def test_a_vocoder_that_takes_a_batch_in_turns_makes_the_same_audio(checkpoint, monkeypatch, name):
    texts, runs = ["One", "Number two", "Three, the last"], []
    for samples in (1 << 30, 1):
        monkeypatch.setattr(step_graphs, "_FEWEST_SAMPLES", samples)
        model = npu_tts.load(checkpoint(name), device="cpu", batch_size=3, max_length=256, chunk_frames=2)
        runs.append(np.concatenate([speech.audio for speech in model.speak_many(texts, seed=1, max_frames=4)]))
    assert_same_audio(*runs)


@pytest.mark.dryrun
@pytest.mark.parametrize("name", ["customvoice", "voxcpm2"])
@pytest.mark.slow
def test_the_device_takes_nothing_more_over_a_long_speech(checkpoint, tmp_path, name):
    """It crosses from one KV bucket into the next."""
    options = "frames=300", "batch_size=1", "max_length=512"
    memory = measured(dry_run(tmp_path, *MEASURE, checkpoint(name, frames=0), *options, cwd=ROOT)[0])
    assert len(memory["trace"]) > 300 // 8
    assert len(set(memory["trace"])) == 1
    assert memory["peak"] == memory["loaded"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["customvoice", "voxcpm-0.5b"])
def test_the_host_takes_only_the_kv_cache_over_a_long_speech(checkpoint, name):
    """The CPU's cache is given its pages as they are first written."""
    options = "frames=2000", "batch_size=1", "max_length=2048", 'device="cpu"'
    memory = measured(run(*MEASURE, checkpoint(name, frames=0), *options, cwd=ROOT, fork=False))
    assert len(memory["trace"]) > 2000 // 8
    assert max(memory["trace"]) - memory["trace"][10] < memory["kv"] + (8 << 20)


@pytest.mark.heavy
def test_attention_reads_the_smallest_kv_bucket_that_holds_the_speech(on_cpu, monkeypatch):
    model, view, seen = on_cpu(batch_size=1, max_length=1024), PagedCache.view, []

    def watched(self, slots, positions, length):
        if positions.shape[1] == 1:
            seen.append((positions.item(), length))
        return view(self, slots, positions, length)

    monkeypatch.setattr(PagedCache, "view", watched)
    model.speak("abcdefgh" * 30, seed=5, max_frames=16)
    assert {(position < 256, length) for position, length in seen} == {(True, 256), (False, 512)}
