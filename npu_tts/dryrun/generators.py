"""Random numbers. Each device generator is paired with a CPU generator, which follows its seed and its offset.

After `torch.manual_seed`, the default device generator is paired with the default CPU generator. So a seeded program
draws what it would draw on the CPU. A card draws other numbers.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_tts.dryrun import capture
from npu_tts.dryrun.hooks import after_call

Position = tuple[int, int]  # a seed and an offset

_REMEMBERED = 1024  # how many draws `set_state` can go back. Beyond that, the numbers differ
_STEP = 4  # offsets are multiples of this
_before: OrderedDict[Position, Tensor] = OrderedDict()


class _HostGenerator:
    def __init__(self, device: torch.Generator, host: torch.Generator | None = None) -> None:
        self._device, self._is_default = device, host is not None
        self.host = host or torch.Generator().manual_seed(device.initial_seed())
        self._left_at: Position | None = None if host else (device.initial_seed(), 0)

    def _position(self) -> Position:
        return self._device.initial_seed(), self._device.get_offset()

    def sync_with_device(self) -> None:
        """Call before torch-npu advances the device's generator."""
        seed, offset = here = self._position()
        if self._left_at not in (None, here):
            self.host = torch.Generator().manual_seed(hash(here) if offset else seed)
            if here in _before and (offset or self._is_default):
                self.host.set_state(_before[here])
        _before[here], self._left_at = self.host.get_state(), here
        _before.move_to_end(here)
        if len(_before) > _REMEMBERED:
            _before.popitem(last=False)

    def advance(self) -> None:
        if (here := self._position()) == self._left_at:  # after a CPU fallback. An offset of 0 would hide a new seed
            self._device.set_offset(here[1] + _STEP)
        self._left_at = self._position()

    def draw(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Not every operator takes a generator, so the default CPU generator gets this one's state for the call."""
        if "generator" in kwargs:
            kwargs["generator"] = None
        args = tuple(None if isinstance(arg, torch._C.Generator) else arg for arg in args)
        default = torch.default_generator
        if self.host is default:
            return function(*args, **kwargs)
        hosts = default.get_state()
        default.set_state(self.host.get_state())
        try:
            return function(*args, **kwargs)
        finally:
            self.host.set_state(default.get_state())
            default.set_state(hosts)


_pairs: dict[int | None, _HostGenerator] = {}  # None for the default generator
_seeded_alone: list[int] = []


def _paired_with(generator: Any) -> _HostGenerator:
    npu = torch.get_device_module("npu")
    npu.init()
    default = npu.default_generators[0]
    if generator is None or generator._cdata == default._cdata:
        if None not in _pairs:
            own = torch.Generator().manual_seed(default.initial_seed()) if _seeded_alone else None
            _pairs[None] = _HostGenerator(default, own or torch.default_generator)
        return _pairs[None]
    if generator._cdata not in _pairs:
        _pairs[generator._cdata] = _HostGenerator(generator)
    return _pairs[generator._cdata]


@functools.cache
def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.__name__


def before_draw(args: Any, kwargs: dict[str, Any]) -> _HostGenerator | None:
    """The CPU generator that an operator draws from, or None if its generator is not the device's."""
    generator = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch._C.Generator)), None)
    if generator is not None and generator.device.type != "npu":
        return None
    paired = _paired_with(generator)
    if not capture.capturing():
        paired.sync_with_device()
    return paired


def after_draw(paired: _HostGenerator | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` so that it draws from `paired`."""
    if paired is None:
        return function
    if not capture.capturing():
        paired.advance()
    return functools.partial(paired.draw, function)


def attach(npu: Any) -> None:
    def with_the_host(*args: Any) -> None:
        _pairs.pop(None, None)
        _seeded_alone.clear()

    def alone(_: None, seed: int) -> None:
        with_the_host()
        if not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(int(seed)).get_state()):
            _seeded_alone.append(seed)

    for owner in (npu, npu.random):
        after_call(owner, "manual_seed", alone)
        after_call(owner, "manual_seed_all", alone)
    after_call(torch.random, "_seed_custom_device", with_the_host)
