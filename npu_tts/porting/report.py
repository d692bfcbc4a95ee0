"""What `optimize` changed and what it skipped."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from npu_tts.porting.swap import Swap


@dataclass(frozen=True)
class Change:
    path: str  # as in `named_modules()`
    operator: str
    detail: str
    swap: Swap = field(repr=False, compare=False)

    @property
    def forms(self) -> list[str]:
        """Each implementation chosen so far, with its hardware and dtype, and why no better one was chosen."""
        return list(self.swap.implementations)

    @property
    def fallbacks(self) -> list[str]:
        """Why calls so far have run the model's own code."""
        return list(self.swap.fallbacks)


@dataclass(frozen=True)
class Skip:
    path: str
    operator: str
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    changed: list[Change] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)

    def undo(self) -> None:
        """Undo the changes of this report. The weights keep any values that were loaded since."""
        for change in reversed(self.changed):
            if not change.swap.off:
                change.swap.detach()

    def __repr__(self) -> str:
        changed = [(change.operator, change.path, _notes(change)) for change in self.changed]
        skipped = [(skip.operator, skip.path, (skip.reason,)) for skip in self.skipped]
        return "\n".join([f"Changed {len(changed)}:", *_table(changed), f"Skipped {len(skipped)}:", *_table(skipped)])


def _notes(change: Change) -> tuple[str, ...]:
    chosen = (f"implementation: {text}" for text in change.forms)
    return change.detail, *chosen, *(f"own code: {why}" for why in change.fallbacks)


def _table(entries: Iterable[tuple[str, str, tuple[str, ...]]]) -> Iterable[str]:
    """Entries that differ only in a layer's number share their lines."""
    groups = defaultdict(list)
    for operator, path, notes in entries:
        groups[operator, re.sub(r"(?<![^.])\d+(?![^.])", "*", path), notes].append(path)
    for (operator, pattern, (first, *rest)), paths in groups.items():
        place = f"{pattern} ({len(paths)})" if len(paths) > 1 else paths[0] or "(the module itself)"
        yield f"  {operator:<12}{place}: {first}"
        yield from (f"{'':<16}{note}" for note in rest)
