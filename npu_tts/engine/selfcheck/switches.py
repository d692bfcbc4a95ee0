"""What the user asks of the self-check and of each fast path: by argument, or else by environment variable."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass

from npu_tts import ops
from npu_tts.errors import InputError
from npu_tts.ops.contract import Operator
from npu_tts.ops.policy import FUSED, GRAPHS, graph_path, implementation_path

CHECK_VARIABLE = "NPU_TTS_SELF_CHECK"
STRICT_VARIABLE = "NPU_TTS_STRICT"
OFF_VARIABLE = "NPU_TTS_OFF"
DEADLINE_VARIABLE = "NPU_TTS_SELF_CHECK_SECONDS"
WHOLE_PATHS = (GRAPHS, FUSED, "triton", "nz", "int8")  # each is also an argument of `load`
_DEADLINE = 120.0  # vLLM-Omni gives a stage 300 s to start, and one hang should fit in that


@dataclass(frozen=True)
class Switches:
    skipped: str  # why there is no self-check; empty if there is one
    strict: bool
    off: frozenset[str]
    deadline: float  # seconds, for one trial

    @classmethod
    def read(cls, self_check: bool | None, strict: bool | None, off: str | Iterable[str]) -> "Switches":
        """An argument of None leaves it to the variable. The paths of `off` and of its variable add up."""
        skipped = "switched off" + f" by {CHECK_VARIABLE}=0" * (self_check is None)
        return cls(
            "" if _flag("self_check", self_check, CHECK_VARIABLE, True) else skipped,
            _flag("strict", strict, STRICT_VARIABLE, False),
            _paths(off) | _paths(os.environ.get(OFF_VARIABLE, "")),
            _deadline(),
        )


def _flag(name: str, given: bool | None, variable: str, default: bool) -> bool:
    if given is not None:
        if given not in (True, False):
            raise InputError(f"{name} must be true or false, not {given!r}.")
        return given
    setting = os.environ.get(variable, "").strip()
    if setting not in ("", "0", "1"):
        raise InputError(f"{variable} must be 0 or 1, not {setting!r}.")
    return setting == "1" if setting else default


def _paths(given: str | Iterable[str]) -> frozenset[str]:
    lists = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    paths = frozenset(filter(None, (path.strip() for names in lists for path in str(names).split(","))))
    operators = [value for value in vars(ops).values() if isinstance(value, Operator)]
    names = sorted(
        {name for operator in operators for name in (operator.name, *(f.name for f in operator.implementations))}
    )
    known = {
        *WHOLE_PATHS,
        *names,
        *(implementation_path(operator, form) for operator in operators for form in operator.implementations),
    }
    if unknown := sorted(path for path in paths - known if not path.startswith(graph_path(""))):
        raise InputError(
            f"There is no fast path {unknown[0]!r} to switch off. Use {', '.join(WHOLE_PATHS)}, graph:FUNCTION, "
            f"OPERATOR:FORM, or an operator or a form: {', '.join(names)}."
        )
    return paths


def _deadline() -> float:
    setting = os.environ.get(DEADLINE_VARIABLE, "").strip()
    try:
        seconds = float(setting or _DEADLINE)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f"{DEADLINE_VARIABLE} must be a number of seconds above 0, not {setting!r}.")
    return seconds
