"""Sorts kernels by kind: the costliest, those on the AI CPU, casts, and sequences that could be fused."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_tts.profiler.attribution import Attribution, outermost
from npu_tts.profiler.capture import NONE, Capture
from npu_tts.profiler.facts import Facts, GraphCount, OperatorChoice
from npu_tts.profiler.intervals import totals

TOP = 15
_MIN_REPEATS = 3
# Each kind of kernel gets a letter, by its CANN operator type. A sequence of kernels is then a string to search.
_LETTERS = {
    "c": r"Cast",
    "t": r"TransData|Transpose\w*|AsStrided|ViewCopy|TensorMove|BroadcastTo|Slice|StridedSliceD?|Split\w*",
    "*": r"Muls?|RealDiv|Div",
    "+": r"Adds?|AxpyV?2?",
    "p": r"Pows?|Square",
    "m": r"ReduceMeanD?",
    "r": r"Rsqrt|Sqrt",
    "v": r"Reciprocal",
    "N": r"RmsNorm",
    "w": r"Swish|Silu",
    "M": r"MatMul(V\d)?",
    "B": r"BatchMatMul(V\d)?",
    "n": r"Neg",
    "j": r"Concat\w*",
    "S": r"Softmax(V\d)?",
    "f": r"MaskedFill|Select(V\d)?",
    "O": r"Sort\w*",
    "u": r"Cumsum",
    "s": r"Sin",
}
# The unfused kernel sequence of each of our operators. Casts and layout changes may lie between any two steps.
_SEQUENCES = {
    "attention": r"B [*+f]? [*+f]? [*+f]? S B",
    "rms_norm": r"[p*] m [+] r v? [*] [*]?",
    "rope": r"[*] n j [*] [+]|n j [*] [*] [+]",
    "snake": r"(?:[+] v)? [*] s [p*] [*] [+]",
    "sampling": r"O [^MB]{0,12}? S u",
    "swiglu": r"w M? [*]",
    "add_rms_norm": r"[+] N",
}
_KEPT = "M"  # a matmul inside a sequence stays when the sequence is fused
_FUSED_TYPES = {
    "rms_norm": r"RmsNorm",
    "add_rms_norm": r"(Inplace)?AddRmsNorm\w*",
    "swiglu": r"SwiGlu",
    "rope": r"ApplyRotaryPosEmb|RotaryPositionEmbedding|RotaryMul|Rope\w*",
    "kv_write": r"ScatterPaKvCache|ScatterNdUpdate|ReshapeAndCache\w*",
    "attention": r"FusedInferAttentionScore|(Incre|Prompt)FlashAttention|FlashAttentionScore|PagedAttention\w*",
    "sampling": r"(Apply)?TopKTopP\w*",
    "int8_linear": r"WeightQuantBatchMatmul\w*",
}
_PLAIN = {"reference", "in parts"}  # implementations that are not a single kernel


def _type_in(name: str) -> str:
    """The operator type in a kernel's name: aclnnMul_CastAiCore_Cast, trans_Cast_7 and Cast12 are each a Cast."""
    return (name if re.search(r"V\d$", name) else re.sub(r"_?(?<!\d)\d+$", "", name)).rpartition("_")[2]


def _ranked(capture: Capture, keys: np.ndarray, durations: np.ndarray) -> list[dict[str, Any]]:
    size = len(capture.names.texts)
    counts, sums = totals(keys, 1, size), totals(keys, durations, size)
    used = np.flatnonzero(counts)
    return [
        {"type": capture.names.texts[key], "count": int(counts[key]), "total_ns": int(sums[key])}
        for key in used[np.argsort(-sums[used], kind="stable")][:TOP]
    ]


