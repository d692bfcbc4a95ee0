"""The two language models and the local encoder: their prefill, and the step that makes a patch for every slot."""

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.graph import Buckets
from npu_tts.layers.kv_cache import PagedCache
from npu_tts.layers.transformer import Rotary, Rotation, Stack
from npu_tts.models.checkpoint import Weights, pair
from npu_tts.models.probe import choose
from npu_tts.models.voxcpm.config import Config
from npu_tts.models.voxcpm.flow import Flow
from npu_tts.ops import CacheView, Target
from npu_tts.tracing import stage

CLIP_BLOCK = 64  # patches of prompts that one call embeds


def quantise(x: Tensor, steps: int) -> Tensor:
    """To whole numbers within -steps..steps. Like a sampled code, this turns a last-bit difference into a large one."""
    return (x.tanh() * steps).round()


class VoxModel:
    status_width = 3  # the logits of "go on" and "stop", and a checksum of the new state

    def __init__(self, target: Target, config: Config, read: Weights, buckets: Buckets, flow_steps: int) -> None:
        def linear(name: str) -> list[Tensor]:
            return [*map(target.put, pair(read, name))]

        self._config, self._store = config, target.store
        width, slots, patch = config.base.width, buckets.slots, (config.patch, config.vae.latent)
        self._words = target.put(read("base_lm.embed_tokens.weight")).mul_(config.embedding_gain)
        self._base = Stack(target, config.base, read, "base_lm.", "base LM")
        self._residual = Stack(target, config.residual, read, "residual_lm.", "residual LM")
        self._rotary = Rotary(target, config.base, buckets.capacity)
        self._fsq_in = linear("fsq_layer.in_proj")
        weight, bias = pair(read, "fsq_layer.out_proj")
        self._fsq_out = target.put(weight.float() / config.fsq_steps), target.put(bias)
        self._fusion = linear("fusion_concat_proj") if config.version == 2 else None
        self._stop, self._stop_head = linear("stop_proj"), target.put(read("stop_head.weight"))
        self._flow = Flow(target, config, read, buckets.batches, flow_steps)

        self._encoder = Stack(
            target, config.encoder, read, "feat_encoder.encoder.", "local encoder", False, positions=config.patch + 1
        )
        self._encoder_in, self._encoder_out = linear("feat_encoder.in_proj"), linear("enc_to_lm_proj")
        self._summary = target.put(read("feat_encoder.special_token")[0])
        rotary = Rotary(target, config.encoder, config.patch + 1)
        self._encoder_rotations = {n: rotary.constant(n, 0, config.patch + 1) for n in (*buckets.batches, CLIP_BLOCK)}

        self.blank_frame = torch.zeros(patch, dtype=torch.float32)
        self.weight_bytes = {
            "flow solve": self._flow.weight_bytes,
            "local encoder": self._encoder.nbytes,
            "base LM": self._base.nbytes,
            "residual LM": self._residual.nbytes,
        }
        self.caches = [base := PagedCache(target, config.base, buckets)]
        self.caches.append(PagedCache(target, config.residual, buckets, base.table))
        self._states = [target.zeros(slots, width) for _ in self.caches]  # each model's, at a slot's last position
        self._previous = target.zeros(slots, *patch)
        # The embedded patches of the chunks that are being read. The rows from `spare_place` on take a block's padding.
        self.spare_place = max(shape.size * buckets.prefill_batches(shape)[-1] for shape in buckets.prefill_shapes())
        self._clip_embeddings = target.zeros(self.spare_place + CLIP_BLOCK, width)

    def embed_clip(self, places: Tensor, patches: Tensor) -> None:
        """Embed patches (CLIP_BLOCK, patch, latent) for the next `prefill`, at their places in batch * size."""
        self._store(self._embed(patches.to(self._clip_embeddings.dtype)), self._clip_embeddings, places)

    def prefill(
        self,
        slots: Tensor,
        positions: Tensor,
        last: Tensor,
        tokens: Tensor,
        audio: Tensor,
        previous: Tensor,
        length: int,
    ) -> None:
        """tokens (batch, size); audio (batch, size, 1), True at each patch; previous (batch, patch, latent)."""
        embedded = self._clip_embeddings[: tokens.numel()].unflatten(0, tokens.shape).masked_fill(~audio, 0)
        x = torch.where(audio, embedded, F.embedding(tokens, self._words))
        place = self._rotary(positions), self.caches[0].view(slots, positions, length)
        base = self._advance_base(x, audio, *place)
        for kept, states in zip(self._states, (base, self._advance_residual(base, embedded, *place)), strict=True):
            self._store(states.flatten(0, 1).index_select(0, last), kept, slots)
        self._store(previous.to(self._previous.dtype), self._previous, slots)

    def frame(self, control: Tensor, guidance: Tensor, noise: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Solve for a patch and feed it back. control (2, batch) holds each row's slot and position.

        The logits of the status come from the state that made this patch: they say whether it is the last.
        """
        slots, positions = control
        with stage("flow solve"):
            before = [kept.index_select(0, slots) for kept in self._states]
            solved = self._flow(before[0], before[1], self._previous.index_select(0, slots), noise, guidance)
            patch = choose("patch", solved)
            self._store(patch, self._previous, slots)
        with stage("local encoder"):
            embedded = self._embed(patch)[:, None]
        with stage("base LM"):
            stop = F.linear(choose("stop", F.silu(F.linear(before[0], *self._stop))), self._stop_head)
            place = self._rotary(positions[:, None]), self.caches[0].view(slots, positions[:, None], length)
            base = self._advance_base(embedded, None, *place)
            self._store(base[:, 0], self._states[0], slots)
        with stage("residual LM"):
            residual = choose("residual state", self._advance_residual(base, embedded, *place))
            self._store(residual[:, 0], self._states[1], slots)
            return patch.float(), torch.cat([stop.float(), residual.sum(2, dtype=torch.float32)], 1)

    def _embed(self, patches: Tensor) -> Tensor:
        """(n, patch, latent) to (n, width): the local encoder's output at a summary token, which it puts first."""
        x = torch.cat([self._summary.expand(len(patches), -1, -1), F.linear(patches, *self._encoder_in)], 1)
        return F.linear(self._encoder(x, self._encoder_rotations[len(patches)])[:, 0], *self._encoder_out)

    def _advance_base(self, x: Tensor, audio: Tensor | None, rotation: Rotation, view: CacheView) -> Tensor:
        """The state is quantised at the `audio` positions, or at all positions if that is None."""
        raw = self._base(x, rotation, self.caches[0].layers, view)
        levels = choose("base state", F.linear(raw, *self._fsq_in), lambda x: quantise(x, self._config.fsq_steps))
        base = F.linear(levels, *self._fsq_out)
        return base if audio is None else torch.where(audio, base, raw)

    def _advance_residual(self, base: Tensor, embedded: Tensor, rotation: Rotation, view: CacheView) -> Tensor:
        x = F.linear(torch.cat([base, embedded], 2), *self._fusion) if self._fusion else base + embedded
        return self._residual(x, rotation if self._config.residual_rope else None, self.caches[1].layers, view)
