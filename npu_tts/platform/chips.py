"""What each Ascend chip can do, as a table."""

from dataclasses import dataclass

from npu_tts.errors import InputError


@dataclass(frozen=True)
class Family:
    """Chips that share their operators."""

    name: str
    dtypes: tuple[str, ...]  # the default first
    max_graphs: int


# Each graph holds a stream. vllm-ascend 0.13 spent up to 1,800 of them on these two; we stay far below.
A2 = Family("910B", ("bfloat16", "float16", "float32"), max_graphs=256)
A3 = Family("A3", ("bfloat16", "float16", "float32"), max_graphs=256)
# No bfloat16 (op-plugin's operator pages). It has fewer streams and no figure is published, so this limit is a guess.
P310 = Family("310P", ("float16", "float32"), max_graphs=8)
# No fused form lists this family, and it gets no graphs.
UNKNOWN = Family("unknown", ("float16", "bfloat16", "float32"), max_graphs=0)


@dataclass(frozen=True)
class Chip:
    name: str
    soc: str  # as torch.npu.get_device_name() gives it
    family: Family
    memory_gib: int
    bandwidth: float | None = None  # peak, of its memory, in bytes a second; None where no figure is published


_HBM = 1.6 * 2**40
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
)
_ALIASES = {"910B": "910B3", "A2": "910B3", "910C": "A3", "910": "A3"}  # npu-smi calls an A3 die Ascend910


def family_of(soc: str) -> Family:
    """The family of the chip that torch-npu calls `soc`."""
    return next((chip.family for chip in CHIPS if chip.soc == soc), UNKNOWN)


def any_chip(name: str) -> Chip:
    """The chip of a short name (`910B3`, `A3`), or of torch-npu's or npu-smi's. Any other is of the unknown family."""
    short = name.strip().upper().removeprefix("ASCEND").strip()
    wanted = _ALIASES.get(short, short)
    known = (chip for chip in CHIPS if wanted in (chip.name, chip.soc.removeprefix("Ascend")))
    return next(known, Chip(name, name, UNKNOWN, 0))


def parse_chip(name: str) -> Chip:
    """Like `any_chip`, but the chip must be in the table."""
    chip = any_chip(name)
    if chip.family is UNKNOWN:
        known = ", ".join(dict.fromkeys(chip.name for chip in CHIPS))
        raise InputError(f"Unknown chip {name!r}. Use one of: {known}.")
    return chip
