"""The talker: its prefill, and the step that makes one whole frame of codes for every slot."""

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.graph import Buckets
from npu_tts.graph.buckets import MAX_PREFILL_ROWS
from npu_tts.layers.kv_cache import PagedCache
from npu_tts.layers.linear import Linear
from npu_tts.layers.sampler import Penalties, Sampler
from npu_tts.layers.transformer import Rotary, Stack
from npu_tts.models.checkpoint import Weights, pair
from npu_tts.models.probe import choose
from npu_tts.models.qwen3_tts.config import Config
from npu_tts.models.qwen3_tts.predictor import Predictor
from npu_tts.ops import EMBEDDING_SUM, Guards, Target
from npu_tts.tracing import stage

MIN_FRAMES = 2  # the reference implementation forbids an earlier end


class Talker:
    status_width = 1

    def __init__(self, target: Target, config: Config, read: Weights, buckets: Buckets) -> None:
        self._config, self._store = config, target.store
        shape, slots = config.talker, buckets.slots
        books = [read(f"talker.code_predictor.model.codec_embedding.{i}.weight") for i in range(config.groups - 1)]
        spare = books[0].new_zeros(1 + MAX_PREFILL_ROWS, shape.width)  # a blank row, and one for each prompt's speaker
        self._table = target.put(torch.cat([read("talker.model.codec_embedding.weight"), *books, spare]))
        self._offsets = target.put(torch.tensor(config.code_offsets))
        self._embed = target.choose(EMBEDDING_SUM, "talker", groups=config.groups, width=shape.width)
        self._text_table = target.put(read("talker.model.text_embedding.weight"))
        self._text_mlp = [[*map(target.put, pair(read, f"talker.text_projection.linear_fc{i}"))] for i in (1, 2)]
        self._stack = Stack(target, shape, read, "talker.model.", "talker")
        self._head = Linear(target, "talker", read("talker.codec_head.weight"))
        self._rotary = Rotary(target, shape, buckets.capacity)
        self._sample_first = Sampler(target, "talker", config.first_vocab, guarded=True)
        self._predictor = Predictor(target, config, read, self._table, buckets.batches)
        self._sample_rest = Sampler(target, "predictor", config.code_vocab)

        bans = torch.zeros(2, config.first_vocab)  # row 0 applies before the speech may end, and row 1 after
        bans[:, config.code_vocab :] = -torch.inf
        bans[1, config.tokens.eos] = 0
        self._bans = bans.to(target.device)

        self.blank_frame = torch.zeros(config.groups, dtype=torch.long)
        own = self._stack.nbytes + self._head.nbytes + sum(weight.nbytes for weight, _ in self._text_mlp)
        self.weight_bytes = {"talker": own, "code predictor": self._predictor.weight_bytes}
        self.caches = [PagedCache(target, shape, buckets)]
        self._states = target.zeros(slots, shape.width)  # after the final norm, at each slot's last position
        self._penalties = Penalties(target, slots, config.first_vocab)

    def prefill(
        self, slots: Tensor, positions: Tensor, last: Tensor, text: Tensor, rows: Tensor, speakers: Tensor, length: int
    ) -> None:
        """text (batch, size), rows (batch, size, groups) of the codec table, and speakers (batch, width)."""
        self._table[self._config.blank_row + 1 :][: len(slots)].copy_(speakers)
        states = self._advance(slots, positions, text, rows, None, length)
        self._store(states.flatten(0, 1).index_select(0, last), self._states, slots)
        self._penalties.reset(slots)

    def frame(self, control: Tensor, for_first: Tensor, for_rest: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Sample a frame and feed it back.

        control (4, batch): slot, position, text id, and 1 if the speech may end. for_first and for_rest are the packed
        sampling of the first code and of the rest.
        Returns the codes (batch, groups) and a checksum (batch, 1) of every logit and of the new state.
        """
        slots, positions, text, may_end = control
        with stage("talker"):
            first, rest = self._sample_first.rows(for_first), self._sample_rest.rows(for_rest)
            state = self._states.index_select(0, slots)
            logits = [self._head(state)]
            guards = Guards(self._penalties.of(slots), self._bans.index_select(0, may_end))
            code = choose("first code", logits[0], lambda scores: self._sample_first(scores, first, 0, guards))
            self._penalties.note(slots, code, first.penalty)

        def pick(group: int, scores: Tensor) -> Tensor:
            logits.append(scores)
            return choose("later codes", scores, lambda scores: self._sample_rest(scores, rest, group - 1))

        codes = self._predictor(state, code, pick)
        with stage("talker"):
            states = self._advance(slots, positions[:, None], text[:, None], codes[:, None], self._offsets, length)
            self._store(states[:, 0], self._states, slots)
            return codes, torch.cat([*logits, states[:, 0]], 1).sum(1, keepdim=True, dtype=torch.float32)

    def _advance(
        self, slots: Tensor, positions: Tensor, text: Tensor, rows: Tensor, offsets: Tensor | None, length: int
    ) -> Tensor:
        words = F.linear(F.silu(F.linear(F.embedding(text, self._text_table), *self._text_mlp[0])), *self._text_mlp[1])
        x = self._embed(rows, self._table, offsets, words)
        (cache,) = self.caches
        return self._stack(x, self._rotary(positions), cache.layers, cache.view(slots, positions, length))
