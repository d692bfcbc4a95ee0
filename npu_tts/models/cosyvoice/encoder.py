"""Turns tokens into the conditions of the flow: each frame's content, the speaker, and the clip's mel."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.layers.flow_cache import SITE
from npu_tts.layers.linear import Linear
from npu_tts.models.checkpoint import Read, pair
from npu_tts.models.cosyvoice.config import BLOCK, FRAMES_A_TOKEN, LOOKAHEAD, MELS, Config
from npu_tts.models.cosyvoice.conformer import SPAN, UpsamplingConformer
from npu_tts.models.flow import Call, FlowRoom
from npu_tts.ops import PAGE, Target

CONDITIONS = 3 * MELS
_BEFORE = 2  # the earlier tokens that the second convolution reads


def _unpadded_conv(target: Target, weight: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
    linear = Linear(target, SITE, weight.flatten(1), several=True, bias=bias)
    return lambda x: linear(x.unfold(1, weight.shape[2], 1).flatten(2))


class Encoder:
    """Both versions begin with two convolutions that look ahead. Version 3 then only repeats each token."""

    def __init__(self, target: Target, config: Config, read: Read, room: FlowRoom) -> None:
        table, conformer = read("input_embedding.weight").float(), config.flow.encoder
        self._conformer = conformer and UpsamplingConformer(target, conformer, read, room)
        if conformer:  # its first layers see one token at a time, so they are folded into the table
            table = F.layer_norm(
                F.linear(table, *pair(read, "encoder.embed.out.0")), table.shape[1:], *pair(read, "encoder.embed.out.1")
            )
            table = table * math.sqrt(table.shape[1])
        self._table, self._nothing, self._scratch = target.put(F.pad(table, (0, 0, 0, 1))), len(table), room.scratch
        name = "encoder." * bool(conformer) + "pre_lookahead_layer.conv"
        self._ahead, self._back = (_unpadded_conv(target, *pair(read, f"{name}{each}")) for each in (1, 2))
        self._speaker = [each.numpy() for each in pair(read, "spk_embed_affine_layer")]
        self.tables = [self._conformer.tables] if self._conformer else []

    def inputs(self, call: Call) -> tuple[Tensor, ...]:
        batch, frames, *_ = call.shape
        places = call.frames()[:, :1] // FRAMES_A_TOKEN + np.arange(-_BEFORE, frames // FRAMES_A_TOKEN + LOOKAHEAD)
        ids, given = np.full(places.shape, self._nothing), np.zeros((batch, frames, 2 * MELS), np.float32)
        for row, (_, utterance, start, _, _) in enumerate(call.rows):
            if utterance:
                known = (places[row] >= 0) & (places[row] < len(utterance.tokens))
                ids[row, known] = np.array(utterance.tokens)[places[row, known]]
                speaker, mel = utterance.prompt.speaker, utterance.prompt.mel[start : start + frames]
                given[row, :, :MELS] = self._speaker[0] @ (speaker / np.linalg.norm(speaker)) + self._speaker[1]
                given[row, : len(mel), MELS:] = mel
        arrays = [ids, (places >= 0)[:, :-LOOKAHEAD, None], given]
        if self._conformer:
            pages, window = call.addresses(self._scratch, SPAN)
            cells = (pages[:, :, None] * PAGE + np.arange(PAGE)).reshape(batch, -1)
            arrays += window, cells, call.ends(BLOCK * FRAMES_A_TOKEN), call.frames()[:, :1]
        return tuple(torch.from_numpy(np.ascontiguousarray(array)) for array in arrays)

    def __call__(self, ids: Tensor, begun: Tensor, given: Tensor, *places: Tensor) -> Tensor:
        x = F.embedding(ids, self._table)
        x = self._back(F.leaky_relu(self._ahead(x)) * begun) + x[:, _BEFORE:-LOOKAHEAD]
        if self._conformer:
            content = self._conformer(x, *places)
        else:
            content = x[:, :, None].expand(-1, -1, FRAMES_A_TOKEN, -1).flatten(1, 2)
        return torch.cat([content, given.to(content.dtype)], 2)
