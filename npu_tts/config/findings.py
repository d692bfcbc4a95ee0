"""Lint rules and their findings, for the configs of both vLLM-Omni and sglang-omni."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from typing import Any, Generic, Literal, TypeVar

from npu_tts.config.document import Place, Section

C = TypeVar("C")
Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

# Lint reports a cap that cuts speech off sooner than this. It is about 300 words, or one long paragraph.
SHORTEST_CAP_SECONDS = 120
# The share of a card's memory that a config may plan for. Graphs, operator workspaces and the runtime need the rest.
LARGEST_SHARE = 0.9


@dataclass(frozen=True)
class Finding:
    """With an error, the server fails or gives wrong audio. With a warning it runs, but worse than it could."""

    severity: Severity
    place: Place
    key: str
    message: str  # names the key and the consequence
    fix: str
    rule: str = ""  # `RuleSet.run` fills in these two
    source: str = ""

    def as_json(self) -> dict[str, Any]:
        rest = {key: getattr(self, key) for key in ("key", "message", "fix", "source")}
        return {"rule": self.rule, "severity": self.severity, **vars(self.place), **rest}

    def __str__(self) -> str:
        return f"{self.place}: {self.severity}: {self.message} [{self.rule}]\n    Fix: {self.fix}"


Findings = Iterator[Finding]


def _finding(severity: Severity, section: Section, key: Any, message: str, fix: str) -> Finding:
    return Finding(severity, section.at(key), str(key), message, fix)


error, warning, note = (partial(_finding, severity) for severity in SEVERITIES)


def did_you_mean(word: Any, known: Iterable[str], otherwise: str = "Remove it.", cutoff: float = 0.7) -> str:
    """The fix for an unknown name: the nearest known name, if one is close enough."""
    names = {name.lower(): name for name in known}
    close = get_close_matches(str(word).lower(), names, 1, cutoff)
    return f"Did you mean {names[close[0]]}?" if close else otherwise


@dataclass(frozen=True)
class Rule(Generic[C]):
    name: str
    source: str  # the bug report or the upstream code that shows the problem
    releases: range | None  # the releases that it applies to; None means all
    check: Callable[[C], Iterable[Finding]]


@dataclass
class RuleSet(Generic[C]):
    """The rules for one server's configs. Use it as a decorator: the function's name becomes the rule's name."""

    rules: list[Rule[C]] = field(default_factory=list)

    def __call__(self, source: str, releases: range | None = None) -> Callable[[Callable[[C], Any]], Rule[C]]:
        def add(check: Callable[[C], Iterable[Finding]]) -> Rule[C]:
            self.rules.append(Rule(check.__name__.replace("_", "-"), source, releases, check))
            return self.rules[-1]

        return add

    def run(self, config: C, release: int | None = None) -> list[Finding]:
        """Errors come first. A value that several stages inherit is reported once."""
        found: dict[Finding, Finding] = {}
        for rule in self.rules:
            for finding in rule.check(config) if rule.releases is None or release in rule.releases else ():
                found.setdefault(finding, replace(finding, rule=rule.name, source=rule.source))
        return sorted(found.values(), key=lambda f: (SEVERITIES.index(f.severity), f.place.file, f.place.line or 0))
