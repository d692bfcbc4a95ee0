"""What a lint rule is, and what it reports."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from npu_tts.config.document import Place, Section

C = TypeVar("C")
Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

# Speech that is cut off sooner than this is reported: it is about 300 words, one long paragraph.
SHORTEST_CAP_SECONDS = 120
# Of a card's memory. The rest is for graphs, operator workspaces and the runtime, which no share accounts for.
LARGEST_SHARE = 0.9


@dataclass(frozen=True)
class Fault:
    """An error fails or gives wrong audio. A warning runs, but stutters, truncates, wastes speed or risks memory."""

    severity: Severity
    place: Place
    key: str
    message: str  # names the key and the consequence
    fix: str


def error(section: Section, key: Any, message: str, fix: str) -> Fault:
    return Fault("error", section.at(key), str(key), message, fix)


def warning(section: Section, key: Any, message: str, fix: str) -> Fault:
    return Fault("warning", section.at(key), str(key), message, fix)


def note(section: Section, key: Any, message: str, fix: str) -> Fault:
    return Fault("note", section.at(key), str(key), message, fix)


@dataclass(frozen=True)
class Finding(Fault):
    rule: str
    source: str

    def as_json(self) -> dict[str, Any]:
        return {
            "rule": self.rule,
            "severity": self.severity,
            "file": self.place.file,
            "line": self.place.line,
            "key": self.key,
            "message": self.message,
            "fix": self.fix,
            "source": self.source,
        }

    def __str__(self) -> str:
        return f"{self.place}: {self.severity}: {self.message} [{self.rule}]\n    Fix: {self.fix}"


@dataclass(frozen=True)
class Rule(Generic[C]):
    name: str
    source: str  # a report, or the upstream code that shows it
    releases: Any  # those for which it holds; `in` asks
    check: Callable[[C], Iterable[Fault]]


@dataclass
class RuleSet(Generic[C]):
    """The rules for one server's configs. Call it to make a function a rule, named after it."""

    every_release: Any
    rules: list[Rule[C]] = field(default_factory=list)

    def __call__(self, source: str, releases: Any = None) -> Callable[[Callable[[C], Iterable[Fault]]], Rule[C]]:
        def add(check: Callable[[C], Iterable[Fault]]) -> Rule[C]:
            self.rules.append(Rule(check.__name__.replace("_", "-"), source, releases or self.every_release, check))
            return self.rules[-1]

        return add

    def run(self, case: C, release: Any) -> list[Finding]:
        """The gravest first. A value that several stages inherit is reported once."""
        found: dict[Any, Finding] = {}
        for rule in self.rules:
            for fault in rule.check(case) if release in rule.releases else ():
                found.setdefault(fault, Finding(**vars(fault), rule=rule.name, source=rule.source))
        return sorted(found.values(), key=lambda f: (SEVERITIES.index(f.severity), f.place.file, f.place.line or 0))
