"""The Triton kernels themselves, in Triton's interpreter. `test_triton.py` runs this file in the Triton environment."""

from dataclasses import replace

import cachetools
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime import interpreter

from npu_tts import ops
from npu_tts.engine import Engine, Synthesizer
from npu_tts.models import family_of
from npu_tts.ops.contract import FLOATS, Call, Operator, dtype_name
from npu_tts.ops.triton.runners import Triton
from npu_tts.options import Options
from tests.support import assert_same_audio

CPU = torch.device("cpu")
PROGRAMS = 3  # fewer than most launches have items, and no divisor of them
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about infinities that are meant

# Two costs of the interpreter check nothing. It computes overflow conditions, and ignores them unless it is debugging.
# Version 3.2 also patches the whole language again at each call of a device function, though it never undoes that.
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
if triton.__version__.startswith("3.2"):
    interpreter._patch_lang = cachetools.cached({}, lambda fn: fn.__module__)(interpreter._patch_lang)
    # It builds its table of dtypes at each look-up.
    interpreter._get_np_dtype = cachetools.cached({}, lambda dtype: dtype.scalar.name)(interpreter._get_np_dtype)
    # triton-ascend has its own copy of this function. The interpreter gives only the original to NumPy.
    tl.standard._elementwise_max = tl.max.fn.__globals__["_elementwise_max_default"]


def _dot_of_bfloat16(self, a, b, *rest, stock=interpreter.InterpreterBuilder.create_dot):
    """The interpreter keeps bfloat16 as 16-bit integers, and would multiply those."""
    a, b = (
        interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if x.dtype.is_bf16()
        else x
        for x in (a, b)
    )
    return stock(self, a, b, *rest)


interpreter.InterpreterBuilder.create_dot = _dot_of_bfloat16


def heads(q, kv, dim, **rest):
    return {"heads": q, "kv_heads": kv, "head_dim": dim, **rest}


# For each: a released size, and sizes that fill no tile.
GRID = [
    (ops.SPLIT_QKV, heads(16, 8, 128, normed=True, cached=True)),
    (ops.SPLIT_QKV, heads(9, 3, 64, normed=False, cached=True)),
    (ops.SPLIT_QKV, heads(5, 1, 64, normed=True, cached=False)),
    (ops.SHORT_ATTENTION, heads(4, 2, 128, normed=True, cached=True, positions=16)),
    (ops.SHORT_ATTENTION, heads(3, 3, 64, normed=False, cached=True, positions=6)),
    (ops.SHORT_ATTENTION, heads(4, 2, 128, normed=False, cached=False, positions=11)),
    (ops.SHORT_ATTENTION, heads(3, 1, 64, normed=True, cached=False, positions=3)),
    (ops.NEXT_TOKEN, {"vocabulary": 3072, "guarded": True}),
    (ops.NEXT_TOKEN, {"vocabulary": 2048, "guarded": False}),
    (ops.NEXT_TOKEN, {"vocabulary": 77, "guarded": True}),
    *((ops.REPETITION_AWARE, {"vocabulary": size}) for size in (6761, 77)),
    *((ops.EMBEDDING_SUM, {"groups": groups, "width": width}) for groups, width in ((16, 1024), (3, 520))),
    *((ops.NORM_SWIGLU, {"width": width, "ffn": ffn}) for width, ffn in ((1024, 128), (200, 2600))),
    *((ops.FLOW_STEP, {"size": size}) for size in (128, 256, 75)),
    (ops.SNAKE, {}),
    *((ops.UNFOLD, {"channels": channels, "width": width}) for channels, width in ((384, 192), (32, 32), (75, 75))),
    *((ops.CONV_INPUT, {"channels": channels}) for channels in (1536, 32, 75)),
    *((ops.DEPTHWISE_CONV, {"channels": channels, "taps": 7}) for channels in (1024, 75)),
    *((ops.GATED_TANH, {"width": width}) for width in (192, 64)),
    *((ops.ADD_RMS_NORM, {"width": width}) for width in (1024, 200)),
    *((ops.SWIGLU, {"width": width}) for width in (6144, 2100)),
    *((ops.ATTENTION, heads(*shape, tokens=1, paged=True)) for shape in ((4, 2, 128), (9, 3, 64))),
    *((ops.INT8_LINEAR, {"inputs": inputs, "outputs": outputs}) for inputs, outputs in ((1024, 64), (144, 50))),
]


def triton_implementation(operator):
    return next((each for each in operator.implementations if each.name == "triton"), None)


def kernel_of(operator):
    return Triton(CPU, PROGRAMS).bind(operator, triton_implementation(operator))


def test_the_grid_has_every_kernel():
    ours = {op.name for op in vars(ops).values() if isinstance(op, Operator) and triton_implementation(op)}
    assert ours == {operator.name for operator, _ in GRID}


@pytest.mark.parametrize(
    ("operator", "sizes", "dtype"),
    [
        pytest.param(operator, sizes, dtype, id=f"{operator.name}-{[*sizes.values()]}-{dtype_name(dtype)}")
        for operator, sizes in GRID
        for dtype in triton_implementation(operator).dtypes["cuda"]
    ],
)
def test_each_value_is_rounded_only_once(operator, sizes, dtype):
    """A sum in half precision would fail this. One whole unit is allowed because the interpreter truncates."""
    for args in operator.calls(Call(dtype=dtype, **sizes)):
        wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.dtype == dtype != FLOATS[2] else t.clone(), args)
        want, got = tree_leaves((operator.reference(*wide), wide)), tree_leaves((kernel_of(operator)(*args), args))
        for ours, theirs in zip(got, want, strict=True):
            if isinstance(ours, torch.Tensor):
                unit = torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
                floor = 4e-6 * theirs.nan_to_num(neginf=0).abs().max().item() if unit else 0
                torch.testing.assert_close(ours.double(), theirs.double(), rtol=unit, atol=floor)


