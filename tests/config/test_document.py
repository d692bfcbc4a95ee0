import codecs
import re

import pytest

from npu_tts.config import document, omni
from npu_tts.errors import InputError
from tests.config.samples import A2, QWEN, deploy_text, faults, lint

FAULTY = "# 语音合成：表示\n" + deploy_text(sampling={"max_tokens": 360}, top={"quantization": "fp8"})


def findings_of(tmp_path, data, name="my.yaml"):
    (tmp_path / name).write_bytes(data)
    return omni.lint(document.read(tmp_path / name), QWEN, A2, 30)


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + FAULTY.encode(),
        FAULTY.replace("\n", "\r\n").encode(),
        FAULTY.replace("\n", "\r").encode(),
        FAULTY.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + FAULTY.encode("utf-16-be"),
        FAULTY.encode("utf-32"),
        (FAULTY + "\n\n  \n").encode(),
    ],
)
def test_however_it_was_saved(tmp_path, data):
    clean = findings_of(tmp_path, FAULTY.encode())
    assert len(faults(clean)) == 2
    assert findings_of(tmp_path, data) == clean


def test_anchors_equal_the_file_written_out():
    anchored = """
x-common: &common {enforce_eager: true, gpu_memory_utilization: 0.6}
x-more: &more {enforce_eager: false, devices: "0"}
stages:
  - {<<: [*common, *more], stage_id: 0, gpu_memory_utilization: 0.5}
  - {<<: *common, stage_id: 1}
"""
    written = """
stages:
  - {enforce_eager: true, devices: "0", stage_id: 0, gpu_memory_utilization: 0.5}
  - {enforce_eager: true, gpu_memory_utilization: 0.6, stage_id: 1}
"""
    assert sorted(faults(lint(anchored))) == sorted(faults(lint(written)))
    assert next(f.place.line for f in lint(anchored) if f.rule == "memory-shares") == 2


def test_scalars_are_read_as_omegaconf_reads_them():
    parsed = document.parse("a: 1e-2\nb: '1e-2'\nc: 2026-13-45\nd: no", "f")
    assert parsed == {"a": 0.01, "b": "1e-2", "c": "2026-13-45", "d": False}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 20))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 20)
)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"stages:\n\t- stage_id: 0\n", "my.yaml:2: this line has a tab"),
        (b"a: 1\nstages:\n  - stage_id: 0\n    x: 1\n    x: 2\n", "my.yaml:5: duplicate key x, first set on line 4"),
        (BOMB.encode(), "my.yaml:6: with its aliases written out"),
        (MERGE_BOMB.encode(), "my.yaml:6: with its aliases written out"),
        (b"x: 1\na: &a [*a]\n", "my.yaml:2: an alias here holds itself"),
        (b"a: " + b"[" * 33 + b"]" * 33, "my.yaml:1: nested more than 32"),
        (b"a: " + b"[" * 100_000, "my.yaml:1: "),
        (b"a: *nowhere\n", "my.yaml:1: not valid YAML"),
        (b"a: 1\n---\nb: 2\n", "my.yaml:2: not valid YAML"),
        (b"a: 1\nb: !!python/name:os.system ''\n", "my.yaml:2: not valid YAML"),
        (b"a: 1\nb: !!int x\n", "my.yaml:2: this value cannot be read"),
        ("a: 1\ncustom_voice_dir: /声音\n".encode("gbk"), "my.yaml is not utf-8. Save it as UTF-8."),
        ("a: 1\n# 配置\n".encode("gbk"), "Line 2 of "),
        ("a: 1\n".encode("utf-16-le"), "NUL bytes"),
        (b"# nothing\n", "this file has none"),
        (b"- 1\n", "this file has none"),
        (b"#" * 300_000, "larger than 256 KiB"),
        (b"a: 1\nstages: {stage_id: 0}\n", "my.yaml:2: stages must be a list"),
        (b"stages:\n  - devices: '0'\n", "my.yaml:2: each entry of stages needs a stage_id"),
        (b"a: 1\nbase_config: gone.yaml\n", "my.yaml:2: base_config is looked for beside this file"),
        (b"a: 1\nbase_config: ./my.yaml\n", "my.yaml:2: base_config makes a cycle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(tmp_path, data, said):
    with pytest.raises(InputError, match=re.escape(said)):
        findings_of(tmp_path, data)


def test_a_cycle_of_two_files_is_shown(tmp_path):
    (tmp_path / "b.yaml").write_text("\n\nbase_config: my.yaml")
    with pytest.raises(InputError, match=r"b.yaml:3: base_config makes a cycle: .*my.yaml -> .*b.yaml -> .*my.yaml"):
        findings_of(tmp_path, b"base_config: b.yaml")
