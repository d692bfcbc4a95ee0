"""The stand-in from inside: its counts, its replay, and Huawei's operators on cases worked out by hand."""

import threading

import pytest
import torch

from npu_tts.dryrun import counting
from npu_tts.platform.host import in_dry_run

pytestmark = [pytest.mark.device, pytest.mark.skipif(not in_dry_run(), reason="runs under the dry run")]
npu = torch.ops.npu


def on(values, dtype=torch.float16):
    return torch.as_tensor(values).to(dtype).npu()


def ones(*shape, dtype=torch.float16):
    return on(torch.ones(shape), dtype)


def totals(counts):
    return tuple(counts[key] for key in ("host_launches", "replays", "device_kernels", "syncs", "cpu_fallbacks"))


def capture(function, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        return graph, function()


def test_totals(target):
    x, strided, gain = ones(4, 32), ones(4, 64)[:, :32], ones(32)
    graph, _ = capture(lambda: npu.npu_rms_norm(strided, gain)[0] + x)
    for action, expected in [
        (lambda: x + x, (1, 0, 1, 0, 0)),
        (lambda: x.view(-1)[3:], (0, 0, 0, 0, 0)),
        (lambda: x.cpu(), (1, 0, 0, 1, 0)),
        (lambda: x.sum().item(), (2, 0, 1, 1, 0)),
        (lambda: torch.npu.current_stream().record_event().synchronize(), (0, 0, 0, 1, 0)),
        (lambda: npu.npu_rms_norm(x, gain), (1, 0, 1, 0, 0)),
        (lambda: npu.npu_rms_norm(strided, gain), (1, 0, 2, 0, 0)),
        (graph.replay, (1, 1, 3, 0, 0)),
    ]:
        with counting() as counts:
            action()
        assert totals(counts) == expected


def test_a_replay_reads_addresses_and_freezes_host_values(target):
    x, total, scale = on([1, 2]), on([0, 0]), torch.tensor(2.0)
    graph, y = capture(lambda: total.add_(x * scale) + 1)
    assert total.tolist() == [0, 0], "a capture computes nothing"
    graph.replay()
    assert y.tolist() == [3, 5]
    x.copy_(on([10, 20]))
    scale.fill_(100)
    graph.replay()
    assert y.tolist() == [23, 45]


def test_graphs_of_one_pool_overwrite_each_other(target):
    x, pool = ones(1024), torch.npu.graph_pool_handle()
    first, _ = capture(lambda: (x * 7).sum(), pool=pool)
    second, kept = capture(lambda: x * 2, pool=pool)
    second.replay()
    assert kept[-1].item() == 2
    first.replay()
    assert kept[-1].item() == 7


def test_values_on_other_threads_from_seeds_and_sized_by_data(target):
    results = []
    thread = threading.Thread(target=lambda: results.append((on([1, 2]) * 3).tolist()))
    thread.start()
    thread.join()
    assert results == [[3, 6]]
    x = on([3, 0, 5])
    assert (x[x > 0].tolist(), x.nonzero().flatten().tolist()) == ([3, 5], [0, 2])
    generator = torch.Generator("npu")
    draws = [torch.rand(3, device="npu", generator=generator.manual_seed(seed)).tolist() for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


def test_int8_weights_are_scaled_by_output_and_may_be_transposed(target):
    x, weight, scale = on([[1, 2]]), on([[1, 1], [3, -2], [0, 127]], torch.int8), on([1, 2, 0.5])
    with counting() as counts:
        y = npu.npu_weight_quant_batchmatmul(x, weight.T, scale)
    assert (y.tolist(), counts["device_kernels"]) == ([[3, -2, 127]], 1)
    with pytest.raises(RuntimeError, match="needs a dtype among"):
        npu.npu_weight_quant_batchmatmul(x.float(), weight.T, scale.float())


def test_a_triton_kernel_is_replayed_but_only_on_its_chips(target):
    from npu_tts.dryrun.dispatch import launch_triton

    x = on([1, 2])
    with pytest.raises(RuntimeError, match="every tensor on it"):
        launch_triton(torch.Tensor.add_, x, x if target.hardware == "310P" else torch.ones(2))
    if target.hardware != "310P":
        graph, _ = capture(lambda: launch_triton(torch.Tensor.mul_, x, 3))
        with counting() as counts:
            graph.replay()
        assert (x.tolist(), counts["triton"], totals(counts)) == ([3, 6], 1, (1, 1, 1, 0, 0))


def test_attention_hides_true_and_does_not_scale(target):
    """Scores of 0, ln 3 and 9 give the first two values a quarter and three quarters, once the third is hidden."""
    q, k, v = ones(1, 1, 16), on(torch.tensor([0, 1.0986, 9])[None, :, None].expand(1, 3, 16) / 16), ones(1, 3, 16)
    v *= on([0, 4, 100])[:, None]
    mask = on([[[[False, False, True]]]], torch.bool)
    if target.hardware != "310P":
        for out, *_ in (
            npu.npu_fused_infer_attention_score(q, k, v, atten_mask=mask),
            npu.npu_fused_infer_attention_score_v2(q * 2, k, v, actual_seq_kvlen=[2], softmax_scale=0.5),
            npu.npu_fusion_attention(q, k, v, 1, "BSH", atten_mask=mask),
        ):
            assert out[0, 0, 0].item() == pytest.approx(3, 1e-3)
    if target.hardware != "A3":
        assert npu.npu_incre_flash_attention(q, k, v, actual_seq_lengths=[2])[0, 0, 0].item() == pytest.approx(3, 1e-3)


def test_attention_lengths_are_frozen_until_updated(target):
    if target.hardware == "310P":
        pytest.skip("310P lacks this operator")
    q, k, v = ones(1, 1, 16), ones(1, 2, 16), on(torch.tensor([2, 4])[None, :, None].expand(1, 2, 16).contiguous())
    lengths = [1]
    graph, out = capture(lambda: npu.npu_fused_infer_attention_score(q, k, v, actual_seq_lengths_kv=lengths)[0])
    lengths[0] = 2
    graph.replay()
    assert out[0, 0, 0].item() == 2

    stream, result = torch.npu.Stream(), [ones(1, 1, 16), ones(1)]

    def attend(length):
        npu.npu_fused_infer_attention_score.out(q, k, v, actual_seq_lengths_kv=[length], out=result)

    def grouped():
        torch.npu.graph_task_group_begin(torch.npu.current_stream())
        attend(1)
        return torch.npu.graph_task_group_end(torch.npu.current_stream())

    graph, handle = capture(grouped)
    with torch.npu.stream(stream):
        torch.npu.graph_task_update_begin(stream, handle)
        attend(2)
        torch.npu.graph_task_update_end(stream)
    graph.replay()
    assert result[0][0, 0, 0].item() == 3


def test_results_come_in_the_documented_order_and_place(target):
    normalised, inverse, total = npu.npu_add_rms_norm(ones(1, 16), ones(1, 16) * 3, ones(16) * 5)
    assert (normalised[0, 0].item(), inverse.item(), total[0, 0].item()) == pytest.approx((5, 0.25, 4))
    assert npu.npu_swiglu(on([[20] * 16 + [-2] * 16]))[0, 0].item() == -40
    q, k = on([[[[1] * 32 + [2] * 32]]]), ones(1, 1, 1, 64)
    npu.npu_apply_rotary_pos_emb(q, k, ones(1, 1, 1, 64) * 0, ones(1, 1, 1, 64))
    assert q.flatten()[[0, 63]].tolist() == [-2, 1]
    if target.hardware != "310P":
        tables = ones(1, 1, 1, 4) * 0, ones(1, 1, 1, 4)
        turned = [npu.npu_rotary_mul(on([[[[1, 2, 3, 4]]]]), *tables, mode) for mode in ("half", "interleave")]
        assert [x.flatten().tolist() for x in turned] == [[-3, -4, 1, 2], [-2, 1, -4, 3]]
        logits = on(torch.tensor([[0.1, 0.2, 0.3, 0.4]] * 2).log(), torch.float32)
        kept = npu.npu_top_k_top_p(logits, on([1, 0.6], torch.float32), on([3, 4], torch.int32)).cpu().isfinite()
        assert kept.tolist() == [[False, True, True, True], [False, False, True, True]]


def attention(q=(1, 1, 32), kv=(1, 4, 32), dtype=torch.float16, **options):
    return npu.npu_fused_infer_attention_score(ones(*q, dtype=dtype), *[ones(*kv, dtype=dtype)] * 2, **options)


def paged(table=((0,),), **options):
    return attention(kv=(2, 128, 32), block_table=on(table, torch.int32), block_size=128, **options)


def write(slots, **options):
    new, cache = ones(2, 1, 16), ones(1, 16, 1, 16)
    return npu.npu_scatter_pa_kv_cache(new, new, cache, cache, on(slots, torch.int32), **options)


def rope(q, table):
    return npu.npu_apply_rotary_pos_emb(ones(*q), ones(*q), ones(*table), ones(*table))


ON_910B = {
    "a dtype among": lambda: attention(dtype=torch.float32),
    "never floats": lambda: attention(atten_mask=ones(1, 1, 1, 4)),
    "a mask like": lambda: attention(atten_mask=ones(1, 1, 1, 3, dtype=torch.bool)),
    "something to see": lambda: attention(atten_mask=ones(1, 1, 1, 4, dtype=torch.bool)),
    "steps of 16": lambda: attention((1, 1, 24), (1, 4, 24)),
    "2048 x 2048": lambda: attention((1, 4, 32), sparse_mode=3, atten_mask=ones(4, 4, dtype=torch.bool)),
    "within the keys": lambda: attention(actual_seq_lengths_kv=[5]),
    "KV lengths with a block table": paged,
    "block ids within": lambda: paged([[2]], actual_seq_lengths_kv=[4]),
    "tiled layout": lambda: write([0, 1]),
    "do not repeat": lambda: write([1, 1], cache_mode="Norm"),
    "within the cache": lambda: write([0, 16], cache_mode="Norm"),
    "each k from 1": lambda: npu.npu_top_k_top_p(ones(1, 2048), ones(1), on([1025], torch.int32)),
    "one dtype": lambda: npu.npu_rms_norm(ones(2, 32, dtype=torch.float32), ones(32)),
    "64 or 128": lambda: rope((1, 1, 2, 32), (1, 1, 1, 32)),
    "cos and sin shaped": lambda: rope((2, 1, 2, 64), (1, 1, 1, 64)),
}
ON_310P = {
    "one of the chips": attention,
    "other than bfloat16": lambda: npu.npu_swiglu(ones(1, 64, dtype=torch.bfloat16)),
    "32 divides": lambda: npu.npu_swiglu(ones(1, 48)),
    "at least 32 bytes": lambda: npu.npu_rms_norm(ones(2, 8), ones(8)),
    "no grouped heads": lambda: npu.npu_incre_flash_attention(
        ones(1, 1, 32), ones(1, 4, 16), ones(1, 4, 16), num_heads=2, num_key_value_heads=1
    ),
    "indices in range": lambda: npu.npu_scatter_nd_update_(ones(2, 16), on([[2]], torch.int32), ones(1, 16)),
}


def test_calls_outside_a_contract_are_refused(target):
    for rule, call in (ON_310P if target.hardware == "310P" else ON_910B).items():
        with pytest.raises(RuntimeError, match=f"dry run: npu::.* on {target.hardware} needs .*{rule}"):
            call()


def test_an_operator_with_no_reference_is_an_error_and_not_garbage(target):
    with pytest.raises(NotImplementedError, match="no CPU reference for npu::npu_fast_gelu"):
        npu.npu_fast_gelu(ones(4))


def test_a_product_of_many_rows_is_rounded_once(target):
    """The dry run computes these in blocks, and the last block is a short one."""
    generator = torch.Generator().manual_seed(0)
    x, w, bias = (torch.randn(shape, generator=generator).half() for shape in ((3, 2001, 56), (8, 56), (8,)))
    for product in (
        lambda x, w, bias: x @ w.T,
        lambda x, w, bias: torch.addmm(bias, x.flatten(0, 1), w.T, alpha=2),
        torch.nn.functional.linear,
    ):
        with torch.inference_mode():
            got = product(*(each.to(target.device) for each in (x, w, bias))).cpu()
        assert torch.equal(got, product(x.double(), w.double(), bias.double()).half())
