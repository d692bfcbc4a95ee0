"""Samplers that remember each slot's earlier tokens, to keep a language model from repeating itself."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.sampler import Penalties, Sampler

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
    """A token that is already `repeats` times among the last `window` is drawn again. It takes no penalty."""

    draws = 2

    def __init__(self, target: ops.Target, site: str, vocabulary: int, slots: int, window: int, repeats: float) -> None:
        self._next, self._store = (
            target.choose(ops.REPETITION_AWARE, site, torch.float32, vocabulary=vocabulary),
            target.store,
        )
        self._recent, self._repeats = target.zeros(slots, window, dtype=torch.float32), repeats

    def memory(self, seen: Sequence[int], penalty: float) -> Tensor:
        return torch.full(self._recent.shape[1:], -1, dtype=torch.float32)

    def reset(self, slots: Tensor, memories: Tensor) -> None:
        self._store(memories, self._recent, slots)

    def __call__(self, slots: Tensor, bans: Tensor, packed: Tensor, choose: Callable[[Pick], Tensor]) -> Tensor:
        def pick(logits: Tensor) -> Tensor:
            scores = torch.addcmul(bans, logits.float(), packed[0, :, None])
            return self._next(scores, packed[1].int(), packed[2], packed[4:], recent, self._repeats)

        recent = self._recent.index_select(0, slots)
        chosen = choose(pick)
        self._store(torch.cat([recent[:, 1:], chosen.float()[:, None]], 1), self._recent, slots)
        return chosen
