"""The dispatch mode. It runs each operator twice.

First torch-npu runs it, which gives its checks, allocations and launches. Then the CPU computes its values.
"""

import enum
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from npu_tts.costmodel.work import of_triton
from npu_tts.dryrun import (
    above_autograd,
    antipatterns,
    capture,
    clock,
    data_dependent,
    data_shapes,
    findings,
    frames,
    generators,
    injection,
    keyed_counts,
    launch_log,
    limits,
    runtime,
    step_counts,
    transfer,
    values,
    vendor,
)
from npu_tts.dryrun.hooks import after_call
from npu_tts.dryrun.values import leaves, on_device, on_host
from npu_tts.platform import chips, host
from npu_tts.platform.imports import after_import

aten = torch.ops.aten
Key = torch._C.DispatchKey

_NO_VALUES = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten.resize_),
    *(aten.set_, aten._unsafe_view, aten.record_stream, aten.is_pinned, aten._pin_memory),
    *(aten._local_scalar_dense, aten._has_compatible_shallow_copy_type),
}
_TRITON_CHIPS = chips.names(triton=True)
_UNUSABLE = object()
_CHECKS = (RuntimeError, torch.linalg.LinAlgError)  # what torch raises about a value


class _Route(enum.Enum):
    UNTOUCHED = enum.auto()
    NO_VALUES = enum.auto()
    VALUES = enum.auto()


@functools.cache
def _route(op: Any) -> _Route | Key:
    """A dispatch key means that the operator is made of others, and the mode handles those instead."""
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
    if op is aten._pad_packed_sequence.default:
        return Key.PrivateUse1
    if op is aten.lift_fresh.default:  # a view, but the only sign of an upload by `torch.tensor`
        return _Route.NO_VALUES
    if (op.is_view and not has(Key.CompositeImplicitAutograd)) or torch.Tag.inplace_view in op.tags:
        return _Route.UNTOUCHED
    return _Route.NO_VALUES if op.overloadpacket in _NO_VALUES else _Route.VALUES


def _through_torch_npu(op: Any, args: Any, kwargs: dict[str, Any], values_follow: bool, instead: Any = None) -> Any:
    """The result from torch-npu. It is _UNUSABLE if it depends on what a kernel wrote, as kernels write nothing."""
    runtime.library.standin_enter(values_follow)
    try:
        result = (instead or op._op)(*args, **kwargs)
    except BaseException as error:
        seen, result = runtime.library.standin_leave(), _UNUSABLE
        if capture.capturing():
            antipatterns.refused_in_capture(error)
            raise
        if not (values_follow and seen & runtime.DOWNLOADED and op.namespace == "aten" and type(error) in _CHECKS):
            raise
    else:
        seen = runtime.library.standin_leave()
    if seen:
        if seen & (runtime.REFUSED | runtime.LEGACY):
            limits.check(op, args, seen)
        antipatterns.after_torch_npu(op, seen)
    return _UNUSABLE if instead or (seen & runtime.SIZED and data_dependent.is_replaced(op)) else result


def _by_value(arg: Any) -> Any:
    """torch-npu reads a 0-d host tensor at the call, as it does a number, so a capture keeps that value."""
    return arg.clone() if isinstance(arg, Tensor) and arg.is_cpu and not arg.dim() else arg


def _with_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    compute = None if op.namespace == "aten" else vendor.check_call(op, args, kwargs)
    wrong = injection.inject(op.overloadpacket.__name__, injection.rows(args), capture.capturing())
    # Read the generator before torch-npu advances it, and the outputs after torch-npu has sized them.
    generator = generators.before_draw(args, kwargs) if generators.is_random(op) else None
    instead = data_dependent.prepare(op, args, kwargs) if op.overloadpacket in data_dependent.OPERATORS else None
    result = _through_torch_npu(op, args, kwargs, True, instead)
    outputs = list(leaves(result))
    antipatterns.in_call(op, args, kwargs, outputs[0] if outputs else None)
    if result is _UNUSABLE or antipatterns.is_an_integer_window(op, result):  # the CPU raises a real error again
        return data_dependent.from_cpu(op, args, kwargs, generators.after_draw(generator, op.overloadpacket))
    if op.is_view and outputs[0].untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr():
        return result  # contiguous() or to(), which had nothing to copy
    on_cpu = values.first_result_alone(op, on_host(outputs))
    if op.overloadpacket in (aten.zeros, aten.zero_) and result.is_contiguous():
        capture.issue(functools.partial(values.zero, on_cpu[0]))
        return result

    inputs = on_host(args if op is aten.copy_.default else [*map(_by_value, args)])
    options = {name: on_host(value, values.new_alias) for name, value in kwargs.items() if name != "pin_memory"}
    function = generators.after_draw(generator, compute or values.cpu_function(op, inputs))
    capture.issue(lambda: values.store(on_cpu, function(*inputs, **options)))
    if wrong:
        capture.issue(functools.partial(injection.corrupt, on_cpu, inputs))
    return result


