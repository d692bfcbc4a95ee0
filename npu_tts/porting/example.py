"""Runs a model once on the user's example, and compares each swap with the code that it replaces."""

import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from npu_tts.errors import InputError
from npu_tts.porting.swap import Swap


def audit(model: nn.Module, example: Any, swaps: Sequence[Swap]) -> None:
    """Set `failed_audit` on each swap that differs. The model continues with its own results, so no error spreads."""
    for swap in swaps:
        swap.audited = True
    try:
        with _state_restored(model), torch.no_grad():
            given = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else copy.deepcopy(x), example)
            if isinstance(given, Mapping):
                model(**given)
            else:
                model(*given if isinstance(given, tuple) else (given,))
    except Exception as error:
        raise InputError(
            f"The module fails on the example with {type(error).__name__}: {error}. "
            "Give a tensor, a tuple of arguments or a dict of keyword arguments."
        ) from error
    finally:
        for swap in swaps:
            swap.audited = False


@contextmanager
def _state_restored(model: nn.Module) -> Iterator[None]:
    """Afterwards, restore the global random generators and each module's attributes and buffers."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in {tensor.device for tensor in model.parameters() if tensor.device.type in ("npu", "cuda")}:
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        for module in model.modules():
            for holder in (vars(module), *vars(module).values()):
                if isinstance(holder, dict | list):
                    stack.callback(_refill, holder, holder.copy())
            for tensor in (*module._buffers.values(), *vars(module).values()):
                if isinstance(tensor, Tensor) and not tensor.requires_grad:
                    stack.callback(_rewrite, tensor, tensor.clone())
        yield


def _rewrite(tensor: Tensor, values: Tensor) -> None:
    if not tensor.is_meta and not torch.equal(tensor, values):
        with torch.inference_mode(tensor.is_inference()):
            tensor.resize_as_(values).copy_(values)


def _refill(holder: Any, content: Any) -> None:
    holder.clear()
    (holder.update if isinstance(holder, dict) else holder.extend)(content)
