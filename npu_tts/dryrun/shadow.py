"""Runs each operator twice: through torch-npu, for its checks, allocations and launches, then on the CPU for values."""

import enum
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from npu_tts.dryrun import capture, runtime, sabotage, values, vendor
from npu_tts.dryrun.hooks import follow
from npu_tts.dryrun.values import leaves, on_device, on_host
from npu_tts.dryrun.vendor.registry import TRAINING_CHIPS

aten = torch.ops.aten
Key = torch._C.DispatchKey

_NO_VALUES = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten.resize_),
    *(aten.set_, aten._unsafe_view, aten.lift_fresh, aten.record_stream, aten.is_pinned, aten._pin_memory),
    *(aten._local_scalar_dense, aten._has_compatible_shallow_copy_type),
}
# torch-npu reads these results back to size them, and the stand-in never wrote them.
_SIZED_BY_DATA = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive, aten.bincount, aten.equal}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class _Route(enum.Enum):
    UNTOUCHED = enum.auto()
    NO_VALUES = enum.auto()
    VALUES = enum.auto()


@functools.cache
def _route(op: Any) -> _Route | Key:
    """A dispatch key means that the operator is made of others, which are shadowed in its place."""
    if op.namespace in ("prim", "profiler", "c10d"):
        return _Route.UNTOUCHED

    def has(key: Key) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)

    if op._schema.name in vendor.OPERATORS:
        return _Route.VALUES
    if has(Key.CompositeImplicitAutograd) and not has(Key.PrivateUse1):
        return Key.CompositeImplicitAutograd
    if op.namespace not in ("aten", "npu", "atb"):  # a library's own operator, written in Python
        return Key.PrivateUse1 if has(Key.PrivateUse1) else Key.CompositeExplicitAutograd
    if (op.is_view and not has(Key.CompositeImplicitAutograd)) or torch.Tag.inplace_view in op.tags:
        return _Route.UNTOUCHED
    return _Route.NO_VALUES if op.overloadpacket in _NO_VALUES else _Route.VALUES


def _sized_by_data(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if op.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if op.overloadpacket is aten.repeat_interleave and not isinstance(args[-1 if len(args) == 1 else 1], int):
        return kwargs.get("output_size") is None
    return op.overloadpacket in _SIZED_BY_DATA


def _through_torch_npu(op: Any, args: Any, kwargs: dict[str, Any], values_follow: bool) -> Any:
    runtime.library.standin_enter(values_follow)
    try:
        return op(*args, **kwargs)
    finally:
        seen = runtime.library.standin_leave()
        if seen & runtime.ROUND_TRIP:
            runtime.count_fallback()
            runtime.note("cpu_fallback", op._schema.name)
        elif seen & runtime.WAITED:
            runtime.note("blocking_call", op._schema.name)


def _on_cpu_alone(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Counted as one launch and one sync, which is the least that it can cost."""
    runtime.count_launch()
    torch.get_device_module("npu").current_stream().synchronize()
    results = op(*on_host(args), **{name: on_host(value) for name, value in kwargs.items()})
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    placed = [
        torch.empty(r.shape, dtype=r.dtype, device="npu") if isinstance(r, Tensor) else r for r in leaves(results)
    ]
    values.store(on_host(placed), results)
    return tuple(placed) if isinstance(results, tuple) else placed[0]


def _frozen(arg: Any) -> Any:
    """torch-npu reads a 0-d host tensor at the call, as it does a number, so a capture keeps that value."""
    return arg.clone() if isinstance(arg, Tensor) and arg.is_cpu and not arg.dim() else arg


def _with_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    compute = None if op.namespace == "aten" else vendor.admit(op, args, kwargs)
    wrong = sabotage.strike(op.overloadpacket.__name__, sabotage.rows(args), capture.capturing())
    # A generator's twin must be found before torch-npu advances it, and an output only after torch-npu has sized it.
    early = {name: on_host(value) for name, value in kwargs.items() if isinstance(value, torch.Generator)}
    result = _through_torch_npu(op, args, kwargs, values_follow=True)
    outputs = list(leaves(result))
    if op.is_view and outputs[0].untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr():
        return result  # contiguous() or to(), which had nothing to copy
    places = on_host(outputs)
    if op.overloadpacket in (aten.zeros, aten.zero_) and result.is_contiguous():
        capture.issue(functools.partial(values.zero, places[0]))
        return result

    inputs = on_host(args if op is aten.copy_.default else [*map(_frozen, args)])
    options = {name: on_host(value) for name, value in kwargs.items() if name != "pin_memory"} | early
    form = compute or values.cpu_form(op, inputs)
    capture.issue(lambda: values.store(places, form(*inputs, **options)))
    if wrong:
        capture.issue(functools.partial(sabotage.spoil, places, inputs))
    return result


class Shadow(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let torch.compile trace as usual, and shadow the graph that it produces."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        route = _route(op)
        subclassed = any(kind is not Tensor for kind in types)
        if route is _Route.UNTOUCHED or subclassed or not on_device((*args, *kwargs.values())):
            return op(*args, **kwargs)
        if route is _Route.NO_VALUES:
            return _through_torch_npu(op, args, kwargs, values_follow=False)
        if route is not _Route.VALUES:
            with self:
                return op._op_dk(route, *args, **kwargs)
        return (_on_cpu_alone if _sized_by_data(op, args, kwargs) else _with_values)(op, args, kwargs)


def _launch(kind: str, kernel: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    """Stand in for a device kernel from outside torch-npu. `kernel` writes its results into its arguments."""
    runtime.count_launch(kind)
    with _disable_current_modes():
        capture.issue(functools.partial(kernel, *on_host(args), **kwargs))


launch = functools.partial(_launch, "stand_in")


def launch_triton(kernel: Callable[..., object], *args: Any) -> None:
    """The same for one of our own. It would take a host tensor's address for a device's."""
    if runtime.chip_family not in TRAINING_CHIPS or any(isinstance(arg, Tensor) and arg.is_cpu for arg in args):
        message = f"a Triton kernel needs one of the chips {', '.join(TRAINING_CHIPS)}, and every tensor on it"
        runtime.note("contract_violation", message)
        raise vendor.ContractError(f"dry run: {message}")
    wrong = sabotage.strike(f"triton.{kernel.__name__}", sabotage.rows(args), capture.capturing())
    _launch("triton", kernel, *args)
    if wrong:
        with _disable_current_modes():
            capture.issue(functools.partial(sabotage.spoil, on_host(args[-1:]), ()))


@functools.cache
def attach() -> Shadow:
    """Shadow this thread and every later one, for good. The cache keeps the mode alive."""
    thread: Any = threading.Thread
    bootstrap = thread._bootstrap_inner

    def shadowed_bootstrap(self: threading.Thread) -> None:
        mode = Shadow()
        torch._C._push_on_torch_dispatch_stack(mode)
        try:
            bootstrap(self)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    thread._bootstrap_inner = shadowed_bootstrap
    npu = torch.get_device_module("npu")
    capture.attach(npu)
    for owner in (npu, npu.Stream, npu.Event):
        follow(owner, "synchronize", lambda *args: runtime.note("blocking_call", "synchronize"))
    runtime.library.standin_attach()
    return Shadow().__enter__()
