"""A swap replaces a method of one object. It changes no class and no global, so it affects no other model."""

import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType, MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from npu_tts.ops.compare import LIMIT_BETWEEN_TWO, distance
from npu_tts.ops.contract import FLOATS, Kernel, Operator, dtype_name
from npu_tts.porting.implementations import Chosen, capturing, choose, hardware

logger = logging.getLogger(__name__)

SCALARS = frozenset({bool, int, float, str, type(None)})
DEVICES = ("npu", "cuda", "cpu")
PLAIN = (Tensor, nn.Parameter)
MAX_PLANS = 32


class Declined(Exception):
    """The model's own code must run. The message says why."""


class NothingToGain(Declined):
    """The model's own code is just as fast for this call, so no warning is logged."""


class NotYet(Declined):
    """The call is declined only for now, so the decision is not cached."""


class Attached:
    """An instance attribute that hides a method. It holds a weak reference, so `del model` still frees the weights."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self.name = weakref.ref(owner), name

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy belongs to the copy of the owner, and confirms its matches again."""
        return type(self), (self.owner, self.name)

    @property
    def owner(self) -> Any:
        return self._owner()

    def method(self, owner: Any) -> Kernel:
        """The hidden method, bound to the owner or to a copy of it."""
        return self._hidden().__get__(owner, type(owner))

    def _hidden(self) -> Any:
        return next(vars(kind)[self.name] for kind in type(self.owner).__mro__ if self.name in vars(kind))

    @property
    def __wrapped__(self) -> Kernel:
        """For `inspect.signature`, by which transformers decides what to pass."""
        return self.method(self.owner)

    def attach(self) -> None:
        vars(self.owner)[self.name] = self

    def detach(self) -> None:
        if self.owner is not None and vars(self.owner).get(self.name) is self:
            del vars(self.owner)[self.name]


class Swap(Attached):
    """Runs a fused operator for each kind of call where it matches the model's own code. Otherwise runs that code."""

    operator: ClassVar[str]
    reported: ClassVar[bool] = True  # False for one that only serves another swap

    def __init__(self, owner: Any, name: str = "forward") -> None:
        super().__init__(owner, name)
        self.implementations: list[str] = []
        self.fallbacks: list[str] = []
        self.off = self.audited = self.failed_audit = False
        self._plans: dict[Hashable, Kernel | Declined] = {}

    def recognise(self) -> str:
        """Describe what the model's own code computes, or decline if it is not this operator. Change nothing."""
        raise NotImplementedError

    def kind_of_call(self, *args: Any, **kwargs: Any) -> Hashable:
        """Return everything that the result of `plan` depends on. This runs at every call."""
        raise NotImplementedError

    def plan(self, *args: Any, **kwargs: Any) -> Kernel:
        """Confirm the match on samples like these arguments, and return the fast path for them."""
        raise NotImplementedError

    def own(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model's own code."""
        if isinstance(function := self._hidden(), FunctionType):  # torch.compile 2.10 cannot follow a binding
            return function(self.owner, *args, **kwargs)
        return self.method(self.owner)(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.off or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self.own(*args, **kwargs)
        try:
            result = self._fast_path(args, kwargs)(*args, **kwargs)
        except Declined as why:
            self.fall_back(why)
        else:
            return self.audit(result, self.own(*args, **kwargs)) if self.audited else result
        return self.own(*args, **kwargs)

    def _fast_path(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel:
        kind = self.kind_of_call(*args, **kwargs)
        if (plan := self._plans.get(kind)) is None:
            if len(self._plans) >= MAX_PLANS:
                raise Declined(f"it has had over {MAX_PLANS} kinds of call")
            try:
                plan = self.plan(*args, **kwargs)
            except NotYet:
                raise
            except Exception as error:
                plan = declined(error)
            self._plans[kind] = plan
        if isinstance(plan, Declined):
            raise type(plan)(*plan.args)
        return plan

    def audit(self, ours: Any, theirs: Any) -> Any:
        self.failed_audit |= distance(ours, theirs) > LIMIT_BETWEEN_TWO
        return theirs

    def fall_back(self, why: Declined) -> None:
        if str(why) not in self.fallbacks:
            self.fallbacks.append(str(why))
            if not isinstance(why, NothingToGain):
                _warn_once(f"{self.operator} runs the model's own code for a call: {why}")

    def choose(self, operator: Operator, device: torch.device, dtype: torch.dtype, **sizes: int) -> Chosen:
        require_no_capture(device)
        chosen = choose(operator, device, dtype, **sizes)
        self.note(chosen.implementation, device, dtype, chosen.reason)
        if chosen.reason and device.type == "npu":
            _warn_once(f"{self.operator} takes the implementation {chosen.implementation!r}: {chosen.reason}")
        return chosen

    def note(self, implementation: str, device: torch.device, dtype: torch.dtype, reason: str = "") -> None:
        text = f"{implementation} on {hardware(device)} in {dtype_name(dtype)}" + (f" ({reason})" if reason else "")
        if text not in self.implementations:
            self.implementations.append(text)

    def refresh(self) -> None:
        """Forget everything that was computed from the weights."""
        self._plans.clear()

    def detach(self) -> None:
        self.off = True  # another library may have wrapped it since
        self.refresh()
        super().detach()


def declined(error: Exception) -> Declined:
    """Convert an error from the model's code. The traceback is dropped, because it keeps the arguments alive."""
    if isinstance(error, Declined):
        return type(error)(*error.args)
    cause = str(error).strip().partition("\n")[0][:100]
    return Declined(f"it fails on sample input ({type(error).__name__}: {cause})")


def require_no_capture(device: torch.device) -> None:
    if capturing(device):
        raise NotYet("it cannot be set up during a capture; call the model once before")


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("npu_tts.optimize: %s.", message)


def require_inference(x: Tensor, others: Iterable[Tensor] = ()) -> None:
    """Decline a call that the fused operators are not for."""
    device, recording = x.device, torch.is_grad_enabled()
    if (kind := device.type) not in DEVICES:
        raise NothingToGain(f"there are no fused operators on {kind}")
    if torch.is_autocast_enabled(kind):
        raise Declined("autocast is on; cast the model instead")
    for tensor in (x, *others):
        if recording and tensor.requires_grad:
            raise Declined("autograd is recording; call the model under torch.no_grad()")
        if type(tensor) not in PLAIN:
            raise Declined(f"a tensor is a {type(tensor).__name__}")
        if tensor.device != device:
            raise Declined("its tensors are on several devices")
    if x.layout is not torch.strided or x.is_nested:
        raise Declined("the input is sparse or nested")
    if x.dtype not in FLOATS:
        raise Declined(f"no fused operator takes {dtype_name(x.dtype)}")
    if not x.numel() or not x.dim():
        raise NothingToGain("the input is empty or a scalar")


def settings(module: Any) -> tuple[Any, ...]:
    """The attributes that may affect a module's code, such as `training` and an epsilon."""
    return tuple([value for value in vars(module).values() if type(value) in SCALARS])


def replaced(owner: Any, name: str) -> bool:
    """Whether other code has replaced this method. transformers 4 stores the method itself there, which is fine."""
    found: Callable[..., Any] | None = vars(owner).get(name)
    if found is None or isinstance(found, Attached):
        return False
    return found != MethodType(getattr(type(owner), name), owner)
