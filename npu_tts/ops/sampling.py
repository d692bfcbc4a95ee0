"""Top-k, then top-p, then one draw from what is left. Each row has its own settings.

logits is (batch, vocabulary) fp32. top_p and noise are (batch,) fp32. top_k is (batch,) int32 from 1 to MAX_TOP_K, or
None for no top-k. Tokens that tie with the k-th value are kept, as in transformers. It returns (batch,) ids.

A row's noise is one uniform number in [0, 1). The draw is the first token at which the sum of the probabilities reaches
that number, so a noise of 0 takes the first token that is kept. The sum runs in the order of the ids and not of the
ranks, so nothing changes if two nearly equal logits swap their order.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npu_tts.ops.contract import FLOATS, Call, Draw, Implementation, Operator, on_ascend

MAX_TOP_K = 1024  # the limit of npu_top_k_top_p. Every device uses it, so all accept the same requests
EXAMPLE_NOISE = (0.9, 0.02, 0.97, 0.6)


def draw_kept(kept: Tensor, noise: Tensor) -> Tensor:
    """`kept` holds minus infinity for what the filters dropped.

    A device's running sum may dip, or end just below the noise. Even then a dropped token is never drawn.
    """
    chances = kept.softmax(-1)
    return torch.where(chances.cumsum(-1) >= noise[:, None], chances.sign(), chances).argmax(-1)


def reference(logits: Tensor, top_k: Tensor | None, top_p: Tensor, noise: Tensor) -> Tensor:
    ranked = logits.sort(-1, descending=True).values
    if top_k is not None:
        ranked = ranked.masked_fill(ranked < ranked.gather(1, top_k.long()[:, None] - 1), -torch.inf)
    chances = ranked.softmax(-1)
    beyond = (chances.cumsum(-1) - chances >= top_p[:, None]) & (top_p[:, None] < 1)
    lowest = ranked.masked_fill(beyond | (ranked == -torch.inf), torch.inf).amin(-1, keepdim=True)
    return draw_kept(logits.masked_fill(logits < lowest, -torch.inf), noise)


def ascend(logits: Tensor, top_k: Tensor | None, top_p: Tensor, noise: Tensor) -> Tensor:
    """npu_top_k_top_p_sample would save two kernels, but it is documented as unfit for graphs."""
    return draw_kept(torch.ops.npu.npu_top_k_top_p(logits, top_p, top_k), noise)


def on_host(logits: Tensor, top_k: Tensor | None, top_p: Tensor, noise: Tensor) -> Tensor:
    """On the CPU, reading the settings costs nothing. So this sorts only if some row has a top-p."""
    if min(top_p.tolist()) < 1:
        return reference(logits, top_k, top_p, noise)
    if top_k is None:
        return draw_kept(logits, noise)
    lowest = logits.topk(max(top_k.tolist())).values.gather(1, top_k.long()[:, None] - 1)
    return draw_kept(logits.masked_fill(logits < lowest, -torch.inf), noise)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    """The noise is near the ends of its range, where a wrong top-k or top-p cut changes the sampled id."""
    for top_k in (torch.tensor([1, 3, 5, 50], dtype=torch.int32), None):
        yield 3 * draw(4, 2048), top_k, torch.tensor([1.0, 1.0, 0.7, 0.3]).float(), torch.tensor(EXAMPLE_NOISE).float()


SAMPLING = Operator(
    "sampling",
    reference,
    (
        Implementation("npu_top_k_top_p", ascend, on_ascend(FLOATS, operators="full")),
        Implementation("topk", on_host, {"cpu": FLOATS}),
    ),
    examples=examples,
)
