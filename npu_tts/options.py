"""The start-up options of an engine. A new option is one field of `Options`.

The keywords of `load`, the flags of each command, the server's `hf_overrides` keys, their lint and the self-check's
cache key all come from these fields. This module imports no torch.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from npu_tts.errors import InputError

Kind = type | range
# The options that `off` can name, since each stands for a whole group of fast paths.
PATH_GROUPS = ("graphs", "fused", "triton", "nz", "int8")
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclass(frozen=True)
class Option:
    """How one field is checked, and what it is called outside Python."""

    kind: Kind
    help: str
    flag: str = ""  # on the command line, if that is not made from the field's name
    variable: str = ""  # the environment variable that sets it
    server_key: str = ""  # vLLM's own setting for it. The server takes any other option from `hf_overrides`
    for_model: bool = False  # only some models have it, and it is passed to their decoder
    changes_audio: bool = False  # `speak` takes a file that was made with another value for another request
    in_cache_key: bool = True  # the self-check's verdicts depend on it


def _option(default: Any, kind: Kind, help: str, **details: Any) -> Any:
    return field(default=default, metadata={"option": Option(kind, help, **details)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Build one with `Options.of`, which also reads the environment variables."""

    device: str | None = _option(
        None,
        str,
        "npu, cuda or cpu, with an index if needed. By default it is the first of these that is found.",
        server_key="devices",
        in_cache_key=False,  # the key has the chip's name
    )
    dtype: str | None = _option(
        None,
        str,
        "bfloat16, float16 or float32. By default it is the first of these that the chip has, and float32 on a CPU.",
        server_key="dtype",
        changes_audio=True,
    )
    batch_size: int = _option(8, range(1, 1025), "How many requests run at once.", server_key="max_num_seqs")
    max_length: int = _option(
        4096, range(1, 32769), "How many positions a request has for its prompt and speech.", server_key="max_model_len"
    )
    cache_positions: int | None = _option(
        None,
        range(1, 2**26 + 1),
        "How many positions the KV cache has for all requests together. By default the free memory decides.",
    )
    chunk_frames: int = _option(8, range(1, 33), "The most frames that are made between two waits for the device.")
    lora: str | None = _option(None, Path, "A LoRA adapter, which is merged into the weights at load.", for_model=True)
    flow_steps: int | None = _option(
        None, int, "The steps of a flow solver, if the model has one.", for_model=True, changes_audio=True
    )
    graphs: bool = _option(True, bool, "Capture graphs, or run eagerly.", flag="--graphs/--eager")
    fused: bool = _option(True, bool, "Use fused operators, or their plain PyTorch references.")
    triton: bool = _option(True, bool, "Use our Triton kernels, or only the vendor's.", variable="NPU_TTS_TRITON")
    int8: bool = _option(
        False, bool, "Quantise the weights that a frame reads many times. This changes the audio.", changes_audio=True
    )
    nz: bool | None = _option(
        None, bool, "Keep weights in Ascend's tiled NZ layout. By default the chip or a timing decides."
    )
    autotune: bool = _option(
        True, bool, "Time the implementations in the self-check, and use the fastest.", variable="NPU_TTS_AUTOTUNE"
    )
    static_kernels: bool | None = _option(
        None, bool, "Try CANN's static and super kernels. By default they get five minutes of a first start."
    )
    stage_graphs: bool = _option(False, bool, "Capture one graph for each stage, so that a profiler can time it.")
    off: tuple[str, ...] = _option(
        (), tuple, "Switch off one fast path, such as swiglu or graph:vocoder.", variable="NPU_TTS_OFF"
    )
    strict: bool = _option(
        False, bool, "Fail if a fast path falls back to a slower one.", variable="NPU_TTS_STRICT", in_cache_key=False
    )
    self_check: bool = _option(
        True, bool, "Test each fast path on the card before use.", variable="NPU_TTS_SELF_CHECK", in_cache_key=False
    )
    extra: Mapping[str, Any] = field(default_factory=dict)  # a port's own options, which have no field here

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            if (value := getattr(self, name)) is not None and (wanted := mismatch(option.kind, value)):
                raise InputError(f"{name} must be {wanted}, not {value!r}.")

    @classmethod
    def of(cls, **keywords: Any) -> "Options":
        """None is the same as left out. A keyword overrides its variable, but either can switch a fast path off."""
        given = {name: _plain(name, value) for name, value in keywords.items() if value is not None}
        from_variables: dict[str, Any] = {
            name: setting
            for name, option in OPTIONS.items()
            if option.kind is bool and option.variable and (setting := _read_flag(option.variable)) is not None
        }
        own = {name: given.pop(name) for name in OPTIONS if name in given}
        options = cls(**from_variables | own, extra=given)
        off = {*options.off, *_paths(os.environ.get(OPTIONS["off"].variable, ""))}
        off |= {name for name in PATH_GROUPS if from_variables.get(name) is False}
        groups: dict[str, Any] = dict.fromkeys(off.intersection(PATH_GROUPS), False)
        return replace(options, **groups, off=tuple(sorted(off - groups.keys())))

    @property
    def for_model(self) -> dict[str, Any]:
        """The keywords for the model's decoder. A model is not told of an option that was left out."""
        given = {name: getattr(self, name) for name, option in OPTIONS.items() if option.for_model}
        return {name: value for name, value in given.items() if value is not None} | dict(self.extra)

    @property
    def cache_key(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name, option in OPTIONS.items() if option.in_cache_key} | dict(self.extra)


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Options) if each.metadata}
# What a server takes from `hf_overrides` for any model.
HF_OVERRIDES = {name: option.kind for name, option in OPTIONS.items() if not (option.server_key or option.for_model)}

