"""Swaps `torch.stft` and `torch.istft` on an NPU for `layers.stft.Stft`, in a method and in what it calls."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from npu_tts.errors import InputError
from npu_tts.layers.stft import MAX_FFT, Stft
from npu_tts.ops.contract import Kernel
from npu_tts.porting import host_copies
from npu_tts.porting.rebinding import OuterSwap
from npu_tts.porting.swap import MAX_PLANS, PLAIN, Declined, NothingToGain, require_inference, require_no_capture

_SIZES = {"input": None, "n_fft": None, "hop_length": None, "win_length": None, "window": None, "center": True}
_OPTIONS = {"normalized": False, "onesided": None}
_STFT = _SIZES | {"pad_mode": "reflect"} | _OPTIONS | {"return_complex": None, "align_to_window": None}
_ISTFT = _SIZES | _OPTIONS | {"length": None, "return_complex": False}
_OF_THE_LAYER = "n_fft", "hop_length", "win_length", "center", "pad_mode", "normalized"


def _arguments(defaults: dict[str, Any], args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    if len(given) != len(defaults) or not isinstance(signal := given["input"], Tensor):
        raise Declined("it is given an argument that is not known here")
    if signal.device.type != "npu":
        raise NothingToGain(f"the FFT is faster on {signal.device.type}")
    window = given["window"]
    if signal.dtype is not dtype or signal.is_conj() or getattr(window, "dtype", torch.float32) is not torch.float32:
        raise Declined("its wave or window is not of float32, or its spectrum is not of complex64")
    require_inference(torch.view_as_real(signal) if signal.is_complex() else signal, [] if window is None else [window])
    if given["onesided"] is False or given.get("align_to_window") is not None:
        raise Declined("it is two-sided, or aligned to its window")
    return given


class _Mode(TorchFunctionMode):
    """It lasts for one call of the method. A declined call goes to torch, which also raises the error for bad input."""

    def __init__(self, swap: "StftSwap") -> None:
        super().__init__()
        self._swap = swap
        self._steps: dict[Any, Kernel] = {torch.stft: self._stft, torch.istft: self._istft}
        self._uploads: list[tuple[Tensor, int, np.ndarray]] = []  # each with its version and its values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and type(args[0]) in PLAIN and args[0].is_cpu:
            return self._to(args, kwargs)
        if step := self._steps.get(func):
            try:
                ours = step(args, kwargs)
            except InputError as error:  # its sizes are left out, because each call may have others
                self._swap.fall_back(Declined(str(error).partition(", not ")[0].partition(". ")[0].rstrip(".")))
            except Declined as why:
                self._swap.fall_back(why)
            else:
                if not self._swap.audited:
                    return ours
                on_host = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))  # the 950 has no STFT to compare with
                own = func(*on_host[0], **on_host[1])
                self._swap.audit(*(torch.view_as_real(each) if each.is_complex() else each for each in (ours, own)))
                return own.to(ours.device)
        return func(*args, **kwargs)

    def _to(self, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """HiFT uploads its window in each call, which no graph can hold. A known window is copied on the device."""
        source, device = args[0], None
        if source.dim() == 1 and len(source) <= MAX_FFT and source.dtype is torch.float32 and not source.requires_grad:
            with contextlib.suppress(RuntimeError, TypeError):  # it takes no `copy`, and `to` has its own errors
                device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
        if device is None or device.type != "npu" or dtype not in (None, torch.float32):
            return Tensor.to(*args, **kwargs)
        if device.index is None:
            device = torch.device("npu", torch.get_device_module("npu").current_device())
        values = source.numpy().copy()
        known = self._swap.windows.get((device, values.tobytes()))
        with torch.inference_mode(False), torch.no_grad():  # so that it has a version
            result = source.to(device) if known is None else known.clone()
        self._uploads.append((result, result._version, values))
        return result

    def _layer(self, given: dict[str, Any]) -> Stft:
        window, values = given["window"], None
        if window is not None:
            uploaded = [
                values for each, version, values in self._uploads if each is window and each._version == version
            ]
            values = (
                uploaded[0]
                if uploaded
                else (host_copies.known(window) or host_copies.read(window, "window")).of(window)
            )
        return self._swap.layer(
            given["input"].device, values, {name: given[name] for name in _OF_THE_LAYER if name in given}
        )

    def _stft(self, args: Any, kwargs: dict[str, Any]) -> Tensor:
        given = _arguments(_STFT, args, kwargs, torch.float32)
        if given["return_complex"] is None:
            raise Declined("return_complex is not given")
        spectrum = self._layer(given).forward(given["input"])
        return torch.view_as_complex(spectrum) if given["return_complex"] else spectrum

    def _istft(self, args: Any, kwargs: dict[str, Any]) -> Tensor:
        given = _arguments(_ISTFT, args, kwargs, torch.complex64)
        if given["return_complex"]:
            raise Declined("its wave is complex")
        return self._layer(given).inverse(torch.view_as_real(given["input"]), given["length"])


class StftSwap(OuterSwap):
    operator = "stft"

    def __init__(self, owner: Any, name: str, symbol: str = "") -> None:
        super().__init__(owner, name)
        # Nothing here is dropped before `undo`, because a graph may hold its address.
        self.windows: dict[tuple[torch.device, bytes], Tensor] = {}
        self._layers: dict[tuple[Any, ...], Stft] = {}

    def recognise(self) -> str:
        self.require_unreplaced()
        return f"matmuls on real numbers, for torch.stft and torch.istft in {self.name}"

    def around(self, method: Kernel) -> Kernel:
        def run(*args: Any, **kwargs: Any) -> Any:
            with contextlib.nullcontext() if self.off or torch.jit.is_tracing() else _Mode(self):
                return method(*args, **kwargs)

        return run

    def layer(self, device: torch.device, values: np.ndarray | None, options: dict[str, Any]) -> Stft:
        key = device, *options.items(), None if values is None else (values.shape, values.tobytes())
        if key not in self._layers:
            require_no_capture(device)
            if len(self._layers) >= MAX_PLANS:
                raise Declined(f"it has had over {MAX_PLANS} kinds of call")
            with torch.inference_mode(False):
                window = None if values is None else torch.from_numpy(values.copy())
                self._layers[key] = Stft(window=window, **options).to(device)
                if window is not None:
                    self.windows.setdefault((device, window.numpy().tobytes()), window.to(device))
            self.note("matmuls", device, torch.float32)
        return self._layers[key]

    def detach(self) -> None:
        self.windows, self._layers = {}, {}
        super().detach()
