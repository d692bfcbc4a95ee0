"""What the pages point to and quote is still there."""

import inspect
import pkgutil
import re
from collections import Counter
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs import pages, parsing
from tests.support import ROOT

_MESSAGES = re.compile(r"npu-tts (refuses|knows|lacks|serves)\b")
each_page = pytest.mark.parametrize("page", pages.PAGES, ids=pages.name_of)


def anchors(page):
    """As GitHub makes them."""
    seen = Counter()
    for opening, heading in pairwise(pages.tokens(page)):
        if opening.type == "heading_open":
            words = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def links(page):
    for token in pages.inline(page, "link_open", "image"):
        url = urlsplit(token.attrs.get("href") or token.attrs["src"])
        if not url.scheme:
            yield (page.parent / unquote(url.path)).resolve() if url.path else page, unquote(url.fragment)


@each_page
def test_links_and_anchors(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@pytest.mark.parametrize("readme", ROOT.glob("README*.md"), ids=pages.name_of)
def test_the_readme_lists_every_page(readme):
    listed = {pages.TRANSLATIONS.get(target, target) for target, _ in links(readme)}
    assert {*ROOT.glob("docs/*.md"), *ROOT.glob("docs/guide/*.md")} - listed == set()


@each_page
def test_no_block_escapes_by_its_language(page):
    assert [block.line for block in pages.blocks(page) if block.language not in pages.LANGUAGES] == []


@each_page
def test_excerpts_stand_in_their_files(page):
    """Line by line and in order, with any indentation. Lines may be left out."""
    for block in pages.blocks(page):
        assert block.is_excerpt or not (block.file or "").startswith(("npu_tts/", "tests/")), f"no {block.file}"
        if block.is_excerpt:
            source = map(str.strip, (ROOT / block.file).read_text().splitlines())
            for line in map(str.strip, block.text.splitlines()[1:]):
                assert line in ("", "...") or line in source, f"line {block.line}: {block.file} lacks {line}"


@each_page
def test_commands_and_files_in_running_text(page):
    spans = [token.content for token in pages.inline(page, "code_inline")]
    synopses = [line for block in pages.blocks(page) if block.language == "text" for line in block.text.splitlines()]
    for text in spans + synopses:
        words = re.sub(r"[\[\]]", "", text).partition(" -- ")[0].split() or [""]
        if words[0] == "make":
            parsing.make(words[1:])
        elif words[0] == "npu-tts" and not _MESSAGES.match(text):
            command, words = parsing.command_of(words[1:])
            flags = {"--help", *(flag for param in command.params for flag in param.opts + param.secondary_opts)}
            assert command.name == "serve" or {word for word in words if word.startswith("--")} <= flags, text
        elif re.fullmatch(
            r"(npu_tts|tests|kernels|profiling|scripts|constraints|examples|docs|deploy)/[\w./*-]*", text
        ):
            assert any(ROOT.glob(text)), f"there is no {text}"


def test_the_porting_page_names_every_hook():
    tables = dict(
        re.findall(r"^\| `(npu_tts[\w.]+)` \| Is \|\n((?:\|.*\n)+)", (ROOT / "docs/porting.md").read_text(), re.M)
    )
    assert len(tables) == 10
    for name, table in tables.items():
        owner = pkgutil.resolve_name(name)
        members = {
            *vars(owner).get("__annotations__", ()),
            *(n for n, v in vars(owner).items() if inspect.isfunction(v)),
        }
        if name.endswith("Decoder"):  # its hooks stand between two headings
            hooks = inspect.getsource(owner).partition("# What a port may add")[2].partition("# For the engine")[0]
            members = set(re.findall(r"def (\w+)", hooks))
        members = {n for n in members if n == "__call__" or not n.startswith("__")} - {"check_fits"}
        assert members and members <= set(re.findall(r"`(\w+)[`(]", table)), name
