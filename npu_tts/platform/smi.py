"""Reads the cards of this host from `npu-smi info`, without opening a device."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby

from npu_tts.errors import NpuTtsError
from npu_tts.platform import child

DEADLINE_SECONDS = 20
_DIGIT = re.compile(r"\d")
_BETWEEN_HEADINGS = re.compile(r"\([^()]*\)|  ")


@dataclass(frozen=True)
class Tenant:
    pid: int
    name: str
    gib: float


@dataclass(frozen=True)
class Card:
    """What a process sees as one device. An A3 has two of these on a board, and so has an Atlas 300I Duo."""

    board: int
    die: int
    name: str
    health: str
    total_gib: float
    used_gib: float
    tenants: list[Tenant] = field(default_factory=list)

    @property
    def free_gib(self) -> float:
        return self.total_gib - self.used_gib


def parse(text: str) -> list[Card]:
    """Parses the table of cards, and the table of processes if one follows. It finds columns by their headings."""
    try:
        records = list(_records(text))
        cards = [_card(record) for record in records if "Process id" not in record]
        for process in (record for record in records if "Process id" in record):
            for card in cards:
                if (card.board, card.die) == _place(process):
                    memory = process["Process memory"]
                    gib = int(memory) / 1024 if memory.isdecimal() else 0
                    card.tenants.append(Tenant(int(process["Process id"]), process["Process name"], gib))
    except (ValueError, KeyError):
        raise NpuTtsError("npu-smi info prints a table that npu-tts cannot read.") from None
    return cards


def _records(text: str) -> Iterator[dict[str, str]]:
    """Each entry's values by heading. An entry takes as many rows as its table's headings, which hold no digit."""
    rows = [line.strip().removeprefix("|").removesuffix("|").split("|") for line in text.splitlines()]
    headings: list[list[str]] = []
    for is_data, group in groupby((row for row in rows if len(row) > 1), lambda row: bool(_DIGIT.search("".join(row)))):
        if not is_data:
            headings = list(group)
            continue
        data = list(group)
        if not headings or len(data) % len(headings):
            raise ValueError("rows that do not fit the headings")
        for start in range(0, len(data), len(headings)):
            pairs = zip(chain(*headings), chain(*data[start : start + len(headings)]), strict=True)
            yield {name: value for heading, cell in pairs for name, value in _fields(heading, cell)}


def _fields(heading: str, cell: str) -> Iterator[tuple[str, str]]:
    """One cell may hold several columns. Units are dropped: `HBM-Usage(MB)` is `HBM-Usage`."""
    names = [name.strip() for name in _BETWEEN_HEADINGS.split(heading) if name.strip()]
    joined = "/".join(part.strip() for part in cell.split("/"))
    return zip(names, joined.split(maxsplit=len(names) - 1) or [""], strict=False)


def _place(record: dict[str, str]) -> tuple[int, int]:
    """The board and the die. An Ascend 950 has no column for the die."""
    return int(record.get("NPU") or record["NPU ID"]), int(record.get("Chip", 0))


def _card(record: dict[str, str]) -> Card:
    memory = record.get("HBM-Usage", "0/0")
    used, total = map(int, (record["Memory-Usage"] if memory == "0/0" else memory).split("/"))
    return Card(*_place(record), record["Name"], record["Health"], total / 1024, used / 1024)


def ask() -> str | None:
    """What `npu-smi info` prints, or None if there is no such tool."""
    tool = shutil.which("npu-smi")
    if tool is None:
        return None
    status, output = child.run([tool, "info"], DEADLINE_SECONDS)
    if status is None:
        raise NpuTtsError(f"npu-smi info gave no answer in {DEADLINE_SECONDS} s, so the driver may be stuck.")
    if status:
        raise NpuTtsError(f"npu-smi info failed: {' '.join(output.split())[-300:] or f'exit status {status}'}")
    return output
