"""Follows each page from top to bottom, as a reader would.

- Each statement of an `sh` block is run by bash, in the page's folder (workspace.py), unless exceptions.py lists it.
  It must exit with 0, or as its comment says: `# exits with 1`. A synopsis with [brackets] belongs in a `text` block.
- A page's `python` blocks are one program, which runs under the dry run if it names the device.
- A block whose first line is a comment with a file's name is saved as that file. If the repository has the file, the
  block is an excerpt, and is compared with it.
- A fence that says `sh slow` or `python slow` is left to `make test-slow`.
"""

import re

import pytest

from tests.docs import exceptions, pages, parsing
from tests.docs.exceptions import first_match
from tests.docs.workspace import Hub, Servers, Workspace

pytestmark = pytest.mark.dryrun


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    return Hub(tmp_path_factory.mktemp("hub"))


@pytest.fixture(scope="module")
def servers():
    with Servers() as started:
        yield started


def is_slow(step):
    return step.slow or bool(step.language == "sh" and first_match(exceptions.SLOW, step.text))


def follow(page, folder, hub, servers=None):
    """With `servers`, it runs the slow steps too."""
    slow = servers is not None
    with Workspace(folder, hub, servers) as workspace:
        for step in pages.steps(page, slow):
            print(f"{page}:{step.line}: {step.text.strip().splitlines()[0]}")  # the last is the one that failed
            if step.file:
                workspace.save(step.file, step.text)
            elif step.language == "python":
                workspace.python(step.text, str(page))
            elif first_match(exceptions.NOT_RUN, step.text) or (is_slow(step) and not slow):
                parsing.parse(step.text)
            else:
                workspace.shell(step.text)


_ENGLISH = [page for page in pages.PAGES if page not in pages.TRANSLATIONS]  # the others have the same commands
_STEPS = {page: steps for page in _ENGLISH if (steps := pages.steps(page, slow=True))}
# Each command takes seconds to import torch. So `make test` follows these pages, and only parses the others' commands.
_ALWAYS = ("README.md", "docs/config.md", "docs/porting.md", "docs/sglang-omni.md")


@pytest.mark.parametrize("page", _STEPS, ids=pages.name_of)
def test_each_command_is_well_formed(page):
    for step in _STEPS[page]:
        if step.language == "sh" and not step.file:
            parsing.parse(step.text)


@pytest.mark.parametrize("page", [page for page in _STEPS if pages.name_of(page) in _ALWAYS], ids=pages.name_of)
def test_quick_commands(page, tmp_path, hub):
    follow(page, tmp_path, hub)


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.parametrize("page", _STEPS, ids=pages.name_of)
def test_all_commands(page, tmp_path_factory, hub, servers):
    follow(page, tmp_path_factory.mktemp("page"), hub, servers)  # a server may need this folder after the test


def test_each_exception_is_still_needed():
    commands = [step.text for steps in _STEPS.values() for step in steps if step.language == "sh"]
    patterns = [*exceptions.NOT_RUN, *exceptions.SLOW, *exceptions.SHORTENED]
    assert [each for each in patterns if not any(first_match([each], command) for command in commands)] == []


@pytest.mark.parametrize(
    ("language", "code", "said"),
    [
        ("sh", "npu-tts config resolve MODEL --chips A3", "No such option"),
        ("sh", "npu-tts config lint missing.yaml | cat", "cannot be read"),
        ("sh", "frobnicate", "command not found"),
        ("sh", "true  # exits with 1", "exit status 0"),
        ("sh", "echo '{}' > hello.wav", "hello.wav"),
        ("sh", "make dem", "no dem in make"),
        ("sh", "make demo MODLE=x", "no MODLE in make"),
        ("sh", "pip install --no-dep3 .", "no such option"),
        ("sh", "npu-tts dry-run -- npu-tts verify MODEL --out x", "No such option"),
        ("sh", "npu-tts dry-run [--fault FAULT] -- true", "a synopsis"),
        ("python", "import npu_tts\nnpu_tts.lode", 'page.md", line 3'),
    ],
)
def test_a_wrong_command_is_noticed(language, code, said, tmp_path, hub):
    (page := tmp_path / "page.md").write_text(f"```{language}\n{code}\n```\n")
    with pytest.raises(Exception, match=re.escape(said)):
        follow(page, tmp_path, hub)
