"""The limits of `--max-launches`, which make a dry run fail."""

import re
from dataclasses import dataclass
from typing import Any

from npu_tts.errors import InputError


@dataclass(frozen=True)
class Budget:
    limit: int
    step: str | None = None  # None for the whole command

    def judge(self, host_launches: int, steps: list[dict[str, Any]]) -> dict[str, Any]:
        """A step is judged by its costliest call. With no launch at all nothing was tested, so the budget fails."""
        if self.step is not None:
            host_launches = next((step["max_launches"] for step in steps if step["name"] == self.step), 0)
        passed = 0 < host_launches <= self.limit
        return {"step": self.step, "limit": self.limit, "launches": host_launches, "passed": passed}


def parse(text: str) -> Budget:
    """Parses N or STEP=N."""
    match = re.fullmatch(r"(?:(.+)=)?\s*([0-9]{1,15})", text.strip())
    if not match or not int(match[2]):
        raise InputError(f"{text!r} is not a launch budget. Write a number from 1 up, or STEP=NUMBER, as in frame=400.")
    return Budget(int(match[2]), match[1] and match[1].strip())
