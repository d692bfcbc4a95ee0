"""Checks a command that is not run against the options that its program accepts."""

import functools
import importlib
import re
import shlex
import sys
from itertools import groupby, pairwise

import click
import tomllib

from npu_tts.cli import cli
from tests.support import RELEASES_ENV, ROOT, run


def command_of(words):
    """Our command that the first of `words` name, and the words left."""
    command = cli
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        command, name, words = command.get_command(None, words[0]), words[0], words[1:]
        assert command is not None, f"npu-tts has no command {name}"
    return command, words


def make(words):
    makefile = (ROOT / "Makefile").read_text()
    for word in words:
        name, is_variable, _ = word.partition("=")
        assert re.search(rf"\$\({name}\)" if is_variable else rf"^{name}:", makefile, re.MULTILINE), (
            f"no {name} in make"
        )


def _expanded(words):
    """A shell variable is taken for 1 as an option's value, and for nothing as a word of its own."""
    kept = (word for before, word in pairwise(["", *words]) if before.startswith("-") or word[:1] != "$")
    return [re.sub(r"\$\w+", "1", word) for word in kept]


def _npu_tts(words):
    command, words = command_of(words)
    try:
        given = command.make_context("npu-tts", _expanded(words)).params
    except click.BadParameter as error:
        if "does not exist" in error.message:  # a step before this one would make the file
            return
        raise
    if command.name == "dry-run":
        _simple(list(given["command"]))


def _pip(words):
    run(sys.executable, "-m", "pip", *words, "--help")  # it stops at the first option that it does not know
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for before, word in pairwise(words):
        assert before not in ("-r", "-c") or (ROOT / word).is_file(), f"there is no {word}"
        if ours := re.match(r"(?:\.|npu-tts)\[(.+?)\]", word):
            assert set(ours[1].split(",")) <= extras.keys()


def _python(words):
    if words[:2] == ["-m", "benchmarks"]:
        importlib.import_module("benchmarks.__main__").main.make_context("benchmarks", words[2:])
    elif words[:2] in (["-m", "benchmarks.speech"], ["-m", "benchmarks.phone"]):
        importlib.import_module(words[1]).main.make_context(words[1], words[2:])


def _sgl_omni(words):
    source = (RELEASES_ENV / "sglang" / "sglang_omni" / "cli" / f"{words[0]}.py").read_text()
    for word in words:
        assert not word.startswith("--") or re.search(rf"^    {word[2:].replace('-', '_')}: ", source, re.MULTILINE)


def _pytest(words):
    run(sys.executable, "-m", "pytest", "--collect-only", *words, cwd=ROOT)  # it fails if that selects nothing


def _deploys(words):
    for word in words:
        assert not word.startswith("deploy/") or (ROOT / word).exists(), f"there is no {word}"


_PARSERS = {"npu-tts": _npu_tts, "make": make, "pip": _pip, "python": _python, "sgl-omni": _sgl_omni, "pytest": _pytest}
_PARSERS |= {"docker": _deploys, "kubectl": _deploys}


def _simple(words):
    while words and (re.match(r"\w+=", words[0]) or words[0] == "do"):
        words = words[1:]
    if words and words[0] in _PARSERS:
        _PARSERS[words[0]](words[1:])


@functools.cache
def parse(statement):
    assert " [-" not in statement, "a synopsis belongs in a text block"
    lexer = shlex.shlex(statement.replace("\\\n", " ").replace("\n", "\n;"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    for is_operator, words in groupby(lexer, lambda word: word in ("|", "||", "&&", ";", ">", "<", "&")):
        if not is_operator:
            _simple(list(words))
