"""Top-k, then top-p, then a draw by Gumbel-max, each row with its own settings.

logits and noise are (batch, vocabulary) fp32, top_p is (batch,) fp32, and top_k is (batch,) int32 within
1..MAX_TOP_K, or None for no top-k. Ties with the k-th value stay in, as in transformers. Returns (batch,) ids.

Noise is indexed by token id, not by rank, so two near-equal logits that swap places do not swap their luck.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npu_tts.ops.contract import FLOATS, Call, Draw, Form, Operator

MAX_TOP_K = 1024  # npu_top_k_top_p's limit, held on every device so that a request is valid on all or on none


def reference(logits: Tensor, top_k: Tensor | None, top_p: Tensor, noise: Tensor) -> Tensor:
    ranked = logits.sort(-1, descending=True).values
    if top_k is not None:
        ranked = ranked.masked_fill(ranked < ranked.gather(1, top_k.long()[:, None] - 1), -torch.inf)
    chances = ranked.softmax(-1)
    beyond = (chances.cumsum(-1) - chances >= top_p[:, None]) & (top_p[:, None] < 1)
    lowest = ranked.masked_fill(beyond | (ranked == -torch.inf), torch.inf).amin(-1, keepdim=True)
    return (logits.masked_fill(logits < lowest, -torch.inf) + noise).argmax(-1)


def ascend(logits: Tensor, top_k: Tensor | None, top_p: Tensor, noise: Tensor) -> Tensor:
    """npu_top_k_top_p_sample would save two kernels, but it is documented as unfit for graphs."""
    return (torch.ops.npu.npu_top_k_top_p(logits, top_p, top_k) + noise).argmax(-1)


def on_host(logits: Tensor, top_k: Tensor | None, top_p: Tensor, noise: Tensor) -> Tensor:
    """The CPU may read the settings, so it sorts only if some row has a top-p."""
    if min(top_p.tolist()) < 1:
        return reference(logits, top_k, top_p, noise)
    if top_k is None:
        return (logits + noise).argmax(-1)
    lowest = logits.topk(max(top_k.tolist())).values.gather(1, top_k.long()[:, None] - 1)
    return (logits + noise).masked_fill_(logits < lowest, -torch.inf).argmax(-1)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    """The noise is so loud that a cut in the wrong place would change the draw."""
    for top_k in (torch.tensor([1, 3, 5, 50], dtype=torch.int32), None):
        yield 3 * draw(4, 2048), top_k, torch.tensor([1.0, 1.0, 0.7, 0.3]).float(), 100 * draw(4, 2048)


SAMPLING = Operator(
    "sampling",
    reference,
    (Form("npu_top_k_top_p", ascend, {"910B": FLOATS, "A3": FLOATS}), Form("topk", on_host, {"cpu": FLOATS})),
    examples=examples,
)
