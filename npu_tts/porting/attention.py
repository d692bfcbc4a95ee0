"""Swaps attention with one query per row, which is the decode step. The model must call PyTorch's or transformers'
SDPA.

Keys and values are read in place, and are not copied for grouped heads. Calls with several queries still go to SDPA,
which is already one fused kernel on most chips.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from npu_tts import ops
from npu_tts.ops.contract import REDUCED, Kernel
from npu_tts.porting.implementations import choose, hardware
from npu_tts.porting.probe import SHORT, Probe, agree, bare_copy, on_host
from npu_tts.porting.rebinding import InnerSwap, Overlay, constant
from npu_tts.porting.swap import Declined, NothingToGain, NotYet, require_inference, require_no_capture, settings

SDPA = "scaled_dot_product_attention"
_CALLS = ("_scaled_dot_product_flash_attention_for_cpu", "where", "logical_not", "bmm", "_safe_softmax")
# The most rows and keys that Huawei documents. They vary by call, so they are not in the operator's contract.
_LIMITS = dict.fromkeys(REDUCED, (256, 65536))
_USUAL_LIMITS = (65536, 262144)


class Step(NamedTuple):
    """SDPA's arguments: (batch, heads, tokens, dim), and a mask in which True shows a position."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    options: dict[str, Any]


def _grouped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """The heads of a group are passed as the queries of one head."""
    batch, groups, length, dim = k.shape
    queries = q.reshape(batch, groups, -1, dim)
    if mask is not None:
        mask = mask.expand(batch, 1, queries.shape[2], length)
    return F.scaled_dot_product_attention(queries, k, v, mask, scale=scale).reshape(q.shape)


