"""No regular expression in the package takes more than linear time, whatever text it meets.

Each pattern is found in the source, with the way it is applied. Texts that match it are drawn, a part of each is
repeated many times, and the end is spoilt: that is what makes a pattern backtrack.
"""

import ast
import importlib
import random
import re
import signal
import time
from collections import ChainMap, defaultdict
from contextlib import suppress
from re import _compiler, _parser

import pytest

from tests.support import ROOT

ANCHORED = ("match", "fullmatch")
FUNCTIONS = {*ANCHORED, "compile", "search", "sub", "subn", "split", "findall", "finditer"}
ALPHABET = "1a /\n._'\"-:\t,=A语"
LENGTH, DRAWS = 2000, 6
TOO_LONG = 2.0  # CPU seconds
# What meets no text of a user's, or never much: by file, a part of the pattern.
EXEMPT = {
    "build.py": "aclnn",  # torch-npu's library
    "entries.py": "    def ",  # vLLM-Omni's source
    "sentences.py": "mrs|ms",  # the twelve characters before a stop
}


def drawn(items, chance):
    """A text that fits, as its pieces. Look-arounds and anchors are passed over."""
    pieces, literal = [], False
    for op, value in items:
        if op.name == "LITERAL":
            pieces.append((pieces.pop() if literal else "") + chr(value))
        elif op.name in ("IN", "ANY", "NOT_LITERAL"):
            one = _compiler.compile(_parser.SubPattern(items.state, [(op, value)]))
            named = (
                [chr(v[0] if kind.name == "RANGE" else v) for kind, v in value if kind.name in ("RANGE", "LITERAL")]
                if op.name == "IN"
                else []
            )
            pieces.append(chance.choice([c for c in (*ALPHABET, *named) if one.match(c)][:6] or ["x"]))
        elif op.name == "BRANCH":
            pieces += drawn(chance.choice(value[1]), chance)
        elif op.name == "SUBPATTERN":
            pieces += drawn(value[-1], chance)
        elif op.name.endswith("_REPEAT"):
            pieces += drawn(value[2], chance) * max(1, value[0])
        literal = op.name == "LITERAL"
    return pieces


def attacks(pattern):
    """(start, part to repeat)"""
    chance, parsed = random.Random(0), _parser.parse(pattern.pattern, pattern.flags)
    examples = {tuple(drawn(parsed, chance)) for _ in range(DRAWS)}
    spans = ((p, i, j) for p in examples for i in range(len(p)) for j in range(i + 1, len(p) + 1))
    return sorted({("".join(p[:i]), "".join(p[i:j])) for p, i, j in spans if j - i <= 2 or not i})


def seconds(pattern, method, text):
    def stop(*args):
        raise TimeoutError

    text = text.encode() if isinstance(pattern.pattern, bytes) else text
    handler, started = signal.signal(signal.SIGVTALRM, stop), time.thread_time()
    signal.setitimer(signal.ITIMER_VIRTUAL, TOO_LONG)
    try:
        getattr(pattern, method)(text)
    except TimeoutError:
        return float("inf")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
    return time.thread_time() - started


def slow_text(pattern, method):
    """Describes a text on which four times the length takes over ten times as long, each time it is tried."""
    if not re.search(r"[*+]|,\}", str(pattern.pattern)):
        return None
    for start, part in attacks(pattern):
        for end in ("\0", "\n\0"):
            short, long = (start + part * (n * LENGTH // len(part)) + end for n in (1, 4))
            first = seconds(pattern, method, short)
            if first > TOO_LONG or (
                first > 3e-4
                and all(seconds(pattern, method, long) > 10 * seconds(pattern, method, short) for _ in range(3))
            ):
                return f"{start!r} + {part!r} * n + {end!r}"
    return None


def method_of(call, tree):
    """`findall` stands for every use that is not anchored."""
    uses = {call.func.attr}
    if uses == {"compile"}:
        names = {
            target.id
            for node in tree.body
            if isinstance(node, ast.Assign) and call in ast.walk(node)
            for target in node.targets
        }
        reads = [n for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id in names and type(n.ctx) is ast.Load]
        methods = {node.value: node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        uses = {methods.get(node) for node in reads or [call]}
    return max(uses, key=len) if uses <= set(ANCHORED) else "findall"


def patterns_in(path):
    """Where a pattern comes from a table, every raw string of the file is taken for one."""
    source = path.read_text()
    tree = ast.parse(source)
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and (getattr(node.func.value, "id", ""), node.func.attr in FUNCTIONS) == ("re", True)
    ]

    def value(node):
        """A local variable counts as a plain word."""
        scope = {"re": re}
        if any(isinstance(part, ast.Name) and part.id.isupper() for part in ast.walk(node)):
            scope = vars(importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)))
        with suppress(AttributeError, TypeError):
            return eval(ast.unparse(node), {}, ChainMap(scope, defaultdict(lambda: "word")))

    for call in calls:
        given = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
        flags = sum(value(node) for node in given if re.fullmatch(r"re\.[A-Z][\w.| ]*", ast.unparse(node)))
        texts = [value(call.args[0])]
        if texts[0] in (None, "word"):
            strings = (node for node in ast.walk(tree) if isinstance(node, ast.Constant | ast.JoinedStr))
            lines = source.encode().split(b"\n")
            texts = [value(node) for node in strings if lines[node.lineno - 1][node.col_offset :].startswith(b"r")]
        for text in (text for text in texts if EXEMPT.get(path.name, "\0") not in str(text)):
            with suppress(re.error):  # a piece of a pattern
                yield call.lineno, re.compile(text, flags), method_of(call, tree)


@pytest.mark.heavy
def test_every_pattern_in_the_package_is_linear():
    files = [path for path in sorted((ROOT / "npu_tts").rglob("*.py")) if "\nimport re\n" in path.read_text()]
    found = {(pattern, method): f"{path.name}:{line}" for path in files for line, pattern, method in patterns_in(path)}
    assert len(found) > 100
    slow = [f"{place}: {use[0].pattern!r} on {text}" for use, place in found.items() if (text := slow_text(*use))]
    assert not slow, "\n".join(slow)


@pytest.mark.parametrize(
    ("pattern", "method"),
    [(r"(?:[1-3]?[0-9]{1,15}\.[0-9]{3}\t? )*", "fullmatch"), (r"_?\d+$", "findall"), (r"a(.*)=(.*);", "match")],
)
def test_backtracking_is_found(monkeypatch, pattern, method):
    monkeypatch.setitem(globals(), "TOO_LONG", 0.1)
    assert slow_text(re.compile(pattern), method)
