import pytest
import torch

import npu_tts
from npu_tts import Graphed, GraphPool, stage
from npu_tts.dryrun import counting
from npu_tts.platform.host import in_dry_run

pytestmark = [pytest.mark.device, pytest.mark.skipif(not in_dry_run(), reason="counts replays, so needs the dry run")]


def three_stages(x):
    x = x + 1
    with stage("first"):
        y = x * 2
        with stage("inner"):
            y = y + x
    with stage("first"):
        y = y - 1
    with stage("second"):
        z = y * y
    with stage("first"):
        z = z + x
    return z + 1


@pytest.mark.parametrize(("stage_graphs", "graphs"), [(False, 1), (True, 3)])
def test_a_function_is_cut_where_its_outermost_stage_changes(target, stage_graphs, graphs):
    pool = GraphPool(target.device, stage_graphs=stage_graphs)
    graphed = Graphed(three_stages, [(torch.zeros(n),) for n in (2, 1)], pool=pool)
    assert pool.grants[0].graphs == 2 * graphs
    for x in (torch.tensor([1.0, 2]), torch.tensor([5.0]), torch.tensor([-3.0, 0])):
        with counting() as counts:
            assert graphed.fetch(x).tolist() == three_stages(x).tolist()
        assert counts["replays"] == graphs


@pytest.mark.parametrize(("name", "parts"), [("customvoice", 3), ("voxcpm2", 4)])
def test_the_split_adds_replays_and_changes_nothing_else(checkpoint, name, parts):
    results = []
    for split in (False, True):
        model = npu_tts.load(checkpoint(name), batch_size=1, max_length=256, chunk_frames=1, stage_graphs=split)
        with counting() as counts:
            results.append((model.speak("Hello", seed=1, max_frames=3).audio, counts))
    (whole, before), (split, after) = results
    assert whole.std() > 0.02
    assert (whole == split).all()
    assert model.engine.pool.grants[0].graphs == parts
    if all(grant.graphs for grant in model.engine.pool.grants):  # 310P runs out of graphs
        assert after["replays"] - before["replays"] == 3 * (parts - 1)
        assert (after["device_kernels"], after["syncs"]) == (before["device_kernels"], before["syncs"])