_CHECKS: dict[type, tuple[str, Any]] = {
    bool: ("true or false, without quotes", lambda value: value in (True, False)),
    int: ("a whole number", lambda value: type(value) is int),
    float: ("a number", lambda value: type(value) in (int, float)),
    Path: ("a path", lambda value: isinstance(value, str) and value.strip() and "\0" not in value),
    tuple: (
        "a name or a list of names",
        lambda value: isinstance(value, str | list | tuple) and all(isinstance(name, str) for name in value),
    ),
}


def mismatch(kind: Kind, value: Any) -> str | None:
    """What `value` would have to be, or None if it is that."""
    if isinstance(kind, range):
        return None if type(value) is int and value in kind else f"a whole number from {kind[0]} to {kind[-1]}"
    wanted, fits = _CHECKS.get(kind, (f"a {kind.__name__}", lambda value: isinstance(value, kind)))
    return None if fits(value) else wanted


def switched_off(name: str) -> str:
    """The reason to report for an option that is false. It names the variable, which is easy to forget."""
    variable = OPTIONS[name].variable
    return f"switched off by {variable}={os.environ[variable]}" if _read_flag(variable) is False else "switched off"


def _read_flag(variable: str) -> bool | None:
    setting = os.environ.get(variable, "").strip().lower()
    if setting and setting not in _YES + _NO:
        raise InputError(f"{variable} must be 1 or 0 (also true or false, yes or no, on or off), not {setting!r}.")
    return setting in _YES if setting else None


def _plain(name: str, value: Any) -> Any:
    """Turns a `torch.device`, a `torch.dtype`, a `Path` or a collection of names into what its field holds."""
    kind = OPTIONS[name].kind if name in OPTIONS else None
    if kind is tuple and isinstance(value, Iterable):
        return _paths(value if isinstance(value, str) else ",".join(map(str, value)))
    if isinstance(value, os.PathLike) and kind is Path:
        return os.fspath(value)
    return str(value).removeprefix("torch.") if kind is str else value


def _paths(names: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, names.split(","))))
