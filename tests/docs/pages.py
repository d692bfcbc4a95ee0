"""The manual's pages, and the steps that their code blocks hold."""

import functools
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = sorted(
    path for pattern in ("*.md", "docs/**/*.md", "kernels/*.md", "profiling/*.md") for path in ROOT.glob(pattern)
)
TRANSLATIONS = {  # each Chinese page, and its English one
    ROOT / "README.zh-CN.md": ROOT / "README.md",
    **{ROOT / "docs/zh" / page.name: page for page in sorted(ROOT.glob("docs/guide/*.md"))},
    ROOT / "docs/zh/troubleshooting.md": ROOT / "docs/troubleshooting.md",
}
LANGUAGES = {"sh", "python", "text", "yaml", "toml", "json"}
_FILE_NAME = re.compile(r"# ([\w./-]+\.(?:py|yaml|toml|sh))\n")


def name_of(page: Path) -> str:
    return str(page.relative_to(ROOT))


@functools.cache
def tokens(page: Path) -> list:
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def inline(page: Path, *kinds: str) -> list:
    return [child for token in tokens(page) for child in token.children or () if child.type in kinds]


@dataclass(frozen=True)
class Block:
    line: int  # of its first line of code
    language: str
    slow: bool
    text: str

    @property
    def file(self) -> str | None:
        """The file that it shows, if its first line is a comment that names one."""
        match = _FILE_NAME.match(self.text)
        return match[1] if match else None

    @property
    def is_excerpt(self) -> bool:
        return self.file is not None and (ROOT / self.file).is_file()


def blocks(page: Path) -> list[Block]:
    fences = [(token, token.info.split() or [""]) for token in tokens(page) if token.type == "fence"]
    return [Block(token.map[0] + 2, info[0], "slow" in info, token.content) for token, info in fences]


def _statements(block: Block) -> Iterator[Block]:
    """A statement ends with the first line after which bash finds nothing missing."""
    text, start = "", block.line
    for number, line in enumerate(block.text.splitlines(keepends=True), block.line):
        if not text and (not line.strip() or line.lstrip().startswith("#")):
            continue
        text, start = text + line, start if text else number
        parsed = subprocess.run(["bash", "-n"], input=text, text=True, capture_output=True)
        if not (line.endswith("\\\n") or parsed.returncode or parsed.stderr):
            yield Block(start, "sh", block.slow, text)
            text = ""
    assert not text, f"The statement at line {start} is not valid shell: {text}"


def _program(parts: list[Block]) -> Block:
    """With each line at its number in the page, for tracebacks."""
    text = ""
    for part in parts:
        text += "\n" * (part.line - 1 - text.count("\n")) + part.text
    return Block(parts[-1].line, "python", parts[-1].slow, text)


def steps(page: Path, slow: bool) -> list[Block]:
    """In order: files to save, shell statements, and one program of all the Python blocks, where the last stands."""
    found = [block for block in blocks(page) if not block.is_excerpt]
    python = [block for block in found if block.language == "python" and not block.file and (slow or not block.slow)]
    shell = [each for block in found if block.language == "sh" and not block.file for each in _statements(block)]
    files = [block for block in found if block.file]
    return sorted([*files, *shell, *([_program(python)] if python else [])], key=lambda step: step.line)
