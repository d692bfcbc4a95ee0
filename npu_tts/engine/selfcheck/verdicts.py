"""What the self-check has found, and what follows from a trial process that failed."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from npu_tts.engine.selfcheck.journal import STARTING, UNKNOWN, Entry
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.ops.policy import AUTOTUNE, FUSED, GRAPHS, Compiled, challenger_path, graph_path
from npu_tts.options import OPTIONS

DEADLINE_VARIABLE = "NPU_TTS_SELF_CHECK_SECONDS"
# CANN's codes, and the words that vllm-ascend's acl_graph.py looks for.
_NO_MEMORY = re.compile(r"out of memory|MemoryError|\b207001\b", re.IGNORECASE)
_NO_STREAMS = re.compile(r"\b207008\b|insufficient_stream_resources|stream resources are insuff|alloc sq cq fail", re.I)
_LONGEST_CAUSE = 200
MEMORY_ADVICE = "Lower the batch size or the maximum length, or free the card: `npu-tts doctor` shows its memory."


def out_of_memory(message: str) -> bool:
    return bool(_NO_MEMORY.search(message))


def brief(message: str) -> str:
    """torch-npu's errors have many lines."""
    line = " ".join(message.split())
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:_LONGEST_CAUSE]}..."


def what_happened(entry: Entry) -> str:
    if entry.outcome == "wrong":
        return entry.message
    if out_of_memory(entry.message):
        return f"ran out of memory while {entry.doing}"
    verb = {"hung": "hung for {}", "killed": "was killed", "died": "crashed ({})", "raised": "raised ({})"}
    return f"{verb[entry.outcome].format(brief(entry.message))} while {entry.doing}"


def _is_graph(path: str) -> bool:
    return path == GRAPHS or path.startswith(graph_path(""))


@dataclass
class Verdicts:
    persistent: dict[str, str] = field(default_factory=dict)  # the reason, by path
    # A fault that other users of the card or the host may have caused holds for this start only.
    transient: dict[str, str] = field(default_factory=dict)
    graph_limit: int | None = None
    complete: bool = False  # all other paths have passed
    picks: dict[str, dict[str, str]] = field(default_factory=dict)  # as in `FastPathPolicy`
    compiled: Compiled | None = None
    compiled_remark: str = ""

    @property
    def failed(self) -> dict[str, str]:
        return self.persistent | self.transient

    @property
    def findings(self) -> list[str]:
        streams = [f"the device ran out of streams after {self.graph_limit} graphs"] * (self.graph_limit is not None)
        needed = (path for path in self.failed if not path.startswith(challenger_path("")))  # the others cost nothing
        return [*(f"{path} {self.failed[path]}" for path in needed), *streams]

    def add(self, entry: Entry, fused: bool, log: Path) -> None:
        """Switches off the path on which a trial process failed. Raises if no fallback is left."""
        if entry.outcome not in ("wrong", "raised", "hung", "killed", "died"):
            raise (InputError if entry.outcome == InputError.__name__ else NpuTtsError)(entry.message)
        self.picks = {}  # they may name the path that has failed
        if _NO_STREAMS.search(entry.message) and (self.graph_limit is None or entry.graphs < self.graph_limit):
            self.graph_limit = entry.graphs
            return
        happened, no_memory = what_happened(entry), out_of_memory(entry.message)
        path = entry.path or FUSED  # if no single path was on trial, any fused operator may be the cause
        if entry.path == UNKNOWN and no_memory:
            raise NpuTtsError(f"The device {happened}. {MEMORY_ADVICE}")
        if path == STARTING:
            raise NpuTtsError(
                f"The self-check's process {happened}. Its output is in {log}. "
                f"{OPTIONS['self_check'].variable}=0 starts without it."
            )
        if path in self.failed or (path == FUSED and not fused):
            advice = f" If it is only slow, raise {DEADLINE_VARIABLE}." * (entry.outcome == "hung")
            raise NpuTtsError(f"Even on plain PyTorch, the device {happened}. The output is in {log}.{advice}")
        # The failed graphs may have contained this implementation, so they are tried again.
        if not _is_graph(path) and path != AUTOTUNE:
            for found in (self.persistent, self.transient):
                for stale in [name for name in found if name.startswith(graph_path(""))]:
                    del found[stale]
        slow_disk = entry.path == UNKNOWN and entry.outcome == "hung"
        transient = no_memory or slow_disk or entry.outcome == "killed" or bool(_NO_STREAMS.search(entry.message))
        who = "the model " * (entry.path == UNKNOWN) or "it "
        (self.transient if transient else self.persistent)[path] = f"failed the self-check: {who}{happened}"