def by_operator(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """The operator needs positions before heads. If each KV head becomes a batch row, that takes only a view."""
    batch, groups, length, dim = k.shape
    rows, (most_rows, most_keys) = batch * groups, _LIMITS.get(hardware(q.device), _USUAL_LIMITS)
    if rows > most_rows or length > most_keys:
        raise NotYet(f"the kernel takes {most_rows} KV heads in a batch, and {most_keys} keys")
    if scale is not None and abs(scale * dim**0.5 - 1) > 1e-7:
        q = q * (scale * dim**0.5)
    hidden = None if mask is None else (~mask.expand(batch, groups, 1, length)).reshape(rows, 1, 1, length)
    keys, values = (x.reshape(rows, length, 1, dim) for x in (k, v))
    return kernel(q.reshape(rows, 1, -1, dim), keys, values, ops.CacheView(None, length, hidden, None)).reshape(q.shape)


class _Attention(InnerSwap):
    operator = "attention"
    scale: str  # the option's name

    def step(self, *args: Any, **kwargs: Any) -> Step:
        raise NotImplementedError

    def sampled(self, probe: Probe, step: Step) -> Any:
        """Run the model's own code on a sample, and return its result."""
        raise NotImplementedError

    def wrapped(self, result: Tensor) -> Any:
        return result

    def kind_of_call(self, *args: Any, **kwargs: Any) -> Hashable:
        q, k, v, mask, options = self.step(*args, **kwargs)
        if q.dim() != 4 or q.shape[2] != 1:
            raise NothingToGain("several queries go to SDPA as before")
        require_inference(q, (k, v) if mask is None else (k, v, mask))
        batch, heads, _, dim = q.shape
        if k.dim() != 4 or k.shape != v.shape or (len(k), k.shape[3]) != (batch, dim) or not k.numel():
            raise Declined("keys and values are not shaped like the queries")
        if heads % k.shape[1] or not q.dtype == k.dtype == v.dtype:
            raise Declined("keys and values differ from the queries in heads or dtype")
        if mask is not None and mask.shape not in ((batch, 1, 1, k.shape[2]), (1, 1, 1, k.shape[2])):
            raise Declined("its mask is not (batch, 1, 1, keys)")
        given = [(name, constant(value)) for name, value in options.items()]
        return q.device, q.dtype, heads, k.shape[1], dim, None if mask is None else mask.dtype, *given

    def confirm(self, heads: int, groups: int, dim: int, masked: torch.dtype | None, options: dict[str, Any]) -> None:
        probe, options = Probe(*_CALLS), {name: constant(value) for name, value in options.items()}

        def sample(length: int, scale: float = 1.0, meta: bool = False) -> tuple[Step, Any]:
            q = probe.draw(2, heads, 1, dim, scale=scale, meta=meta)
            k, v = (probe.draw(2, groups, length, dim, meta=meta) for _ in "kv")
            mask = probe.draw(2, 1, 1, length, meta=meta) if masked else None
            if mask is not None and masked is torch.bool:
                mask = mask.bool() if meta else mask > mask.median(-1, keepdim=True).values
            step = Step(q, k, v, mask, options)
            return step, self.sampled(probe, step)

        with on_host():
            for scale in (1.0, 8.0):
                step, got = sample(SHORT, scale)
                if not agree(got, self.wrapped(_grouped(*step[:4], options.get(self.scale)))):
                    raise Declined("it differs from plain attention on sample input")
            probe.require_smooth()
            probe.require_any_length(lambda length: sample(length, meta=True))

    def plan(self, *args: Any, **kwargs: Any) -> Kernel:
        q, k, _, mask, options = self.step(*args, **kwargs)
        heads, groups, dim, scale = q.shape[1], k.shape[1], q.shape[3], options.get(self.scale)
        if scale is not None and type(scale) not in (int, float):
            raise Declined("its scale is not a number")
        self.confirm(heads, groups, dim, None if mask is None else mask.dtype, options)
        kernel = self._kernel(q, heads // groups, mask)

        def run(*args: Any, **kwargs: Any) -> Any:
            q, k, v, mask, _ = self.step(*args, **kwargs)
            if kernel is None:
                return self.wrapped(_grouped(q, k, v, mask, scale))
            return self.wrapped(by_operator(kernel, q, k, v, mask, scale))

        return run

    def _kernel(self, q: Tensor, group: int, mask: Tensor | None) -> Kernel | None:
        """Return None to use SDPA. It is faster than the operator's reference, except where it is not fused."""
        reason = ""
        if q.device.type == "npu" and mask is not None and mask.dtype != torch.bool:
            reason = "Ascend's attention takes no float mask"
        elif q.device.type == "npu":
            require_no_capture(q.device)
            sizes = {"tokens": 1, "heads": group, "kv_heads": 1, "head_dim": q.shape[3], "paged": False}
            chosen = choose(ops.ATTENTION, q.device, q.dtype, **sizes)
            if chosen.implementation != "reference" or hardware(q.device) in REDUCED:
                return self.choose(ops.ATTENTION, q.device, q.dtype, **sizes).kernel
            reason = chosen.reason
        self.note("SDPA on grouped heads", q.device, q.dtype, reason)
        return None


class SdpaSwap(_Attention):
    """Replaces a global that is PyTorch's SDPA, or a module through which the code reaches it."""

    scale = "scale"

    @staticmethod
    def leads_to_sdpa(value: Any, dotted: bool) -> bool:
        return any(value is known for known in ((torch, nn, F) if dotted else (F.scaled_dot_product_attention,)))

    def stand_in(self) -> Any:
        functional = Overlay(F, **{SDPA: self})
        layers = Overlay(nn, functional=functional)
        return {F: functional, nn: layers, torch: Overlay(torch, nn=layers)}.get(self.original, self)

    def own(self, *args: Any, **kwargs: Any) -> Any:
        return F.scaled_dot_product_attention(*args, **kwargs)

    def step(self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Step:
        return Step(query, key, value, attn_mask, dict(zip(("dropout_p", "is_causal"), args, strict=False)) | kwargs)

    def sampled(self, probe: Probe, step: Step) -> Any:
        if step.options.get("dropout_p"):
            raise Declined("it has dropout")
        return probe.run(F.scaled_dot_product_attention, *step[:4], **step.options)

    def recognise(self) -> str:
        self.require_rebindable()
        self.confirm(4, 2, 16, torch.bool, {"enable_gqa": True})
        return f"decode steps, for SDPA in {self.name}"


class _Registry(Overlay):
    """transformers' table of attention functions, with the one for SDPA swapped."""

    def __init__(self, swap: "InterfaceSwap") -> None:
        super().__init__(swap.original, _swap=swap)

    def __getitem__(self, name: str) -> Kernel:
        return self._swap if name == "sdpa" else self._behind[name]

    def __contains__(self, name: str) -> bool:
        return name in self._behind

    def get(self, name: str, default: Kernel | None = None) -> Kernel:
        return self._swap if name == "sdpa" else self._behind.get(name, default)

    def get_interface(self, name: str, default: Kernel) -> Kernel:
        return self._swap if name == "sdpa" else self._behind.get_interface(name, default)


class InterfaceSwap(_Attention):
    """Replaces the global that holds transformers' table of attention functions."""

    scale = "scaling"

    @staticmethod
    def is_registry(value: Any) -> bool:
        return isinstance(value, Mapping) and hasattr(value, "register") and callable(value.get("sdpa"))

    def stand_in(self) -> Any:
        return _Registry(self)

    def own(self, *args: Any, **kwargs: Any) -> Any:
        return self.original["sdpa"](*args, **kwargs)

    def step(self, *args: Any, **kwargs: Any) -> Step:
        if len(args) == 4 and "attention_mask" in kwargs:
            args = (*args, kwargs.pop("attention_mask"))
        if len(args) != 5 or args[0] is not self.owner:
            raise Declined("it is not called as transformers' layers call it")
        return Step._make((*args[1:], kwargs))

    def kind_of_call(self, *args: Any, **kwargs: Any) -> Hashable:
        return super().kind_of_call(*args, **kwargs), self.original["sdpa"], settings(self.owner)

    def sampled(self, probe: Probe, step: Step) -> Any:
        if step.options.get("dropout"):
            raise Declined("it has dropout")
        return probe.run(self.original["sdpa"], bare_copy(self.owner), *step[:4], **step.options)

    def wrapped(self, result: Tensor) -> Any:
        return result.transpose(1, 2), None

    def recognise(self) -> str:
        self.require_rebindable()
        chosen = getattr(getattr(self.owner, "config", None), "_attn_implementation", "sdpa")
        if chosen != "sdpa":
            raise Declined(f"its attention is {chosen or 'eager'}; load it with attn_implementation='sdpa'")
        self.confirm(2 * getattr(self.owner, "num_key_value_groups", 1), 2, 16, torch.bool, {"scaling": 0.3})
        return f"decode steps, for transformers' SDPA in {self.name}"
