"""Samplers that remember each slot's earlier tokens, to keep a language model from repeating itself."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.sampler import Penalties, Sampler
from npu_tts.ops.sampling import draw_kept

Pick = Callable[[Tensor], Tensor]  # logits (batch, vocabulary) to ids (batch,)


class SlotSampler(Protocol):
    draws: int  # the numbers of noise that one token takes

    def memory(self, seen: Sequence[int], penalty: float) -> Tensor:
        """On the host: what a slot remembers after a prompt with these tokens. It is one row in fp32."""

    def reset(self, slots: Tensor, memories: Tensor) -> None: ...

    def __call__(self, slots: Tensor, bans: Tensor, packed: Tensor, choose: Callable[[Pick], Tensor]) -> Tensor:
        """Returns the ids that `choose` gives for this sampler's pick, and remembers them. `packed` is from `pack`."""


class PenaltySampler:
    """Samples as transformers does: a repetition penalty, the temperature, top-k and then top-p."""

    draws = 1

    def __init__(self, target: ops.Target, site: str, vocabulary: int, slots: int) -> None:
        self._vocabulary, self._sampler = vocabulary, Sampler(target, site, vocabulary, guarded=True)
        self._penalties = Penalties(target, slots, vocabulary)

    def memory(self, seen: Sequence[int], penalty: float) -> Tensor:
        factors = torch.ones(self._vocabulary, dtype=torch.float32)
        factors[list(seen)] = penalty
        return factors

    def reset(self, slots: Tensor, memories: Tensor) -> None:
        self._penalties.reset(slots, memories)

    def __call__(self, slots: Tensor, bans: Tensor, packed: Tensor, choose: Callable[[Pick], Tensor]) -> Tensor:
        rows, guards = self._sampler.rows(packed), ops.Guards(self._penalties.of(slots), bans)
        chosen = choose(lambda logits: self._sampler(logits, rows, 0, guards))
        self._penalties.note(slots, chosen, rows.penalty)
        return chosen


class RepetitionAwareSampler:
    """VALL-E 2's sampling. A token that is already `repeats` times among the last `window` is drawn again.

    The first draw is from the tokens that pass both top-k and top-p, each judged on the whole distribution. The second
    is from all the other tokens. With a top-k of 1, both take the likeliest. Every row needs a top-k.
    """

    draws = 2

    def __init__(self, target: ops.Target, site: str, vocabulary: int, slots: int, window: int, repeats: float) -> None:
        self._filtered, self._store = target.choose(ops.SAMPLING, site, torch.float32), target.store
        self._recent, self._repeats = target.zeros(slots, window, dtype=torch.float32), repeats
        self._ids = torch.arange(vocabulary, dtype=torch.float32).to(target.device)

    def memory(self, seen: Sequence[int], penalty: float) -> Tensor:
        return torch.full(self._recent.shape[1:], -1, dtype=torch.float32)

    def reset(self, slots: Tensor, memories: Tensor) -> None:
        self._store(memories, self._recent, slots)

    def __call__(self, slots: Tensor, bans: Tensor, packed: Tensor, choose: Callable[[Pick], Tensor]) -> Tensor:
        inverse_temperature, top_k, top_p, _, *noise = packed
        recent, ranks = self._recent.index_select(0, slots), self._ids[: ops.MAX_TOP_K]

        def pick(logits: Tensor) -> Tensor:
            scores = torch.addcmul(bans, logits.float(), inverse_temperature[:, None])
            # The operator's top-p is a share of what top-k has left.
            left = scores.softmax(1).topk(len(ranks)).values.masked_fill_(ranks >= top_k[:, None], 0).sum(1)
            first = self._filtered(scores, top_k.int(), (top_p / left).clamp_(max=1), noise[0])
            drawn = first.float()[:, None]
            others = scores.masked_fill(self._ids == drawn, -torch.inf)
            second = torch.where(top_k == 1, others.argmax(1), draw_kept(others, noise[1]))
            return torch.where((recent == drawn).sum(1, dtype=torch.float32) >= self._repeats, second, first)

        chosen = choose(pick)
        self._store(torch.cat([recent[:, 1:], chosen.float()[:, None]], 1), self._recent, slots)
        return chosen
