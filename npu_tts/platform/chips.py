"""What each Ascend chip can do, as a table."""

import re
from dataclasses import dataclass, replace

from npu_tts.errors import InputError


@dataclass(frozen=True)
class ChipFamily:
    """Chips that share their operators."""

    name: str
    dtypes: tuple[str, ...]  # the default first
    max_graphs: int
    fp8: bool = False

    @property
    def plain(self) -> bool:
        """It gets no graphs, and no fused form lists it."""
        return not self.max_graphs


# Each graph holds a stream. vllm-ascend 0.13 spent up to 1,800 of them on these two; we stay far below.
A2 = ChipFamily("910B", ("bfloat16", "float16", "float32"), max_graphs=256)
A3 = ChipFamily("A3", ("bfloat16", "float16", "float32"), max_graphs=256)
# Ascend 950. It has graph capture and as many streams as those two (hicann/runtime, docs/zh/api_ref).
A5 = ChipFamily("950", ("bfloat16", "float16", "float32"), max_graphs=256, fp8=True)
MANY_GRAPHS = (A2, A3, A5)
# No bfloat16 (op-plugin's operator pages). It has fewer streams and no figure is published, so this limit is a guess.
P310 = ChipFamily("310P", ("float16", "float32"), max_graphs=8)
# The first Ascend 910. It has no bfloat16 (torch-npu, NpuVariables.cpp), and vllm-ascend does not support it.
FIRST = ChipFamily("first-generation 910", ("float16", "float32"), max_graphs=0)
UNKNOWN = ChipFamily("unknown", ("float16", "bfloat16", "float32"), max_graphs=0)


@dataclass(frozen=True)
class Chip:
    name: str
    soc: str  # as torch.npu.get_device_name() gives it
    family: ChipFamily
    memory_gib: int
    bandwidth: float | None = None  # peak, of its memory, in bytes a second; None where no figure is published


_HBM = 1.6 * 2**40
# By product line and GiB, the usual one first. hicann/runtime, platform_config/*.ini, which also has the 9363.
_950_MODELS = {
    ("PR", 128): "9579 9589 9599",
    ("PR", 112): "957b 957bx 958b",
    ("PR", 96): "957d",
    ("PR", 84): "957c",
    ("DT", 96): "9582 9582x 9572 9575 9585 9592 9595 95A2",
    ("DT", 144): "9571 9581 9581x 9591 95A1",
    ("DT", 126): "9573 9583",
    ("DT", 84): "9574 9577 9584 9587",
    ("DT", 64): "9576 9586 9596",
    ("DT", 56): "9578 9588",
    ("PR", 24): "950z",
    ("DT", 24): "950x",
    ("DT", 16): "950y",
}
# Ascend/msmodeling, tensor_cast/device.py; half of an Atlas 300I Duo for 310P. An A3 is one die.
CHIPS = (
    Chip("910B1", "Ascend910B1", A2, 64),
    Chip("910B2", "Ascend910B2", A2, 64, _HBM),
    Chip("910B2C", "Ascend910B2C", A2, 64, _HBM),
    Chip("910B3", "Ascend910B3", A2, 64, _HBM),
    Chip("910B4", "Ascend910B4", A2, 32, _HBM / 2),
    Chip("910B4-1", "Ascend910B4-1", A2, 64, _HBM),
    *(Chip("A3", f"Ascend910_{model}", A3, 64, _HBM) for model in (9391, 9392, 9381, 9382, 9372, 9362)),
    *(Chip("310P", f"Ascend310P{model}", P310, 48, 204e9) for model in (3, 1, 2, 4, 5, 7)),
    Chip("A3", "Ascend910_9363", A3, 32),
    *(
        Chip(f"950{line}", f"Ascend950{line}_{model}", A5, gib)
        for (line, gib), models in _950_MODELS.items()
        for model in models.split()
    ),
)
# npu-smi prints these without the "Ascend". The B of this 910B is a grade of the first generation.
_FIRST_GENERATION = tuple(
    Chip(f"Ascend910{grade}", f"Ascend910{grade}", FIRST, 32) for grade in ("A", "B", "ProA", "ProB", "PremiumA")
)
_BY_REPORTED_NAME = {
    name.upper(): chip for chip in (*CHIPS, *_FIRST_GENERATION) for name in (chip.soc, chip.soc.removeprefix("Ascend"))
} | {"ASCEND910": next(chip for chip in CHIPS if chip.family is A3)}  # npu-smi's name for any A3 die
# Models that came after this table: CANN builds one set of kernels for each of these series.
_SERIES = re.compile(r"(?:ASCEND)?(950(?:PR|DT|$)|910_93)")
_ALIASES = {"910B": "910B3", "A2": "910B3", "910C": "A3", "910": "A3", "A5": "950PR", "950": "950PR"}


def reported(name: str) -> Chip:
    """The chip that npu-smi or torch-npu calls `name`. No alias applies. Any other is of the unknown family."""
    key = name.upper().replace(" ", "")
    if key in _BY_REPORTED_NAME:
        return _BY_REPORTED_NAME[key]
    if series := _SERIES.match(key):
        return replace(next(chip for chip in CHIPS if chip.soc.startswith(f"Ascend{series[1]}")), soc=name)
    return Chip(name, name, UNKNOWN, 0)


def family_of(soc: str) -> ChipFamily:
    """The family of the chip that torch-npu calls `soc`."""
    return reported(soc).family


def any_chip(name: str) -> Chip:
    """The chip that a person means: by a short name (`910B3`, `A3`), an alias (`910B`), or a reported name."""
    typed = name.strip().upper()
    if typed.startswith("ASCEND") and typed in _BY_REPORTED_NAME:
        return _BY_REPORTED_NAME[typed]
    short = typed.removeprefix("ASCEND").strip()
    wanted = _ALIASES.get(short, short)
    return next((chip for chip in CHIPS if chip.name == wanted), None) or reported(name.strip())


def parse_chip(name: str) -> Chip:
    """Like `any_chip`, but the chip must be one of CHIPS."""
    chip = any_chip(name)
    if chip not in CHIPS:
        known = ", ".join(dict.fromkeys(chip.name for chip in CHIPS))
        said = (
            f"{name} is a first-generation chip, with no fast path"
            if chip.family is FIRST
            else f"Unknown chip {name!r}"
        )
        raise InputError(f"{said}. Use one of: {known}.")
    return chip
