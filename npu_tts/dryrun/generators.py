"""Random draws. Each of the device's generators has a twin on the CPU, which follows its seed and its position.

After `torch.manual_seed`, the twin of the default one is the host's own, so a seeded program draws what it would on
the CPU. A card draws other numbers.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_tts.dryrun import capture
from npu_tts.dryrun.hooks import follow

Position = tuple[int, int]  # a seed and an offset

_REMEMBERED = 1024  # draws to which `set_state` can return. Further back, it goes on with other numbers
_STEP = 4  # offsets are multiples of this
_before: OrderedDict[Position, Tensor] = OrderedDict()


class _Twin:
    def __init__(self, device: torch.Generator, host: torch.Generator | None = None) -> None:
        self._device, self._is_default = device, host is not None
        self.host = host or torch.Generator().manual_seed(device.initial_seed())
        self._left_at: Position | None = None if host else (device.initial_seed(), 0)

    def _position(self) -> Position:
        return self._device.initial_seed(), self._device.get_offset()

    def catch_up(self) -> None:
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

    def move_on(self) -> None:
        if (here := self._position()) == self._left_at:  # a CPU fallback. Unmoved, it would hide a new seeding
            self._device.set_offset(here[1] + _STEP)
        self._left_at = self._position()

    def draw(self, form: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Not every operator takes a generator, so the twin takes the place of the host's for the call."""
        if "generator" in kwargs:
            kwargs["generator"] = None
        args = tuple(None if isinstance(arg, torch._C.Generator) else arg for arg in args)
        default = torch.default_generator
        if self.host is default:
            return form(*args, **kwargs)
        hosts = default.get_state()
        default.set_state(self.host.get_state())
        try:
            return form(*args, **kwargs)
        finally:
            self.host.set_state(default.get_state())
            default.set_state(hosts)


_twins: dict[int | None, _Twin] = {}  # None for the default generator
_seeded_alone: list[int] = []


def _twin(generator: Any) -> _Twin:
    npu = torch.get_device_module("npu")
    npu.init()
    default = npu.default_generators[0]
    if generator is None or generator._cdata == default._cdata:
        if None not in _twins:
            own = torch.Generator().manual_seed(default.initial_seed()) if _seeded_alone else None
            _twins[None] = _Twin(default, own or torch.default_generator)
        return _twins[None]
    if generator._cdata not in _twins:
        _twins[generator._cdata] = _Twin(generator)
    return _twins[generator._cdata]


@functools.cache
def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.__name__


def before_draw(args: Any, kwargs: dict[str, Any]) -> _Twin | None:
    """The twin that an operator draws from, if its generator is the device's."""
    generator = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch._C.Generator)), None)
    if generator is not None and generator.device.type != "npu":
        return None
    twin = _twin(generator)
    if not capture.capturing():
        twin.catch_up()
    return twin


def after_draw(twin: _Twin | None, form: Callable[..., Any]) -> Callable[..., Any]:
    """`form`, made to draw from the twin."""
    if twin is None:
        return form
    if not capture.capturing():
        twin.move_on()
    return functools.partial(twin.draw, form)


def attach(npu: Any) -> None:
    def with_the_host(*args: Any) -> None:
        _twins.pop(None, None)
        _seeded_alone.clear()

    def alone(_: None, seed: int) -> None:
        with_the_host()
        if not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(int(seed)).get_state()):
            _seeded_alone.append(seed)

    for owner in (npu, npu.random):
        follow(owner, "manual_seed", alone)
        follow(owner, "manual_seed_all", alone)
    follow(torch.random, "_seed_custom_device", with_the_host)
