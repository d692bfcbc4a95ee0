"""Every fast implementation, against the definition of its operator."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_tts import ops
from npu_tts.dryrun import counting
from npu_tts.ops import attention
from npu_tts.ops.compare import try_examples, try_kernel
from npu_tts.ops.contract import TRITON, Call, Operator
from npu_tts.ops.int8_linear import quantise
from npu_tts.ops.policy import FastPathPolicy
from npu_tts.platform.host import in_dry_run
from tests.ops import definitions

HEADS = {"heads": 4, "kv_heads": 2, "head_dim": 128}
SIZES = HEADS | {"width": 64, "channels": 96, "size": 128, "groups": 3, "vocabulary": 300, "tokens": 2, "positions": 6}
SIZES |= {"inputs": 96, "outputs": 40, "taps": 3, "ffn": 48}
OPERATORS = [value for value in vars(ops).values() if isinstance(value, Operator)]
ON_910B = {
    "rms_norm": ("npu_rms_norm", "aclnnRmsNorm"),
    "add_rms_norm": ("npu_add_rms_norm", "aclnnAddRmsNorm"),
    "add_layer_norm": ("npu_add_layer_norm", "aclnnAddLayerNorm"),
    "pre_layer_norm": ("npu_add_layer_norm", "aclnnAddLayerNorm"),
    "swiglu": ("npu_swiglu", "aclnnSwiGlu"),
    "rope": ("npu_apply_rotary_pos_emb", "aclnnApplyRotaryPosEmb"),
    "kv_write": ("npu_scatter_pa_kv_cache", "aclnnScatterPaKvCache"),
    "attention": ("npu_fused_infer_attention_score", "aclnnFusedInferAttentionScore"),
    "sampling": ("npu_top_k_top_p", "aclnnApplyTopKTopP"),
    "snake": ("addcmul", "aclnnAddcmul"),
    "int8_linear": ("npu_weight_quant_batchmatmul", "aclnnWeightQuantBatchMatmul"),
}
EXPECTED = {
    "910B": ON_910B,
    "A3": ON_910B,
    "310P": ON_910B
    | {
        "kv_write": ("npu_scatter_nd_update_", "aclnnScatterNdUpdate"),
        "attention": ("npu_incre_flash_attention", "aclnnIncreFlashAttention"),
        "sampling": ("reference", "aclnnSort"),
    },
}
FUSIONS = [
    *((ops.SPLIT_QKV, {"normed": flag, "cached": flag, **HEADS}) for flag in (True, False)),
    *((ops.SHORT_ATTENTION, {"normed": flag, "cached": flag, "positions": 16, **HEADS}) for flag in (True, False)),
    *((ops.NEXT_TOKEN, {"vocabulary": 2048, "guarded": flag}) for flag in (True, False)),
    (ops.REPETITION_AWARE, {"vocabulary": 6564}),
    (ops.EMBEDDING_SUM, {"groups": 16, "width": 96}),
    (ops.FLOW_STEP, {"size": 128}),
    (ops.SNAKE, {}),
    (ops.NORM_SWIGLU, {"width": 128, "ffn": 192}),
    (ops.UNFOLD, {"channels": 96, "width": 64}),
    (ops.GATED_TANH, {"width": 96}),
    (ops.CONV_INPUT, {"channels": 96}),
    (ops.DEPTHWISE_CONV, {"channels": 96, "taps": 7}),
]


def check(operator, kernel, device, examples):
    """Try `kernel` against the definition. Return what the dry run counted in each call."""
    counts = []

    def counted(*args):
        with counting() if in_dry_run() else nullcontext() as ran:
            result = kernel(*args)
        counts.append(ran)
        return result

    defined = replace(definitions.by_definition(operator), examples=lambda call, draw: examples)
    for trial, args in zip(try_examples(defined, counted, Call(), device), examples, strict=True):
        assert trial.passed, str(trial)
        plain = operator.reference(*tree_map_only(torch.Tensor, torch.Tensor.clone, args))
        assert dtypes_of(trial.result) == dtypes_of(plain)
    return counts


def dtypes_of(result):
    return [getattr(leaf, "dtype", None) for leaf in tree_leaves(result)]


def compare(target, operator, *args, dtype=None, expected=None, **sizes):
    target = replace(target, choices=[], triton="off" if target.hardware in EXPECTED else target.triton)
    (ran,) = check(operator, target.choose(operator, "test", dtype, **sizes), target.device, [args])
    if target.hardware in EXPECTED:
        implementation, launched = expected or EXPECTED[target.hardware][operator.name]
        assert target.choices[-1].implementation == implementation
        assert ran is None or any(name.startswith(launched) for name in ran), ran


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)
def test_the_reference_follows_the_definition(operator):
    for flag in (True, False):
        flags = dict.fromkeys(("normed", "cached", "paged", "guarded", "interleaved"), flag)
        examples = operator.calls(Call(dtype=torch.float32, **SIZES, **flags))
        assert check(operator, operator.reference, torch.device("cpu"), examples)


@pytest.mark.parametrize(("error", "passed"), [(0.7e-5, True), (1.3e-5, False)])
def test_a_kernel_may_be_one_tolerance_off(error, passed):
    def kernel(x):
        return ops.SWIGLU.reference(x) * (1 + error)

    call = Call(dtype=torch.float32, width=64)
    (on_example,) = try_examples(ops.SWIGLU, kernel, call, torch.device("cpu"))
    (args,) = ops.SWIGLU.calls(call)
    in_replay = try_kernel(ops.SWIGLU, ops.SWIGLU.reference, args, replay=kernel)
    assert on_example.passed == try_kernel(ops.SWIGLU, kernel, args).passed == in_replay.passed == passed


def test_a_kernel_that_destroys_its_input_fails():
    def kernel(x):
        result = ops.SWIGLU.reference(x)
        x.zero_()
        return result

    (trial,) = try_examples(ops.SWIGLU, kernel, Call(dtype=torch.float32, width=64), torch.device("cpu"))
    assert not trial.passed


@pytest.fixture
def draw(target):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(target.dtype)


@pytest.mark.device
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (3, 1), (1, 5), (4, 2)])
class TestOnThisDevice:
    def test_rms_norm(self, target, draw, batch, tokens):
        compare(target, ops.RMS_NORM, 0.01 * draw(batch, tokens, 4, 128), draw(128), 1e-4, width=128)

    def test_add_rms_norm(self, target, draw, batch, tokens):
        x, residual = 0.01 * draw(2, batch, tokens, 96)
        compare(target, ops.ADD_RMS_NORM, x, residual, draw(96), 1e-4, width=96)

    def test_add_layer_norm(self, target, draw, batch, tokens):
        x, residual = 0.01 * draw(2, batch, tokens, 96) + 0.01
        for operator in (ops.ADD_LAYER_NORM, ops.PRE_LAYER_NORM):
            compare(target, operator, x, residual, draw(96), draw(96), 1e-4, width=96)

    def test_swiglu(self, target, draw, batch, tokens):
        compare(target, ops.SWIGLU, draw(batch, tokens, 192), width=192)

    @pytest.mark.parametrize("dim", [64, 128])
    def test_rope(self, target, draw, batch, tokens, dim):
        angles = draw(batch, tokens, 1, dim // 2).repeat(1, 1, 1, 2)
        q, k = draw(batch, tokens, 4, dim), draw(batch, tokens, 2, dim)
        compare(target, ops.ROPE, q, k, angles.cos(), angles.sin(), head_dim=dim)

    def test_kv_write(self, target, draw, batch, tokens):
        new, cells = [draw(batch * tokens, 2, 128) for _ in "kv"], torch.arange(batch * tokens) * 29 + 7
        compare(target, ops.KV_WRITE, *new, draw(2, 128, 2, 128), draw(2, 128, 2, 128), cells)

    @pytest.mark.parametrize("masks", [True, False])
    @pytest.mark.parametrize("paged", [True, False])
    def test_attention(self, target, draw, batch, tokens, paged, masks):
        if paged:
            pages, page, length = torch.arange(2 * batch, dtype=torch.int32).flip(0).view(batch, 2), 128, 256
            last = 200 - 50 * torch.arange(batch)[:, None] + torch.arange(tokens)
        else:
            pages, page, length, last = None, 16, 4 + tokens, (4 + torch.arange(tokens)).expand(batch, -1)
        hidden = torch.arange(max(page, length)) > last[:, None, :, None]
        view = ops.CacheView(torch.zeros(0), length, hidden if paged or tokens > 1 else None, pages)
        expected = ("reference", "aclnnSoftmax") if target.hardware == "310P" and tokens > 1 else None
        if not masks:
            target = replace(
                target, policy=FastPathPolicy({"attention:npu_fused_infer_attention_score": "is switched off"})
            )
            expected = expected if target.hardware == "310P" else ("pse_shift", "aclnnFusedInferAttentionScore")
        cache = [draw(8, page, 2, 128) for _ in "kv"]
        sizes = {"tokens": tokens, "paged": paged, **HEADS}
        compare(target, ops.ATTENTION, draw(batch, tokens, 4, 128), *cache, view, expected=expected, **sizes)

    @pytest.mark.parametrize(("has_top_k", "has_top_p"), [(True, True), (False, True), (True, False), (False, False)])
    def test_sampling(self, target, draw, batch, tokens, has_top_k, has_top_p):
        rows = 16 * batch * tokens
        top_k = torch.tensor([1, 3, 50, 1024], dtype=torch.int32).repeat(rows // 4) if has_top_k else None
        top_p = torch.tensor([1.0, 0.9, 0.5, 0.01] if has_top_p else [1.0] * 4).repeat_interleave(rows // 4)
        logits = 3 * torch.randn(rows, 2048, generator=torch.Generator().manual_seed(rows))
        compare(target, ops.SAMPLING, logits, top_k, top_p, torch.linspace(0.01, 0.99, rows), dtype=torch.float32)

    def test_snake(self, target, draw, batch, tokens):
        compare(target, ops.SNAKE, draw(batch, 24, 9 * tokens), draw(24, 1), draw(24, 1))

    def test_int8_linear(self, target, draw, batch, tokens):
        weight = quantise(draw(40, 96), target.dtype)
        compare(target, ops.INT8_LINEAR, draw(batch, tokens, 96), *weight, inputs=96, outputs=40)


@pytest.mark.device
@pytest.mark.parametrize("pages", [11, 12])
def test_a_group_s_heads_share_one_call_of_incremental_attention_if_the_cache_is_large_enough(target, draw, pages):
    if target.hardware != "310P":
        pytest.skip("only 310P uses it")
    for interleaved in (False, True):
        sizes = {"heads": 6, "kv_heads": 2, "head_dim": 64, "paged": True, "interleaved": interleaved}
        q, _, _, view = ops.ATTENTION.calls(Call(dtype=target.dtype, tokens=1, **sizes))[0]
        args = q, *(draw(pages, 128, 2, 64) for _ in "kv"), view
        (ran,) = check(ops.ATTENTION, attention.incremental, target.device, [args])
        calls = sum(count for name, count in ran.items() if name.startswith("aclnnIncreFlashAttention"))
        assert calls == (1 if pages == 12 else 3)


@pytest.mark.device
@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 4), (16, 8)])
def test_attention_with_heads_as_queries(target, paged, heads, kv_heads):
    """Only a timing picks it, and the tiny models have too few KV heads for it."""
    (variant,) = (each for each in ops.ATTENTION.implementations if each.name == "heads_as_queries")
    if target.hardware not in variant.dtypes:
        pytest.skip("it needs Ascend's fused attention")
    call = Call(dtype=target.dtype, tokens=1, heads=heads, kv_heads=kv_heads, head_dim=64, paged=paged)
    assert check(ops.ATTENTION, variant.kernel, target.device, ops.ATTENTION.calls(call))


@pytest.mark.device
@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize(("operator", "sizes"), FUSIONS, ids=lambda value: getattr(value, "name", ""))
def test_a_fusion_is_one_launch_where_it_compiles_and_the_same_without(target, operator, sizes, triton):
    target = replace(target, triton=target.triton if triton else "off", choices=[])
    dtype = target.dtype
    kernel = target.choose(operator, "test", dtype, **sizes)
    ours = triton and target.hardware in TRITON
    for ran in check(operator, kernel, target.device, operator.calls(Call(dtype=dtype, **sizes))):
        assert ran is None or ran["triton"] == (ran["device_kernels"] if ours else 0) == ours


def test_two_tensors_are_one_only_if_the_second_follows_the_first():
    first, second, third = memory = torch.arange(18).view(3, 2, 3)
    assert torch.equal(attention.as_one(second, third), memory[1:])
    apart = (first, third), (second, first), (first, memory.clone()[1]), (first, second[:1]), (first.T, second.T)
    assert [attention.as_one(*pair) for pair in apart] == [None] * 5


@pytest.mark.parametrize(
    ("hardware", "dtype", "operator", "sizes", "reason"),
    [
        ("910B", torch.float32, ops.ATTENTION, {"tokens": 1, **HEADS}, "has no float32 on 910B"),
        ("A3", torch.bfloat16, ops.ATTENTION, {"tokens": 1, **HEADS, "head_dim": 72}, "steps of 16"),
        ("A3", torch.bfloat16, ops.ATTENTION, {"tokens": 1, **HEADS, "heads": 256}, "64 to a KV head"),
        ("310P", torch.float16, ops.ATTENTION, {"tokens": 2, **HEADS}, "one query per row"),
        ("910B", torch.bfloat16, ops.ROPE, {"head_dim": 96}, "64 or 128"),
        ("310P", torch.bfloat16, ops.ADD_RMS_NORM, {}, "has no bfloat16 on 310P"),
        ("310P", torch.float16, ops.RMS_NORM, {"width": 8}, "32 bytes"),
        ("310P", torch.float16, ops.SWIGLU, {"width": 48}, "32 divides"),
        ("310P", torch.float32, ops.SAMPLING, {}, "no fast implementation on 310P"),
        ("910B", torch.float32, ops.INT8_LINEAR, {"inputs": 64, "outputs": 64}, "has no float32 on 910B"),
        ("910B", torch.bfloat16, ops.FLOW_STEP, {"size": 4096}, "triton needs rows of at most 2048"),
        ("910B", torch.bfloat16, ops.FLOW_STEP, {"size": 128}, "Triton is switched off"),
        ("310P", torch.float16, ops.FLOW_STEP, {"size": 128}, "no fast implementation on 310P"),
        ("unknown", torch.float16, ops.SNAKE, {}, "no fast implementation on unknown"),
    ],
)
def test_a_broken_contract_gives_the_reference_and_the_reason(hardware, dtype, operator, sizes, reason):
    target = ops.Target(torch.device("cpu"), dtype, hardware)
    assert target.choose(operator, "here", None, **sizes) is operator.reference
    (choice,) = target.choices
    assert (choice.site, choice.implementation) == ("here", "reference")
    assert reason in choice.reason


def test_fusion_has_an_off_switch():
    target = ops.Target(torch.device("cpu"), torch.bfloat16, "910B")
    assert target.choose(ops.SWIGLU, "here", width=64) is not ops.SWIGLU.reference
    assert replace(target, fused=False).choose(ops.SWIGLU, "here", width=64) is ops.SWIGLU.reference
