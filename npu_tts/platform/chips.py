"""The table of Ascend chip families. To support a new family, add one row to `FAMILIES`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from npu_tts.errors import InputError

# Some chips of a family: their short name, the GiB of one device, its peak bytes a second (None if that is not
# published), and the names that `torch.npu.get_device_name()` gives them.
ChipGroup = tuple[str, int, float | None, list[str]]


@dataclass(frozen=True)
class Speed:
    """What the cost model knows of a chip. Cores, clocks and caches are from hicann/runtime, platform_config/*.ini."""

    cube_cores: int
    vector_cores: int
    mhz: int
    l2_mib: int
    bandwidth: float  # bytes a second. It is a guess where the chip's row has None
    overhead: float = 1  # a kernel's fixed cost, relative to that on a 910B3
    doubt: float = 1  # widens each range by this factor at both ends, where few kernels or none were measured
    convolution_layouts: bool = True  # whether CANN converts a convolution's operands at every call

    def peak(self, unit: str) -> float:
        """Relative units, for comparing chips."""
        return self.mhz * (self.cube_cores if unit == "cube" else self.vector_cores)


@dataclass(frozen=True, eq=False)
class ChipFamily:
    """Chips that share their operators. Other code reads these columns, and does not test for a family's name."""

    name: str
    chips: tuple[ChipGroup, ...] = ()  # the usual one first
    aliases: Mapping[str, str] = field(default_factory=dict)  # what people type, to a short name
    series: tuple[str, ...] = ()  # a name that starts like this gets the same kernels from CANN, even if it is newer
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")  # the default first
    # Each graph holds a stream. 910B and A3 have 1,984 and 310P has 1,024 (hicann/runtime, 06_stream_management.md).
    max_graphs: int = 256
    # CANN's fused operators, by the pages of op-plugin, ops-nn and ops-transformer. "full" has fused attention and
    # SDPA, the paged cache write and top-k/top-p. "reduced" has incremental attention only, and norms and SwiGLU
    # with limits on their width. "none" means that we use no fused operator.
    operators: Literal["full", "reduced", "none"] = "full"
    triton: bool = False  # true only if `kernels/compile_check.py` passes for it
    nz: bool = False  # whether weights get the tiled NZ layout by default, as they do in vllm-ascend
    nz_competes: bool = False  # otherwise: whether the self-check times that layout, and takes it if it is faster
    fp8: bool = False
    # vLLM-Omni's own stages. "patched" needs its patches for 310P: from 0.24, and for Qwen3-TTS only.
    stock: Literal["supported", "patched", "unsupported"] = "supported"
    ascend_build: str | None = None  # vllm-ascend has an image for each family, and this is its name there
    sglang_graphs: bool = False  # whether sglang-omni's graphs have been tried on it
    smallest_gib: int | None = None  # if its cards differ in memory: what to plan for when there is no card to ask
    static_kernels: bool = False  # whether CANN's op_compiler can compile kernels for fixed shapes
    speeds: Mapping[str, Speed] = field(default_factory=dict)  # by short name, for estimates

    @property
    def plain(self) -> bool:
        """Whether it gets the plain path: no graphs and no fused operators."""
        return not self.max_graphs

    @property
    def many_graphs(self) -> bool:
        """Whether it has streams for vLLM's graphs too, which take one for each layer and batch size."""
        return self.operators == "full"


def _socs(prefix: str, models: str) -> list[str]:
    return [f"Ascend{prefix}{model}" for model in models.split()]


_HBM = 1.6 * 2**40
# Memory and bandwidth are from Ascend/msmodeling (tensor_cast/device.py). The 950 models and the 9363 are from
# hicann/runtime (platform_config/*.ini).
FAMILIES = (
    ChipFamily(
        "910B",
        (
            ("910B1", 64, None, ["Ascend910B1"]),
            *((name, 64, _HBM, [f"Ascend{name}"]) for name in ("910B2", "910B2C", "910B3")),
            ("910B4", 32, _HBM / 2, ["Ascend910B4"]),
            ("910B4-1", 64, _HBM, ["Ascend910B4-1"]),
        ),
        aliases={"910B": "910B3", "A2": "910B3"},
        triton=True,
        nz_competes=True,
        sglang_graphs=True,
        static_kernels=True,
        speeds={
            "910B1": Speed(24, 48, 1850, 192, _HBM),
            **dict.fromkeys(("910B2", "910B2C"), Speed(24, 48, 1800, 192, _HBM)),
            "910B3": Speed(20, 40, 1800, 192, _HBM),
            "910B4": Speed(20, 40, 1500, 96, _HBM / 2),
            "910B4-1": Speed(20, 40, 1500, 168, _HBM),
        },
        ascend_build="A2",
    ),
    ChipFamily(
        "A3",  # one die. npu-smi calls every model Ascend910
        (("A3", 64, _HBM, _socs("910_", "9391 9392 9381 9382 9372 9362")), ("A3", 32, None, ["Ascend910_9363"])),
        aliases={"910C": "A3", "910": "A3"},
        series=("910_93",),
        triton=True,
        nz_competes=True,
        sglang_graphs=True,
        static_kernels=True,
        speeds={"A3": Speed(24, 48, 1800, 192, _HBM)},
        ascend_build="A3",
    ),
    ChipFamily(
        "950",  # it has graph capture, and as many streams as those two (hicann/runtime, docs/zh/api_ref)
        (
            ("950PR", 128, None, _socs("950PR_", "9579 9589 9599")),
            ("950PR", 112, None, _socs("950PR_", "957b 957bx 958b")),
            ("950PR", 96, None, _socs("950PR_", "957d")),
            ("950PR", 84, None, _socs("950PR_", "957c")),
            ("950PR", 24, None, _socs("950PR_", "950z")),
            ("950DT", 96, None, _socs("950DT_", "9582 9582x 9572 9575 9585 9592 9595 95A2")),
            ("950DT", 144, None, _socs("950DT_", "9571 9581 9581x 9591 95A1")),
            ("950DT", 126, None, _socs("950DT_", "9573 9583")),
            ("950DT", 84, None, _socs("950DT_", "9574 9577 9584 9587")),
            ("950DT", 64, None, _socs("950DT_", "9576 9586 9596")),
            ("950DT", 56, None, _socs("950DT_", "9578 9588")),
            ("950DT", 24, None, _socs("950DT_", "950x")),
            ("950DT", 16, None, _socs("950DT_", "950y")),
        ),
        aliases={"A5": "950PR", "950": "950PR"},
        series=("950PR", "950DT"),
        fp8=True,
        speeds={  # the overhead is from hicann/cann-bench's times on a 950PR. Nothing was measured on a 950DT
            "950PR": Speed(28, 56, 1650, 128, 1.4 * 2**40, 0.5, 1.25, False),
            "950DT": Speed(28, 56, 1650, 128, 2.8 * 2**40, 0.5, 1.6, False),
        },
        ascend_build="A5",
    ),
    ChipFamily(
        "310P",
        (("310P", 48, 204e9, _socs("310P", "3 1 2 4 5 7")),),  # half of an Atlas 300I Duo
        dtypes=("float16", "float32"),
        operators="reduced",
        nz=True,
        stock="patched",
        smallest_gib=21,  # as npu-smi shows an Atlas 300I Pro
        speeds={"310P": Speed(8, 7, 1060, 16, 204e9, overhead=1.7, doubt=1.8)},  # no kernel's time is published
        ascend_build="_310P",
    ),
)
# The first Ascend 910 has no bfloat16 (torch-npu, NpuVariables.cpp). The B of its "910B" is only a grade.
FIRST = ChipFamily(
    "first-generation 910",
    tuple((soc, 32, None, [soc]) for soc in _socs("910", "A B ProA ProB PremiumA")),
    dtypes=("float16", "float32"),
    max_graphs=0,
    operators="none",
    stock="unsupported",
)
UNKNOWN = ChipFamily(  # npu-smi shows 15 GiB on a 310B
    "unknown", dtypes=("float16", "bfloat16", "float32"), max_graphs=0, operators="none", smallest_gib=15
)


def names(**columns: object) -> tuple[str, ...]:
    """The names of the families that have these values, as in `names(triton=True)`. With no values, of all."""
    return tuple(row.name for row in FAMILIES if all(getattr(row, key) == value for key, value in columns.items()))


@dataclass(frozen=True)
class Chip:
    name: str
    soc: str  # as torch.npu.get_device_name() gives it
    family: ChipFamily = field(repr=False)
    memory_gib: int
    bandwidth: float | None = None  # the peak of its memory, in bytes a second; None if that is not published

    @property
    def speed(self) -> Speed:
        """A chip whose row gives none is taken for a 910B3, with much doubt."""
        return self.family.speeds.get(self.name) or replace(FAMILIES[0].speeds["910B3"], doubt=3)


def _chips_of(*families: ChipFamily) -> tuple[Chip, ...]:
    return tuple(
        Chip(name, soc, family, gib, bandwidth)
        for family in families
        for name, gib, bandwidth, socs in family.chips
        for soc in socs
    )


CHIPS = _chips_of(*FAMILIES)
SHORT_NAMES = ", ".join(dict.fromkeys(chip.name for chip in CHIPS))  # for a message
_BY_SHORT_NAME = {chip.name: chip for chip in reversed(CHIPS)}
_BY_SHORT_NAME |= {alias: _BY_SHORT_NAME[name] for family in FAMILIES for alias, name in family.aliases.items()}
_BY_REPORTED_NAME = {  # npu-smi leaves out the "Ascend" of most names
    name.upper(): chip for chip in _chips_of(*FAMILIES, FIRST) for name in (chip.soc, chip.soc.removeprefix("Ascend"))
} | {"ASCEND910": _BY_SHORT_NAME["A3"]}


def reported(name: str) -> Chip:
    """The chip that npu-smi or torch-npu calls `name`. Aliases do not apply. Any other is of the family UNKNOWN."""
    key = name.upper().replace(" ", "")
    if key in _BY_REPORTED_NAME:
        return _BY_REPORTED_NAME[key]
    short = key.removeprefix("ASCEND")
    for chip in CHIPS:
        for series in chip.family.series:
            in_series = short.startswith(series) or (short == chip.family.name and series.startswith(short))
            if in_series and chip.soc.startswith(f"Ascend{series}"):
                return replace(chip, soc=name)
    return Chip(name, name, UNKNOWN, 0)


def family_of(soc: str) -> ChipFamily:
    """The family of the chip that torch-npu calls `soc`."""
    return reported(soc).family


def any_chip(name: str) -> Chip:
    """The chip that a person means by a short name (`910B3`, `A3`), an alias (`910B`) or a reported name."""
    typed = name.strip().upper()
    if typed.startswith("ASCEND") and typed in _BY_REPORTED_NAME:
        return _BY_REPORTED_NAME[typed]
    return _BY_SHORT_NAME.get(typed.removeprefix("ASCEND").strip()) or reported(name.strip())


def parse_chip(name: str) -> Chip:
    """Like `any_chip`, but the chip must be one of CHIPS."""
    chip = any_chip(name)
    if chip not in CHIPS:
        first = f"{name} is a first-generation chip, with no fast path"
        raise InputError(f"{first if chip.family is FIRST else f'Unknown chip {name!r}'}. Use one of: {SHORT_NAMES}.")
    return chip
