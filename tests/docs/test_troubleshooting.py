"""Each message that the page quotes is still printed by someone."""

import ast
import re

import pytest

from npu_tts.platform.releases import MAIN
from tests.support import ROOT, release_home, run

_OURS, _THEIRS = (ROOT / "docs" / "troubleshooting.md").read_text().split("## Messages of other packages")


def quotes(text):
    """Each message's fixed parts, with the cell beside it."""
    for first, second in re.findall(r"^\| (`.*?`) \| (.*?) \|", text, re.MULTILINE):
        for message in re.findall("`(.*?)`", first):
            yield [part.strip() for part in message.split("…")], second


def our_messages():
    for path in (ROOT / "npu_tts").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.JoinedStr):
                yield "".join(
                    getattr(part, "value", "") if isinstance(part, ast.Constant) else "…" for part in node.values
                )
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = None  # a docstring is no message
    yield from (ROOT / "npu_tts" / "dryrun" / "runtime.c").read_text().splitlines()


def test_ours_stand_in_the_source():
    source = "\n".join(our_messages())
    quoted = [".*".join(map(re.escape, parts)) for parts, _ in quotes(_OURS)]
    assert len(quoted) > 30
    assert [pattern for pattern in quoted if not re.search(pattern, source)] == []


@pytest.mark.server
def test_those_of_other_packages_stand_in_theirs():
    quoted = [(part, package) for parts, package in quotes(_THEIRS) for part in parts if package.isidentifier()]
    files = "--include=*.py", "--include=NPUErrorCodes.h", "--include=libtorch_npu.so"
    assert len(quoted) > 10
    assert [
        part
        for part, package in quoted
        if run("grep", "-rqF", *files, part, release_home(MAIN) / package, check=False).returncode
    ] == []