def test_rows_may_have_gaps():
    torch.manual_seed(0)
    args = torch.randn(4, 11, 64)[:, -4:].flatten(1), torch.randn(2, 256), torch.tensor([2.0, 3.0]), 0.1
    torch.testing.assert_close(kernel_of(ops.FLOW_STEP)(*args), ops.FLOW_STEP.reference(*args))
    args = torch.randn(2, 5, 48), torch.randn(2, 200)[:, 96:144]
    torch.testing.assert_close(kernel_of(ops.GATED_TANH)(*args), ops.GATED_TANH.reference(*args))
    given = torch.randn(2, 5, 8), torch.rand(2, 9).round()[:, 2:7], torch.randn(2, 9, 8)[:, 1:5]
    kept, taps = torch.zeros(2, 2, 11, 8), ops.Taps(3, 2, 8, 0.1, 2)
    got, want = (
        run(*given, kept[i, :, 3:7], taps) for i, run in enumerate((kernel_of(ops.UNFOLD), ops.UNFOLD.reference))
    )
    torch.testing.assert_close((got, kept[0]), (want, kept[1]))


def survivors(kernel, logits, top_k, top_p):
    """The tokens that can be drawn, with noise from one end of its range to the other."""
    noise = torch.tensor([0, 1 - 2**-24, *torch.linspace(0.001, 0.999, 60)])
    size = len(noise)
    settings = ops.Settings(torch.ones(size), torch.full((size,), top_k).int(), torch.full((size,), top_p))
    guards = ops.Guards(torch.ones(size, len(logits)), torch.zeros(size, len(logits)))
    return set(kernel(logits.expand(size, -1), settings, noise, guards).tolist())


@pytest.mark.parametrize(("top_k", "top_p"), [*((k, 1.0) for k in (0, 1, 3, 4, 6, 9)), (0, 0.6), (5, 0.9)])
@pytest.mark.parametrize("shift", [0.0, -7.0])
def test_the_cut_is_exact_and_keeps_ties(top_k, top_p, shift):
    logits = torch.tensor([0.0, 2.0, 1.0, 2.0, 1.0, -0.0, -torch.inf, -0.4, 1.0, -torch.inf]) + shift
    logits[8] = logits[8].nextafter(logits[1])
    want = survivors(ops.NEXT_TOKEN.reference, logits, top_k, top_p)
    assert survivors(kernel_of(ops.NEXT_TOKEN), logits, top_k, top_p) == want
    assert len(want) > 1


def test_nan_still_gives_an_id():
    assert survivors(kernel_of(ops.NEXT_TOKEN), torch.full((3,), torch.nan), 2, 0.5) <= {0, 1, 2}


def test_what_an_earlier_frame_left_in_the_cache_is_not_read():
    call = Call(dtype=torch.float32, **heads(2, 1, 64, normed=True, cached=True, positions=16))
    for *args, cache, view in ops.SHORT_ATTENTION.calls(call):
        for half in cache:
            half[:, view.length - args[0].shape[1] :] = torch.nan
        assert kernel_of(ops.SHORT_ATTENTION)(*args, cache, view).isfinite().all()


def target():
    """On "cuda", every Triton kernel is chosen and the rest is plain PyTorch."""
    return ops.Target(CPU, torch.float32, "cuda", triton=Triton(CPU, PROGRAMS))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda launch: replace(launch, args=(*launch.args[:-1], 0.41)), "tolerances from its reference"),
        (lambda launch: replace(launch, constants={}), "failed its trial run with"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_switched_off_loudly(damage, reason, caplog):
    right = triton_implementation(ops.FLOW_STEP)
    broken = replace(ops.FLOW_STEP, implementations=(replace(right, kernel=lambda *args: damage(right.kernel(*args))),))
    here = target()
    assert here.choose(broken, "here", size=64) is broken.reference
    assert reason in here.choices[0].reason
    assert "A kernel for flow_step is switched off" in caplog.text


@pytest.mark.parametrize("name", ["customvoice-1b7", "voxcpm2"])
def test_a_whole_model_speaks_the_same(checkpoint, on_cpu, monkeypatch, name):
    options = {"batch_size": 1, "max_length": 256, "chunk_frames": 2} | ({"flow_steps": 3} if "vox" in name else {})
    want = on_cpu(name, fused=False, **options).speak("Hi", seed=3, max_frames=2)
    monkeypatch.setattr("npu_tts.graph.buckets.SHORT_PREFILL", 16)
    folder, here = checkpoint(name), target()
    engine = Engine(family_of(folder), folder, here, Options(**options))
    model = Synthesizer(family_of(folder).frontend(folder), engine)
    got = model.speak("Hi", seed=3, max_frames=2)
    assert not here.policy.fallbacks
    assert len({choice.operator for choice in here.choices if choice.implementation == "triton"}) >= 8
    np.testing.assert_allclose(got.latents, want.latents, atol=1e-4)
    assert_same_audio(got.audio, want.audio)
