"""Stands in for the Triton and compiled kernels of vllm-ascend that stock Qwen3-TTS calls. Each counts as one launch.

Our own pipeline uses none of them. They let the stock pipeline run under the dry run, so that we can compare counts.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from npu_tts.costmodel.work import of_triton
from npu_tts.dryrun import clock, dispatch, launch_log, vendor
from npu_tts.dryrun.vendor.elementwise import normalise, rotate
from npu_tts.platform.imports import after_import

_libraries: list[torch.library.Library] = []  # an operator lasts as long as its library


class _Triton:
    """Takes the call `kernel[grid](...)`."""

    def __init__(self, formula: Callable[..., None]) -> None:
        self._formula = formula

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(dispatch.launch, self._formula, grid=grid)


def _operator(namespace: str, schema: str, allocate: Callable[..., Any], formula: Callable[[Any], Any]) -> Any:
    def launch(*args: Any) -> Any:
        clock.launch("stand_in", of_triton(schema, launch_log.operands_of(args), 0))
        return allocate(*args)

    _libraries.append(library := torch.library.Library(namespace, "FRAGMENT"))
    name = library.define(schema)
    library.impl(name, allocate, "Meta")
    library.impl(name, launch, "PrivateUse1")
    vendor.define(f"{namespace}::{name}", fused=False)(formula)
    return getattr(getattr(torch.ops, namespace), name)


def _add_rms_norm_bias(c: Any) -> tuple[Tensor, Tensor, Tensor]:
    total = c.x1.double() + c.x2
    normalised, inverse = normalise(total, c.gamma, c.epsilon)
    return normalised if c.beta is None else normalised + c.beta, inverse, total


def _rotate_heads(x: Tensor, cos_sin: Tensor) -> Tensor:
    """x (tokens, heads * dim), and cos_sin (tokens, dim) with half-width cos before half-width sin."""
    cos, sin = (half.repeat(1, 2)[:, None] for half in cos_sin.chunk(2, -1))
    return rotate(x.reshape(len(x), -1, cos.shape[-1]), cos, sin).reshape(x.shape)


def _split_norm_rotate(*args: Any, grid: tuple[int, ...]) -> None:
    qkv, q_gain, _, k_gain, _, cos_sin, q, k, v = args[:9]
    epsilon = args[19]
    if not (cos_sin == cos_sin[0]).all():
        raise NotImplementedError("dry run: no CPU reference for RoPE axes that hold different positions")
    raw_q, raw_k, raw_v = qkv.split([q.shape[1], k.shape[1], v.shape[1]], -1)
    v.copy_(raw_v)
    for out, raw, gain in ((q, raw_q, q_gain), (k, raw_k, k_gain)):
        out.copy_(_rotate_heads(normalise(raw.unflatten(1, (-1, len(gain))), gain, epsilon)[0].flatten(1), cos_sin[0]))


def _slot_mapping(*args: Any, grid: tuple[int, ...], PAD_ID: int, **sizes: Any) -> None:
    tokens, most_tokens, starts, positions, table, _, block, out = args
    for request in range(grid[0] - 1):
        span = slice(starts[request], starts[request + 1])
        out[span] = table[request, positions[span] // block] * block + positions[span] % block
    out[tokens:most_tokens] = PAD_ID


def _count_tokens(*args: Any, **sizes: Any) -> None:
    tokens, vocabulary, counts = args[0], args[5], args[6]
    for row, ids in zip(counts, tokens, strict=False):
        row[:vocabulary] += ids[(ids >= 0) & (ids < vocabulary)].bincount(minlength=vocabulary)


def _penalise(logits: Tensor, prompted: Tensor, said: Tensor, counts: Tensor, *penalties: Tensor, **sizes: Any) -> None:
    repetition, frequency, presence = (penalty[:, None] for penalty in penalties)
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits.copy_(torch.where(prompted | said, repeated, logits) - frequency * counts - presence * said)


def install() -> None:
    _operator(
        "_C_ascend",
        "npu_add_rms_norm_bias(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None, float epsilon=1e-6)"
        " -> (Tensor, Tensor, Tensor)",
        lambda x, *rest: (
            x.new_empty(x.shape),
            x.new_empty(*x.shape[:-1], 1, dtype=torch.float32),
            x.new_empty(x.shape),
        ),
        _add_rms_norm_bias,
    )

    @after_import("vllm_ascend.ops.rotary_embedding")
    def rope(module: Any) -> None:
        kernel = _operator(
            "npu_tts_stand_in",
            "rope(Tensor q, Tensor k, Tensor table, Tensor positions) -> (Tensor, Tensor)",
            lambda q, k, *rest: (q.new_empty(q.shape), k.new_empty(k.shape)),
            lambda c: [_rotate_heads(x, c.table[c.positions]) for x in (c.q, c.k)],
        )
        module.HAS_TRITON = True
        module.rope_forward_triton = lambda q, k, cos_sin_cache, positions, **rest: kernel(
            q.contiguous(), k.contiguous(), cos_sin_cache, positions
        )

    @after_import("vllm_ascend.worker.block_table")
    def slot_mapping(module: Any) -> None:
        module._compute_slot_mapping_kernel = _Triton(_slot_mapping)

    @after_import("vllm_ascend.patch.worker.patch_qwen3vl")
    def qwen3_attention(module: Any) -> None:
        from vllm_ascend.ops.triton.linearnorm import split_qkv_rmsnorm_mrope

        split_qkv_rmsnorm_mrope.split_qkv_rmsnorm_mrope_kernel = _Triton(_split_norm_rotate)

    @after_import("vllm_ascend.sample.sampler")
    def penalties(module: Any) -> None:
        from vllm_ascend.ops.triton import bincount, penalty, triton_utils

        module.HAS_TRITON, triton_utils._NUM_VECTORCORE = True, 40
        bincount.triton = SimpleNamespace(cdiv=lambda a, b: -(-a // b))
        bincount.token_bin_counts_and_mask_kernel = _Triton(_count_tokens)
        penalty.apply_all_penalties_kernel = _Triton(_penalise)
