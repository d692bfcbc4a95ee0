"""A Chinese page has the same commands, names, links and layout as its English page. Only comments may differ."""

import ast
import shlex
from collections import Counter

import pytest

from tests.docs import pages
from tests.docs.test_text import links
from tests.support import ROOT


def commands(page):
    """Each code block, without its comments and line breaks."""
    for block in pages.blocks(page):
        if block.language == "python":
            yield block.language, ast.unparse(ast.parse(block.text))
        elif block.language == "sh":
            for line in block.text.replace("\\\n", " ").splitlines():
                yield block.language, shlex.split(line, comments=True, posix=False)
        else:
            yield block.language, block.text


def targets(page):
    """Where its links lead, as English pages. A translated page has anchors of its own."""
    for target, anchor in links(page):
        english = pages.TRANSLATIONS.get(target, target)
        yield pages.name_of(english), "" if english in pages.TRANSLATIONS.values() else anchor


def assert_alike(chinese, english):
    assert [*commands(chinese)] == [*commands(english)], "the commands differ"
    for what, parts in {
        "code in running text": lambda page: (token.content for token in pages.inline(page, "code_inline")),
        "headings and rows": lambda page: (t.tag for t in pages.tokens(page) if t.type in ("heading_open", "tr_open")),
        "links": targets,
    }.items():
        assert Counter(parts(chinese)) == Counter(parts(english)), f"the {what} differ"


@pytest.mark.parametrize("chinese", pages.TRANSLATIONS, ids=pages.name_of)
def test_a_translation_follows_its_page(chinese):
    assert_alike(chinese, pages.TRANSLATIONS[chinese])


def test_no_chinese_page_escapes():
    assert set(ROOT.glob("docs/zh/*.md")) <= pages.TRANSLATIONS.keys()


PAGE = """# A

Give `--voice`.

```sh
npu-tts speak MODEL 'Hi # there' -o a.wav  # speaks
```

```python
f(1)
```
"""


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("-o a.wav", "-o b.wav", "commands"),
        ("there", "here", "commands"),
        ("f(1)", "f(2)", "commands"),
        ("```python\nf(1)\n```", "", "commands"),
        ("--voice", "--voices", "running text"),
        ("# A\n", "# A\n\n## B\n", "headings"),
    ],
)
def test_a_difference_is_noticed(tmp_path, old, new, said):
    (english := tmp_path / "en.md").write_text(PAGE)
    (same := tmp_path / "same.md").write_text(PAGE.replace("speaks", "合成").replace("Give", "请加上"))
    (changed := tmp_path / "changed.md").write_text(PAGE.replace(old, new))
    assert_alike(same, english)
    with pytest.raises(AssertionError, match=said):
        assert_alike(changed, english)
