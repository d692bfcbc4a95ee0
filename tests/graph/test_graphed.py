import gc

import pytest
import torch

from npu_tts import Graphed, GraphPool, InputError, NpuTtsError
from npu_tts.dryrun import counting
from npu_tts.platform.host import in_dry_run

pytestmark = pytest.mark.device


def test_outputs_are_safe_to_keep_across_buckets_and_functions(target):
    pool = GraphPool(target.device)
    examples = [(torch.zeros(n, device=target.device),) for n in (4, 2)]
    double = Graphed(lambda x: {"y": (x + 1) * 2 - 2}, examples, pool=pool)
    negate = Graphed(lambda x: -(x + 1) + 1, examples, pool=pool)
    x = torch.arange(4.0).to(target.device)
    kept = [double(x)["y"], negate(x), double(x[2:])["y"], double(x + 10)["y"], negate.fetch(x + 1)]
    assert [y.tolist() for y in kept] == [[0, 2, 4, 6], [0, -1, -2, -3], [4, 6], [20, 22, 24, 26], [-1, -2, -3, -4]]
    assert kept[-1].is_cpu


def test_host_tensors_and_constants_are_arguments(target):
    def pick(values, index, scale):
        assert values.device.type == index.device.type == target.device.type
        return values.index_select(0, index) * scale

    examples = [(torch.zeros(3), torch.tensor([0]), scale) for scale in (2, 10)]
    graphed = Graphed(pick, examples, pool=GraphPool(target.device))
    assert [graphed(torch.tensor([1.0, 2, 3]), torch.tensor([i]), s).item() for i, s in ((2, 2), (1, 10))] == [6, 20]


def test_nothing_is_captured_after_start_up(target):
    calls = []
    graphed = Graphed(lambda x: calls.append(1) or x + 1, [(torch.zeros(2, device=target.device),)])
    at_start = len(calls)
    assert at_start == (0 if target.device.type == "cpu" else 2), "a warm-up and a capture"
    graphed(torch.zeros(2, device=target.device))
    assert len(calls) - at_start == (target.device.type == "cpu")
    with pytest.raises(InputError, match="was not captured for"):
        graphed(torch.zeros(3, device=target.device))


def test_past_the_limit_a_function_is_eager_and_says_so(target):
    if target.device.type == "cpu":
        pytest.skip("a CPU has no graphs")
    pool = GraphPool(target.device, limit=3)
    examples = [(torch.zeros(n),) for n in (1, 2)]
    Graphed(torch.sin, examples, pool=pool)
    assert Graphed(torch.cos, examples, pool=pool)(torch.zeros(2)).tolist() == [1, 1]
    assert [(grant.name, grant.graphs) for grant in pool.grants] == [("sin", 2), ("cos", 0)]
    assert "1 are left" in pool.grants[1].reason


@pytest.mark.skipif(not in_dry_run(), reason="needs the dry run")
def test_a_call_is_one_upload_and_one_replay(target):
    example = (torch.ones(3), torch.ones(5, dtype=torch.long))
    graphed = Graphed(lambda a, b: a.sum() * b, [example], pool=GraphPool(target.device))
    with counting() as counts:
        assert graphed.fetch(*example).tolist() == [3] * 5
    assert (counts["host_launches"], counts["replays"], counts["syncs"]) == (3, 1, 1)


@pytest.mark.skipif(not in_dry_run(), reason="needs the dry run")
def test_the_task_queue_setting_that_breaks_capture_is_named(target, monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(NpuTtsError, match="TASK_QUEUE_ENABLE=2"):
        Graphed(torch.sin, [(torch.zeros(1, device=target.device),)])


@pytest.mark.parametrize("inference", [False, True])
def test_a_program_can_make_its_own_captures_before_and_after_ours(target, inference):
    if target.device.type == "cpu":
        pytest.skip("a CPU has no graphs")
    api, x = torch.get_device_module(target.device), torch.ones(2, device=target.device)

    def own_capture():
        graph = api.NPUGraph() if target.device.type == "npu" else api.CUDAGraph()
        with torch.inference_mode(inference):
            with api.graph(graph):
                y = x + x
            graph.replay()
        return graph, y.tolist()

    gc.collect()
    first = own_capture() if inference else None
    ours = Graphed(lambda x: x * 3, [(x,)])
    assert (own_capture()[1], ours(x).tolist()) == ([2, 2], [3, 3])
    del first
