"""Stand-ins for the tensors between the two matmuls of attention. They compute nothing, and note what is done to them.

A step that a fused kernel could not do raises an error. The model's own code then runs from the first matmul on.
"""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from npu_tts.porting.swap import PLAIN, Declined


class OtherStep(Declined):
    def __str__(self) -> str:
        return f"it has another step between its two matmuls ({self.args[0]}), as relative positions and soft caps do"


def refuse(step: str) -> NoReturn:
    raise OtherStep(step)


class StandIn:
    def __getattr__(self, name: str) -> Any:
        refuse(name)

    def __bool__(self) -> bool:
        refuse("a test of values")

    def __eq__(self, other: object) -> bool:
        refuse("a comparison")

    __hash__ = None  # type: ignore[assignment]


class Mask(StandIn):
    def __init__(self, source: Tensor, zero_hides: bool, added: bool = False) -> None:
        self.source, self.zero_hides = source, zero_hides  # otherwise every other value hides
        self.added = added  # to the scores, so each value must be zero or as low as its dtype goes


class Scores(StandIn):
    """q @ keys * scale, masked. After a softmax they are `normalised`, and are the attention weights."""

    scale = 1.0
    masks: tuple[Mask, ...] = ()
    masked_shape: torch.Size | None = None  # the shape to which the masks were broadcast
    normalised = viewed = False

    def __init__(self, q: Tensor, keys: Tensor, shape: torch.Size, dtype: torch.dtype) -> None:
        self.q, self.keys, self.shape, self.dtype = q, keys, shape, dtype

    def _with(self, **changes: Any) -> "Scores":
        result = object.__new__(Scores)
        result.__dict__ = {**self.__dict__, "viewed": False, **changes}
        return result

    def _becomes(self, result: "Scores") -> "Scores":
        if self.viewed:
            refuse("a write to a view")
        self.__dict__ = result.__dict__
        return self

    @property
    def device(self) -> torch.device:
        return self.q.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def mul(self, other: Any) -> "Scores":
        if not isinstance(other, int | float) or not 0 < other < math.inf or self.masks or self.normalised:
            refuse("a product")
        return self._with(scale=self.scale * float(other))

    def div(self, other: Any) -> "Scores":
        return self.mul(1 / other if isinstance(other, int | float) else other)

    def _masked(self, mask: Mask) -> "Scores":
        sizes, shape = mask.source.shape, self.shape
        if self.normalised or self.masked_shape not in (None, shape) or not 0 < len(sizes) <= len(shape):
            refuse("a mask")
        for size, wanted in zip(sizes, shape[-len(sizes) :], strict=True):
            if size != 1 and size != wanted:
                refuse("a mask of another shape")
        return self._with(masks=(*self.masks, mask), masked_shape=shape)

    def add(self, other: Any) -> "Scores":
        if type(other) not in PLAIN or other.dtype is not self.dtype:
            refuse("a sum")
        return self._masked(Mask(other, zero_hides=False, added=True))

    def masked_fill(self, mask: Any, value: Any) -> "Scores":
        if not isinstance(value, int | float) or value not in (-math.inf, torch.finfo(self.dtype).min):
            raise Declined("it fills its scores with another value than minus infinity")
        if type(mask) in PLAIN and mask.dtype is torch.bool:
            mask = Mask(mask, zero_hides=False)
        return self._masked(mask) if type(mask) is Mask else refuse("a mask")

    def softmax(self, dim: int, dtype: torch.dtype | None = None) -> "Scores":
        if self.normalised or dim not in (-1, len(self.shape) - 1):
            refuse("another softmax")
        return (self.to(dtype) if dtype else self)._with(normalised=True)

    def dropout(self, p: float = 0.5, training: bool = True, inplace: bool = False) -> "Scores":
        if p and training:
            raise Declined("it has dropout")
        return self

    def to(self, dtype: Any) -> "Scores":
        if dtype is self.dtype:
            return self
        return self._with(dtype=dtype) if dtype is torch.float32 or dtype is self.q.dtype else refuse("a cast")

    def type_as(self, other: Any) -> "Scores":
        return self.to(other.dtype if other.device == self.device else None)

    def view(self, *sizes: Any) -> "Scores":
        """A view may only split the rows into batch and heads, or join them."""
        shape, total = torch.Size(sizes[0] if len(sizes) == 1 else sizes), self.shape.numel()
        if shape.count(-1) == 1:
            shape = torch.Size([total // -math.prod(shape) if size == -1 else size for size in shape])
        if len(shape) not in (3, 4) or shape[-2:] != self.shape[-2:] or shape.numel() != total or shape[0] < 1:
            refuse("a view")
        self.viewed = True
        return self._with(shape=shape, viewed=True)

    def contiguous(self) -> "Scores":
        return self

    def masked_fill_(self, mask: Any, value: Any) -> "Scores":
        return self._becomes(self.masked_fill(mask, value))

    def add_(self, other: Any) -> "Scores":
        return self._becomes(self.add(other))

    def mul_(self, other: Any) -> "Scores":
        return self._becomes(self.mul(other))

    def div_(self, other: Any) -> "Scores":
        return self._becomes(self.div(other))

    def matmul(self, values: Any) -> "Product":
        if not self.normalised or type(values) not in PLAIN:
            refuse("a matmul")
        return Product(self, values)

    def bmm(self, values: Any) -> "Product":
        return self.matmul(values) if len(self.shape) == 3 else refuse("a matmul of other shapes")

    def float(self) -> "Scores":
        return self.to(torch.float32)

    reshape = view
    __mul__ = __rmul__ = mul
    __add__ = __radd__ = add
    __truediv__, __iadd__, __imul__, __itruediv__ = div, add_, mul_, div_


class Product(StandIn):
    """The result of the second matmul."""

    def __init__(self, weights: Scores, values: Tensor) -> None:
        self.weights, self.values = weights, values
