"""Swaps for functions that a method calls, such as RoPE and attention in the middle of a layer's `forward`.

One instance gets a copy of the method in which a few global names have other values. The rest of the method, such as
the KV cache, the masks and the norms of q and k, is still the model's own code.
"""

import contextlib
import dis
import functools
import inspect
import re
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from npu_tts.ops.contract import Kernel
from npu_tts.porting import rewriting
from npu_tts.porting.swap import SCALARS, Attached, Declined, Swap, replaced


class _Scope(dict[str, Any]):
    """The live globals of a Python module, with a few names replaced."""

    def __init__(self, names: dict[str, Any], behind: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in behind.items() if name.startswith("__")} | names)
        self._behind = behind

    def __missing__(self, name: str) -> Any:
        return self._behind[name]


class Overlay:
    """An object with a few attributes replaced."""

    def __init__(self, behind: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _behind=behind)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._behind, name)


def _holds(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False


def _rebound(function: Any, swaps: Sequence["InnerSwap"]) -> FunctionType:
    """Copy `function` with other values for some globals. The wrapper of a decorator is copied too."""
    if not isinstance(function, FunctionType):
        raise Declined("its method has a decorator that cannot be copied")
    code, scope, cells = function.__code__, function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        holds = [_holds(cell, inner) for cell in cells or ()]
        if not any(holds):
            raise Declined("its method has a decorator that cannot be copied")
        copied = CellType(_rebound(inner, swaps))
        cells = tuple(copied if held else cell for cell, held in zip(cells or (), holds, strict=True))
    elif _names(code, "STORE_GLOBAL"):
        raise Declined("its method sets a global")
    else:
        scope = _Scope({swap.symbol: swap.stand_in() for swap in swaps}, scope)
        if edits := tuple(edit for swap in swaps if (edit := swap.edit(code))):
            with contextlib.suppress(Declined):  # the class has another method now, or a pickle has left its source
                code = rewriting.edited(code, edits)[0]
    result = FunctionType(code, scope, function.__name__, function.__defaults__, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(result, function)  # type: ignore[return-value]


@functools.cache
def _names(code: CodeType, instruction: str) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == instruction]
    names += [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner, instruction)]
    return tuple(dict.fromkeys(names))


def methods(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the methods that the module's author wrote, without their decorators."""
    kinds = [kind for kind in type(module).__mro__ if not kind.__module__.startswith(("torch.", "builtins"))]
    for name in dict.fromkeys(name for kind in kinds for name in vars(kind) if not name.startswith("__")):
        found = inspect.getattr_static(type(module), name)
        if isinstance(found, FunctionType | staticmethod) and isinstance(inner := inspect.unwrap(found), FunctionType):
            yield name, inner


def globals_read(function: FunctionType) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in _names(function.__code__, "LOAD_GLOBAL") if name in scope}


@functools.cache
def _dotted(code: CodeType) -> set[tuple[str, str]]:
    """Each global, with each attribute that the code reaches from it."""
    found, root = set(), None
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            root = step.argval
        elif step.opname not in ("LOAD_ATTR", "LOAD_METHOD", "EXTENDED_ARG"):
            root = None
        elif root and step.opname != "EXTENDED_ARG":
            found.add((root, step.argval))
    return found


def roots(code: CodeType, attribute: str) -> set[str]:
    """The globals from which the code reaches `attribute`, as it does from `torch` in `torch.nn.functional.relu`."""
    return {root for root, name in _dotted(code) if name == attribute}


def reaches(function: FunctionType, wanted: Sequence[Any], depth: int = 2) -> bool:
    """Whether the function names one of `wanted`, or names a function outside torch that does."""
    scope = globals_read(function)
    dotted = [(scope.get(root), name) for root, name in _dotted(function.__code__)]
    values = [*scope.values(), *(vars(module).get(name) for module, name in dotted if inspect.ismodule(module))]
    if any(value is each for value in values for each in wanted):
        return True
    inner = [inspect.unwrap(value) for value in values if isinstance(value, FunctionType)] if depth else []
    outside = [
        each for each in inner if isinstance(each, FunctionType) and not re.match(r"torch\b", each.__module__ or "")
    ]
    return any(reaches(each, wanted, depth - 1) for each in outside)


class Rebound(Attached):
    def __init__(self, owner: Any, name: str, swaps: list["InnerSwap"] | None = None) -> None:
        super().__init__(owner, name)
        self.swaps = swaps or []
        self._source: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.owner, self.name, self.swaps)

    def update(self, swaps: list["InnerSwap"]) -> None:
        self.swaps, self._source = swaps, None
        (self.attach if swaps else self.detach)()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner = self.owner
        source = getattr(type(owner), self.name)
        if torch.compiler.is_compiling():
            return source(owner, *args, **kwargs)
        if source is not self._source:
            inside = [swap for swap in self.swaps if not isinstance(swap, OuterSwap)]
            method: Kernel = _rebound(source, inside) if inside else source
            for swap in self.swaps:
                method = swap.around(method)
            self._copy, self._source = method, source
        return self._copy(owner, *args, **kwargs)


class InnerSwap(Swap):
    """Replaces the global `symbol`, only within the method `name` of one module."""

    def __init__(self, owner: Any, name: str, symbol: str) -> None:
        super().__init__(owner, name)
        self.symbol = symbol

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.owner, self.name, self.symbol)

    @functools.cached_property
    def _scope(self) -> dict[str, Any]:
        return inspect.unwrap(getattr(type(self.owner), self.name)).__globals__

    @property
    def original(self) -> Any:
        return self._scope[self.symbol]

    def function_code(self) -> CodeType:
        return inspect.unwrap(getattr(type(self.owner), self.name)).__code__

    def stand_in(self) -> Any:
        return self

    def edit(self, code: CodeType) -> rewriting.Edit | None:
        """How the copy's source is changed so that it calls the global."""
        return None

    def around(self, method: Kernel) -> Kernel:
        return method

    def require_unreplaced(self) -> None:
        if replaced(self.owner, self.name) or isinstance(vars(self.owner).get(self.name), Swap):
            raise Declined(f"something else has replaced its {self.name}")
        if isinstance(inspect.getattr_static(type(self.owner), self.name), staticmethod):
            raise Declined(f"its {self.name} is a static method")

    def require_rebindable(self) -> None:
        self.require_unreplaced()
        _rebound(inspect.getattr_static(type(self.owner), self.name), ())

    def attach(self) -> None:
        found = vars(self.owner).get(self.name)
        method = found if isinstance(found, Rebound) else Rebound(self.owner, self.name)
        method.update([*method.swaps, self])

    def detach(self) -> None:
        super().detach()
        if self.owner is not None and isinstance(method := vars(self.owner).get(self.name), Rebound):
            method.update([swap for swap in method.swaps if swap is not self])


class OuterSwap(InnerSwap):
    """Wraps the method through `around`, and so needs no copy of it."""

    def __init__(self, owner: Any, name: str, symbol: str = "") -> None:
        super().__init__(owner, name, f"<{self.operator}>")


class Opaque:
    """A probe passes this for an argument that must not affect the result. Any use of it raises an error."""

    __slots__ = ()

    def __bool__(self) -> bool:
        raise TypeError("it depends on an argument that the fused operator does not take")


_OPAQUE = Opaque()


def constant(value: Any) -> Any:
    """The value that a probe passes for an argument. It is also part of the key of a cached fast path."""
    return value if type(value) in SCALARS else _OPAQUE
