"""Top-k, then top-p, then sampling by Gumbel-max. Each row has its own settings.

logits and noise are (batch, vocabulary) fp32, and top_p is (batch,) fp32. top_k is (batch,) int32 from 1 to MAX_TOP_K,
or None for no top-k. Tokens that tie with the k-th value are kept, as in transformers. It returns (batch,) ids.

Noise is indexed by token id, not by rank. So if two nearly equal logits change their order, each keeps its noise. For a
large vocabulary, making that noise would take the host longer than a step takes the device. Sampling then has two
rounds: it picks a group of ids, and then one id in that group. A row of noise then needs only `noise_width` values, and
the probabilities are the same.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops.contract import FLOATS, Call, Draw, Implementation, Operator, on_ascend

MAX_TOP_K = 1024  # the limit of npu_top_k_top_p. Every device uses it, so all accept the same requests
ONE_ROUND = 4096  # the largest vocabulary that gets one noise value for each id
_GROUP = 256


def noise_width(vocabulary: int) -> int:
    return vocabulary if vocabulary <= ONE_ROUND else _GROUP + -(-vocabulary // _GROUP)


def _draw(kept: Tensor, noise: Tensor) -> Tensor:
    """`kept` holds minus infinity for what the filters dropped."""
    if noise.shape == kept.shape:
        return (kept + noise).argmax(-1)
    vocabulary = kept.shape[1]
    chances = F.pad(kept.softmax(-1), (0, -vocabulary % _GROUP)).unflatten(1, (-1, _GROUP))
    group = (chances.sum(-1).log() + noise[:, _GROUP:]).argmax(-1)
    members = chances.gather(1, group[:, None, None].expand(-1, 1, _GROUP))[:, 0]
    member = (members.log() + noise[:, :_GROUP]).argmax(-1)
    return member.add(group, alpha=_GROUP).clamp(max=vocabulary - 1)  # even NaN must give a valid id


def reference(logits: Tensor, top_k: Tensor | None, top_p: Tensor, noise: Tensor) -> Tensor:
    ranked = logits.sort(-1, descending=True).values
    if top_k is not None:
        ranked = ranked.masked_fill(ranked < ranked.gather(1, top_k.long()[:, None] - 1), -torch.inf)
    chances = ranked.softmax(-1)
    beyond = (chances.cumsum(-1) - chances >= top_p[:, None]) & (top_p[:, None] < 1)
    lowest = ranked.masked_fill(beyond | (ranked == -torch.inf), torch.inf).amin(-1, keepdim=True)
    return _draw(logits.masked_fill(logits < lowest, -torch.inf), noise)


def ascend(logits: Tensor, top_k: Tensor | None, top_p: Tensor, noise: Tensor) -> Tensor:
    """npu_top_k_top_p_sample would save two kernels, but it is documented as unfit for graphs."""
    return _draw(torch.ops.npu.npu_top_k_top_p(logits, top_p, top_k), noise)


def on_host(logits: Tensor, top_k: Tensor | None, top_p: Tensor, noise: Tensor) -> Tensor:
    """On the CPU, reading the settings costs nothing. So this sorts only if some row has a top-p."""
    if min(top_p.tolist()) < 1:
        return reference(logits, top_k, top_p, noise)
    if top_k is None:
        return _draw(logits, noise)
    lowest = logits.topk(max(top_k.tolist())).values.gather(1, top_k.long()[:, None] - 1)
    return _draw(logits.masked_fill(logits < lowest, -torch.inf), noise)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    """The noise is so large that a wrong top-k or top-p cut would change the sampled id."""
    for top_k in (torch.tensor([1, 3, 5, 50], dtype=torch.int32), None):
        yield 3 * draw(4, 2048), top_k, torch.tensor([1.0, 1.0, 0.7, 0.3]).float(), 100 * draw(4, 2048)


SAMPLING = Operator(
    "sampling",
    reference,
    (
        Implementation("npu_top_k_top_p", ascend, on_ascend(FLOATS, operators="full")),
        Implementation("topk", on_host, {"cpu": FLOATS}),
    ),
    examples=examples,
)
