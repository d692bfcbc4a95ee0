import ast
import os
import shutil

import pytest
import yaml

from npu_tts.platform import chips
from tests.config.samples import shipped_config
from tests.support import NPU_TTS, ROOT, dry_run, run


@pytest.mark.parametrize(
    ("name", "soc"),
    [("910b", "Ascend910B3"), ("Ascend910B4-1", "Ascend910B4-1"), ("a3", "Ascend910_9391"), ("310P3", "Ascend310P3")],
)
def test_names(name, soc):
    assert chips.parse_chip(name).soc == soc


@pytest.mark.parametrize("family", ["qwen3_tts", "voxcpm"])
def test_each_chip_has_a_config_in_a_dtype_that_it_runs(family):
    for chip in chips.CHIPS:
        config = yaml.safe_load(shipped_config(family, chip).read_text())
        assert config["dtype"] == chip.family.dtypes[0]
        assert config["pipeline"] == f"npu_tts_{family}"


def test_no_code_outside_the_table_names_a_family():
    """The exceptions list what is documented or reported of single chips. A new family starts with none of that."""
    exceptions = {
        "dryrun/limits.py",
        "dryrun/reported_faults.py",
        "dryrun/vendor/attention.py",
        "dryrun/vendor/elementwise.py",
    }
    package, names = ROOT / "npu_tts", chips.names()
    naming = {
        str(path.relative_to(package))
        for path in package.rglob("*.py")
        if any(name in path.read_text() for name in names)
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and node.value in names
    }
    assert naming == {"platform/chips.py", *exceptions}


# It must have a name that torch-npu knows, so it takes that of the 910B1.
NEW_ROW = 'ChipFamily("Z9", (("Z9", 40, None, ["Ascend910B1"]),), dtypes=("float16", "float32"), triton=True),'


@pytest.mark.dryrun
def test_a_new_family_is_one_row(checkpoint, tmp_path):
    package = shutil.copytree(ROOT / "npu_tts", tmp_path / "npu_tts")
    table = package / "platform" / "chips.py"
    table.write_text(table.read_text().replace("\n)\n# The first Ascend 910", f"\n{NEW_ROW})\n# The first Ascend 910"))
    here = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}}

    resolve = "config", "resolve", "Qwen/Qwen3-TTS-12Hz-0.6B-Base", "--omni-version", "0.30", "--chip", "Z9"
    config = yaml.safe_load(run(*NPU_TTS, *resolve, **here).stdout)
    assert (config["dtype"], config["stages"][0]["hf_overrides"]) == ("float16", {"chunk_frames": 8})

    speak = (
        "speak",
        checkpoint("voxcpm2"),
        "Hello.",
        "--max-length=256",
        "--chunk-frames=1",
        "--max-frames=1",
        "-oa.wav",
    )
    _, report = dry_run(tmp_path, *NPU_TTS, *speak, chip="Z9", **here)
    assert (report["chip"], report["cpu_fallbacks"]) == ("Z9", 0)
    assert report["replays"]
    assert {"aclnnFusedInferAttentionScoreV3", "aclnnSwiGlu", "triton"} <= set(report["kernels"])


def test_the_manual_shows_the_table():
    rows = [line.strip("| ").split(" | ") for line in (ROOT / "docs" / "dry-run.md").read_text().splitlines()]
    shown = {row[0]: row[2:] for row in rows if row[0] in chips.names()}
    word = {True: "yes", False: "no"}
    assert shown == {
        family.name: [family.dtypes[0], str(family.max_graphs), family.operators, word[family.triton], word[family.nz]]
        for family in chips.FAMILIES
    }
