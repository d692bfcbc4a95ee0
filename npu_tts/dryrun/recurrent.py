"""CPU code for recurrent layers. torch-npu packs sequences with their padding, as (steps x batch, ...)."""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> Tensor:
    return (x.transpose(0, 1) if batch_first else x)[: int(lengths[0])].flatten(0, 1)


def _lstm(data: Tensor, batch_sizes: Tensor, *args: Any) -> tuple[Tensor, ...]:
    used = (torch.arange(int(batch_sizes[0])) < batch_sizes[:, None]).flatten()
    output, *state = aten.lstm.data(data[used], batch_sizes, *args)
    return output.new_zeros(len(data), output.shape[1]).index_put_((used,), output), *state


def _gru_cell(gates: Tensor, hidden_gates: Tensor, hidden: Tensor, bias: Any = None, hidden_bias: Any = None) -> Tensor:
    """The CPU has no such kernel."""
    if bias is not None:
        gates, hidden_gates = gates + bias, hidden_gates + hidden_bias
    (reset, update, new), (old_reset, old_update, old_new) = gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    candidate = (new + (reset + old_reset).sigmoid() * old_new).tanh()
    return candidate.lerp(hidden, (update + old_update).sigmoid())


ON_CPU: dict[Any, Any] = {
    aten._pack_padded_sequence.default: _pack,
    aten.lstm.data: _lstm,
    aten._thnn_fused_gru_cell.default: _gru_cell,
}
