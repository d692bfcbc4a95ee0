"""One line of the doctor's report."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Check:
    topic: str
    status: Literal["ok", "note", "warning", "error"]
    message: str
    fix: str = ""
    facts: dict[str, Any] = field(default_factory=dict)  # the figures of the message, for programs to read

    def __str__(self) -> str:
        return f"{self.status:<8}{self.topic:<13}{self.message}" + (f"\n{'':21}{self.fix}" if self.fix else "")
