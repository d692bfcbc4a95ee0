"""The cards of this host, as `npu-smi info` shows them. It opens no device."""

import re
import shutil
from dataclasses import dataclass, field

from npu_tts.errors import NpuTtsError
from npu_tts.platform.host import run_briefly

DEADLINE_SECONDS = 20
_USAGE = re.compile(r"(\d+)\s*/\s*(\d+)")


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
    """A card takes two rows: its name and health, then its die and memory. A table of processes may follow."""
    rows = [[cell.strip() for cell in line.strip().strip("|").split("|")] for line in text.splitlines() if "|" in line]
    rows = [row for row in rows if len(row) >= 3]
    split = next((index for index, row in enumerate(rows) if row[1].startswith("Process")), len(rows))
    numbered = [row for row in rows[:split] if row[0][:1].isdigit()]
    try:
        cards = [_card(*pair) for pair in zip(numbered[::2], numbered[1::2], strict=True)]
        for ids, pid, name, memory, *_ in rows[split + 1 :]:
            for card in cards:
                if ids.split() == [str(card.board), str(card.die)]:
                    card.tenants.append(Tenant(int(pid), name, int(memory) / 1024))
    except (ValueError, IndexError):
        raise NpuTtsError("npu-smi info prints a table that npu-tts cannot read.") from None
    return cards


def _card(first: list[str], second: list[str]) -> Card:
    board, name = first[0].split(maxsplit=1)
    used, total = _USAGE.findall(second[-1])[-1]  # HBM where there is a column for it
    return Card(int(board), int(second[0].split()[0]), name, first[1], int(total) / 1024, int(used) / 1024)


def ask() -> str | None:
    """What `npu-smi info` prints, or None if there is no such tool."""
    tool = shutil.which("npu-smi")
    if tool is None:
        return None
    status, output = run_briefly([tool, "info"], DEADLINE_SECONDS)
    if status is None:
        raise NpuTtsError(f"npu-smi info gave no answer in {DEADLINE_SECONDS} s, so the driver may be stuck.")
    if status:
        raise NpuTtsError(f"npu-smi info failed: {' '.join(output.split())[-300:] or f'exit status {status}'}")
    return output