class Operators:
    """Statistics of the compute kernels. Communication is left out."""

    def __init__(self, capture: Capture, attribution: Attribution) -> None:
        self._capture, self._stages, names, kernels = capture, attribution.stages, capture.names, capture.kernels
        order = np.flatnonzero(~capture.is_communication())
        order = order[np.lexsort((kernels["stream"][order], kernels["device"][order]))]  # by start within a stream
        types, own_names, cores = (kernels[column][order] for column in ("type", "name", "core"))
        self.typed = bool(types.any())
        self._keys = np.where(types == 0, own_names, types)
        self._types = np.where(types == 0, names.map(own_names, lambda name: names[_type_in(name)]), types)
        self._durations, self._owners = (kernels["end"] - kernels["start"])[order], attribution.kernels[order]
        by_name = (cores == 0) & names.where(own_names, lambda name: "aicpu" in name.lower())
        self._ai_cpu = by_name | names.where(cores, lambda core: core.replace("_", "").endswith("AICPU"))

    def top(self) -> list[dict[str, Any]]:
        """The costliest types. With no kernels, as on a CPU, these are torch's operators."""
        if len(self._keys):
            return _ranked(self._capture, self._keys, self._durations)
        operators = outermost(self._capture.operators)
        return _ranked(self._capture, operators["name"], operators["end"] - operators["start"])

    def ai_cpu(self) -> dict[str, Any]:
        return self._share(self._ai_cpu, self._keys)

    def conversions(self) -> dict[str, dict[str, Any]]:
        letters = self._letters()
        return {
            name: self._share(letters == ord(x), self._types) for name, x in (("casts", "c"), ("layout_changes", "t"))
        }

    def _share(self, chosen: np.ndarray, keys: np.ndarray) -> dict[str, Any]:
        durations = self._durations[chosen]
        return {
            "count": len(durations),
            "total_ns": int(durations.sum()),
            "stage": self._main_stage(chosen),
            "types": _ranked(self._capture, keys[chosen], durations),
        }

    def _main_stage(self, chosen: np.ndarray) -> str | None:
        sums = totals(self._owners[chosen], self._durations[chosen], len(self._stages))[:NONE]
        return self._stages[sums.argmax()] if sums.any() else None

    def _letters(self) -> np.ndarray:
        def letter(kind: str) -> int:
            return ord(next((letter for letter, types in _LETTERS.items() if re.fullmatch(types, kind)), "_"))

        return self._capture.names.map(self._types, letter).astype(np.uint8)

    def fusable(self) -> list[dict[str, Any]]:
        """Sequences are matched only by type and order, since a capture does not show the flow of tensors."""
        letters, found = self._letters(), []
        for operator, sequence in _SEQUENCES.items():
            pattern = sequence.replace(" ", "[ct]{0,6}").encode()
            spans = np.array([match.span() for match in re.finditer(pattern, letters.tobytes())], np.int64)
            if len(spans) < _MIN_REPEATS:
                continue
            edges = totals(spans[:, 0], 1, len(letters)) - totals(spans[:, 1], 1, len(letters))
            chosen = (np.cumsum(edges)[:-1] > 0) & (letters != ord(_KEPT))
            letters[chosen] = ord("_")  # no kernel counts for two operators
            example = [self._capture.names.texts[kind] for kind in self._types[slice(*spans[0])]]
            share = self._share(chosen, self._types)
            found.append(
                {"operator": operator, "repeats": len(spans), "kernel_count": share["count"], "example": example}
                | {key: share[key] for key in ("total_ns", "stage")}
            )
        return sorted(found, key=lambda run: -run["total_ns"])

    def fast_paths(self, facts: Facts) -> list[dict[str, Any]]:
        """What the engine chose, and what the kernels show. `active` is None if the kernels cannot confirm a choice."""
        capture, engine = self._capture, facts.engine
        on_ascend = len(self._types) > 0 and "CUDA" not in capture.names
        replayed = (capture.kernels["graph"] != NONE) | (capture.kernels["replay"] != NONE)
        counts, choices = (engine.graphs, engine.operators) if engine else ([], [])
        graphs, kernels = sum(count.graphs for count in counts), int(replayed.sum()) if len(capture.kernels) else None
        paths = [_path("graphs", f"{graphs} captured" if engine else None, graphs > 0, counts, kernels)]
        for operator in dict.fromkeys([each.operator for each in choices] or (_FUSED_TYPES if on_ascend else ())):
            own = [choice for choice in choices if choice.operator == operator]
            chosen = dict.fromkeys(choice.implementation for choice in own)
            fast = chosen.keys() - _PLAIN
            paths.append(
                _path(operator, ", ".join(chosen) or None, bool(fast), own, self._seen(operator, fast, on_ascend))
            )
        return paths if engine or len(capture.kernels) else []

    def _seen(self, operator: str, fast: set[str], on_ascend: bool) -> int | None:
        """Counts the kernels of `operator`'s fast implementations. Returns None if one has no kernel of its own."""
        names, vendor = self._capture.names, _FUSED_TYPES.get(operator) if on_ascend else None
        if not len(self._keys) or not all(name == "triton" or (vendor and name.startswith("npu_")) for name in fast):
            return None
        # A Triton kernel's type is its function's name, which for ours is the operator's.
        seen = names.where(self._keys, re.compile(rf"{re.escape(operator)}(_\w+)?").fullmatch)
        return int((seen | names.where(self._types, re.compile(vendor).fullmatch) if vendor else seen).sum())


def _path(
    name: str, chosen: str | None, fast: bool, decisions: Sequence[GraphCount | OperatorChoice], kernels: int | None
) -> dict[str, Any]:
    active = kernels > 0 if kernels is not None else None if fast else False
    return {
        "name": name,
        "chosen": chosen,
        "expected": fast,
        "reason": "; ".join(dict.fromkeys(each.reason for each in decisions if each.reason)),
        "kernel_count": kernels,
        "active": active,
    }