class DryRunMode(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let torch.compile trace as usual, and handle the operators of the graph that it produces."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch would import dynamo for this, which costs each process a second. `attach` waits for that import."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        try:
            result = self._dispatch(op, types, args, kwargs or {})
        finally:
            clock.settle()
        if op is aten._local_scalar_dense.default and on_device(args):
            data_shapes.number_read(result)
        elif data_shapes.read.left:
            data_shapes.after_operator(op, args, result)
        return result

    def _dispatch(self, op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        route, captured = _route(op), capture.inputs()
        subclassed = types and any(kind is not Tensor for kind in types)
        if (route is _Route.UNTOUCHED and not captured) or subclassed or not on_device((*args, *kwargs.values())):
            return op(*args, **kwargs)
        if route is _Route.VALUES:
            result = _with_values(op, args, kwargs)
        elif route is _Route.NO_VALUES:
            result = _through_torch_npu(op, args, kwargs, values_follow=False)
            if op is aten.lift_fresh.default:
                antipatterns.made_from_host_data(result)
        elif route is _Route.UNTOUCHED:
            result = op(*args, **kwargs)
        else:
            with self:
                return op._op_dk(route, *args, **kwargs)
        if captured:
            captured.operator(args, kwargs, result)
        return result


def _launch(kind: str, items: int, kernel: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    """Stand in for a device kernel from outside torch-npu. `kernel` writes its results into its arguments."""
    clock.launch(kind, of_triton(kernel.__name__, launch_log.operands_of(args), items), args)
    with _disable_current_modes():
        capture.issue(functools.partial(kernel, *on_host(args), **kwargs))


launch = functools.partial(_launch, "stand_in", 0)


def launch_triton(kernel: Callable[..., object], *args: Any, items: int = 0) -> None:
    """Stand in for one of our Triton kernels. On a card it would read a host tensor's address as a device address."""
    if runtime.chip_family not in _TRITON_CHIPS or any(isinstance(arg, Tensor) and arg.is_cpu for arg in args):
        message = f"a Triton kernel needs one of the chips {', '.join(_TRITON_CHIPS)}, and every tensor on it"
        findings.note("contract_violation", message)
        raise vendor.ContractError(f"dry run: {message}")
    wrong = injection.inject(f"triton.{kernel.__name__}", injection.rows(args), capture.capturing())
    _launch("triton", items, kernel, *args)
    if wrong:
        with _disable_current_modes():
            capture.issue(functools.partial(injection.corrupt, on_host(args[-1:]), ()))


def _hide_from_dynamo(dynamo: Any) -> None:
    DryRunMode.__torch_dispatch__ = dynamo.disable(DryRunMode.__torch_dispatch__)  # type: ignore[method-assign]


@functools.cache
def attach() -> tuple[DryRunMode, torch.library.Library]:
    """Install the mode on this thread and on every later one, permanently. The cache keeps the results alive."""
    thread: Any = threading.Thread
    bootstrap = thread._bootstrap_inner

    def bootstrap_with_mode(self: threading.Thread) -> None:
        mode = DryRunMode()
        torch._C._push_on_torch_dispatch_stack(mode)
        try:
            bootstrap(self)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    thread._bootstrap_inner = bootstrap_with_mode
    if hasattr(TorchDispatchMode, "_should_skip_dynamo"):  # 2.10 hides no mode from dynamo
        after_import("torch._dynamo")(_hide_from_dynamo)
    npu = torch.get_device_module("npu")
    clock.attach(npu)
    clock.line = lambda: ((keyed_counts.LINE, *frames.here()),)
    findings.blame = lambda key, kinds: clock.operator.blamed.update({key: kinds})
    host.triton_launcher = launch_triton
    capture.attach(npu, antipatterns.capture_ends)
    generators.attach(npu)
    limits.attach()
    step_counts.attach()
    transfer.attach(torch)
    for owner in (npu, npu.Stream, npu.Event):
        after_call(owner, "synchronize", antipatterns.synchronized)
    runtime.library.standin_attach()
    return DryRunMode().__enter__(), above_autograd.attach(DryRunMode)
