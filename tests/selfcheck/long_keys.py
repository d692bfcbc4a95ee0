"""Run under the dry run: faults that show only at late positions, each tried in this one process."""

import gc
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from npu_tts import ops
from npu_tts.dryrun import counting, faults, injection
from npu_tts.engine.device import open_target, with_defaults
from npu_tts.engine.selfcheck.journal import Disagreement, Journal
from npu_tts.engine.selfcheck.trials import TrialPolicy
from npu_tts.engine.spec import EngineSpec
from npu_tts.graph import Buckets
from npu_tts.layers.kv_cache import PagedCache
from npu_tts.layers.transformer import StackShape
from npu_tts.models.families import port_of
from npu_tts.ops.policy import FastPathPolicy
from npu_tts.options import Options

MASK = "attention:npu_fused_infer_attention_score"


def examined(model, barred=()):
    """The path that failed and how, or None."""
    options = with_defaults(Options(batch_size=1, max_length=768, chunk_frames=1))
    spec = EngineSpec(port_of(Path(model)).family, Path(model), options)
    with tempfile.NamedTemporaryFile() as file:
        journal = Journal(Path(file.name))
        try:
            TrialPolicy(FastPathPolicy(dict.fromkeys(barred, "failed")), journal).examine(spec)
        except Disagreement as error:
            return f"{journal.entry.path} {error}"


def with_fault(fault, *args):
    with mock.patch.object(injection, "_faults", [faults.parse(fault)]):
        return examined(*args)


def with_graphs_that_stop_at_512(model, tokens):
    """No operator is at fault: only a whole step's graph is, and only when it is replayed at a late position."""
    view = PagedCache.view

    def cut(cache, slots, positions, length):
        made = view(cache, slots, positions, length)
        if torch.npu.is_current_stream_capturing() and positions.shape[1] == tokens:
            made.hidden[..., 512:].fill_(True)
        return made

    with mock.patch.object(PagedCache, "view", cut):
        return examined(model)


def kernels_of_four_layers(barred):
    target = open_target(Options(), FastPathPolicy(dict.fromkeys(barred, "failed")))
    cache = PagedCache(target, StackShape(4, 64, 64, 4, 2, 64, 1e-6, 1e4), Buckets.plan(1, 256, 1, 0))
    attend = target.choose(ops.ATTENTION, "", tokens=1, heads=4, kv_heads=2, head_dim=64, paged=True)
    q, view = target.zeros(1, 1, 4, 64), cache.view(*map(target.put, (torch.tensor([0]), torch.tensor([[9]]))), 256)
    with counting() as counts:
        for layer in cache.layers:
            attend(q, *layer, view)
    return counts["device_kernels"]


def refusal(shift):
    q, kv = (torch.zeros(1, tokens, 128, dtype=torch.bfloat16).npu() for tokens in (1, 32))
    try:
        torch.ops.npu.npu_fused_infer_attention_score(q, kv, kv, pse_shift=shift.npu(), num_heads=2)
    except RuntimeError as error:
        return str(error)


if __name__ == "__main__":
    model, result, *chosen = sys.argv[1:]
    shift = torch.zeros(1, 2, 1, 32, dtype=torch.bfloat16)
    bad_shifts = shift[:, :1], shift[..., :16], shift.half(), shift - torch.inf
    gc.freeze()  # as the self-check's child does
    found = {
        "decode": lambda: with_fault("drop:attention.decode@512", model),
        "prefill": lambda: with_fault("drop:attention.prefill@767", model),
        "pse_shift": lambda: with_fault("leak:attention.mask@512", model, [MASK]),
        "replay": lambda: with_graphs_that_stop_at_512(model, 1),
        "prefill replay": lambda: with_graphs_that_stop_at_512(model, 128),
        "kernels": lambda: [kernels_of_four_layers(barred) for barred in ([], [MASK], ["attention"])],
        "refusals": lambda: [refusal(each) for each in (shift, *bad_shifts)],
    }
    Path(result).write_text(json.dumps({name: found[name]() for name in chosen}))
