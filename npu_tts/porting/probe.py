"""Runs a model's own code on sample input, on the host and without changing the model.

Samples cannot rule out a clamp at a value that is larger than they are. So the code may call only smooth arithmetic:
two such formulas that agree on random input agree everywhere. It must also make the same calls for a very long input as
for a short one.
"""

import copy
import dis
import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from npu_tts.ops.compare import LIMIT, LIMIT_BETWEEN_TWO, distance
from npu_tts.ops.contract import Kernel
from npu_tts.porting.swap import SCALARS, Attached, Declined, declined

SHORT, LONG = 5, 1 << 20
_COPIES = frozenset({"clone", "copy", "_to_copy", "_unsafe_view", "empty_like", "ones_like", "scalar_tensor"})
_ARITHMETIC = _COPIES | {"add", "sub", "rsub", "neg", "mul", "div", "reciprocal", "pow", "addcmul", "cat", "stack"}
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}

_Formula = TypeVar("_Formula")


class Probe(TorchDispatchMode):
    """Draws seeded samples, and records what the code calls on them."""

    def __init__(self, *allowed: str) -> None:
        super().__init__()
        self._allowed = _ARITHMETIC.union(allowed)
        self._generator = torch.Generator().manual_seed(0)
        self.calls: list[str] = []
        self.constants: set[float] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        name = op.overloadpacket.__name__.removesuffix("_")
        if torch.Tag.nondeterministic_seeded in op.tags and "scaled_dot_product" not in name:
            raise Declined("it draws random numbers, as dropout does in training mode")
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.calls.append(name)
            self.constants.update(arg for arg in args if type(arg) is float)
        elif name == "slice" and result.shape != args[0].shape:
            self.calls.append(name)
        return result

    def draw(self, *shape: int, dtype: torch.dtype = torch.float32, scale: float = 1.0, meta: bool = False) -> Tensor:
        if meta:
            return torch.empty(shape, dtype=dtype, device="meta")
        return (scale * torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")).to(dtype)

    def run(self, function: Kernel, *args: Any, **kwargs: Any) -> Any:
        """Call the model's code. Decline if it changes its arguments or the module that it belongs to."""
        watched = args, kwargs, getattr(function, "__self__", None)
        before = _state(watched)
        try:
            with _host_generators_kept(), torch.jit.optimized_execution(False), self:
                result = function(*args, **kwargs)
        except Exception as error:
            raise declined(error) from None
        if _state(watched) != before:
            raise Declined("it keeps state, or writes into its input")
        return result

    @property
    def epsilons(self) -> list[float]:
        """The constants that may be an epsilon, the smallest first."""
        return sorted(each for each in self.constants if 0 < each < 1)

    def formula(self, candidates: Iterable[_Formula], fits: Callable[[_Formula], bool], otherwise: str) -> _Formula:
        """The first candidate that fits the samples. Samples prove a formula only if the code is smooth."""
        if (found := next(filter(fits, candidates), None)) is None:
            raise Declined(f"{otherwise} on sample input")
        self.require_smooth()
        return found

    def require_smooth(self) -> None:
        if others := sorted(set(self.calls) - self._allowed - {"slice"}):
            raise Declined(f"it also calls {', '.join(others)}, which could matter beyond the samples")

    def require_any_length(self, run_on_meta: Callable[[int], Any]) -> None:
        """Decline if the calls depend on the length. `run_on_meta` calls `run` on meta tensors of a given length."""
        traces = []
        for length in (1, SHORT, LONG):
            self.calls, self.constants = [], set()
            with suppress(Declined):  # the calls before a failure are compared too
                run_on_meta(length)
            traces.append(([name for name in self.calls if name not in _COPIES], self.constants))
        if traces.count(traces[0]) != len(traces):
            raise Declined("what it does depends on the input's length")


@contextmanager
def on_host() -> Iterator[None]:
    """Set the same autograd, autocast and device modes for every probe, whatever the caller has set."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        yield


@contextmanager
def _host_generators_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        now = np.random.get_state()
        if random.getstate() != python or now[2:] != numpy[2:] or not np.array_equal(now[1], numpy[1]):  # type: ignore
            random.setstate(python)
            np.random.set_state(numpy)
            raise Declined("it draws random numbers")


def agree(got: Any, want: Any) -> bool:
    """Whether the model's result `got` is the operator's, within the rounding of its dtype."""
    ours, theirs = tree_leaves(want), tree_leaves(got)
    if type(got) is not type(want) or len(ours) != len(theirs):
        return False
    return all(_close(a, b) if isinstance(b, Tensor) else a is b for a, b in zip(theirs, ours, strict=True))


def _close(got: Any, want: Tensor) -> bool:
    if not isinstance(got, Tensor) or not got.is_cpu or got.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return False
    coarser = min(got.dtype, want.dtype, key=lambda dtype: dtype.itemsize)
    return distance(got.to(coarser), want) <= (LIMIT if coarser is torch.float32 else LIMIT_BETWEEN_TWO)


def scales(*dtypes: torch.dtype) -> Sequence[float]:
    """Sizes of sample input, from so small that the epsilon dominates to so large that a cap would show."""
    return (1.0, 1e-3, 30.0) if torch.float16 in dtypes else (1.0, 1e-3, 1e-6, 1e4)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """The module's own parameters and buffers, without those of its children."""
    return {name: value for name, value in (module._parameters | module._buffers).items() if value is not None}


def bare_copy(module: nn.Module, tensors: Mapping[str, Tensor] | None = None) -> Any:
    """Copy a module without its hooks and swaps. The copy gets these `tensors`, and all others are meta tensors."""

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        return copy.copy(value) if _is_record(value) or isinstance(value, list | dict | set) else value

    copied_module = object.__new__(type(module))
    nn.Module.__init__(copied_module)
    for name, value in vars(module).items():
        if name not in _MODULE_INTERNALS and not isinstance(value, Attached):
            mine = inspect.ismethod(value) and value.__self__ is module
            vars(copied_module)[name] = value.__func__.__get__(copied_module) if mine else copied(value)
    for name, value in (module._parameters | module._buffers).items():
        copied_module._buffers[name] = tensors[name] if tensors and name in tensors else copied(value)
    copied_module._modules.update(
        {name: None if child is None else bare_copy(child) for name, child in module._modules.items()}
    )
    return copied_module


def _is_record(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not inspect.ismodule(value)


def _state(value: Any, depth: int = 4) -> Any:
    """Return a value that changes if `value` is changed."""
    if type(value) in SCALARS:
        return repr(value)
    if isinstance(value, Tensor):
        return id(value), value._version
    if isinstance(value, nn.Module) and depth:
        own = [item for name, item in vars(value).items() if name not in _MODULE_INTERNALS]
        return [_state(item, 2) for item in (*own, *value._buffers.values(), *value.children())]
    if _is_record(value):
        value = vars(value)
    if depth and isinstance(value, list | tuple | set | dict):
        return [_state(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value)]
    return id(value)


def require_no_stores(function: Any) -> None:
    """Decline code that may set an attribute or a global. A copy of the module cannot protect those."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code and any(step.opname in ("STORE_ATTR", "STORE_GLOBAL") for step in dis.get_instructions(code)):
        raise Declined("it keeps state")
