import json
import os
import sys

import pytest
import yaml
from click.testing import CliRunner

from npu_tts.cli import cli
from npu_tts.errors import InputError
from npu_tts.platform.releases import KNOWN, spell
from tests.config.samples import QWEN, legacy_text
from tests.support import NPU_TTS, ROOT, run, shared_data

CASES = ROOT.parent / "shared/data/config-cases/expected.json"


def config(*args):
    return CliRunner().invoke(cli, ["config", *map(str, args)], catch_exceptions=False)


@pytest.mark.parametrize("case", json.loads(CASES.read_text()) if CASES.exists() else [], ids=lambda case: case["file"])
def test_a_shared_case_gets_its_verdict(case):
    server, _, version = case["omni_version"].rpartition(" ")
    path = shared_data("config-cases") / case["file"]
    done = config(
        "lint",
        path,
        "--model",
        case["model"],
        "--chip",
        case["soc"],
        f"--{server or 'omni'}-version",
        version,
        "--json",
    )
    found = [f for f in json.loads(done.stdout)["findings"] if f["severity"] != "note"]
    assert done.exit_code == (case["verdict"] == "error")
    assert {(f["severity"], f["key"]) for f in found} == ({(case["verdict"], case["key"])} if case["key"] else set())
    for finding in found:
        assert case["key"] in finding["message"] and finding["fix"] and finding["file"] == str(path)
        assert case["key"] in path.read_text().splitlines()[finding["line"] - 1]


@pytest.mark.heavy
def test_resolve_then_lint_with_no_torch(checkpoint, tmp_path):
    program = "import sys; sys.modules['torch'] = sys.modules['numpy'] = None; from npu_tts.cli import main; main()"
    command, file = (sys.executable, "-c", program, "config"), tmp_path / "a.yaml"
    done = run(*command, "resolve", checkpoint("voxcpm-1.5"), "--devices", "0-7", "-o", file)
    assert "No Ascend card was found" in done.stderr and "vLLM-Omni is not installed" in done.stderr
    assert "VoxCPM1.5" in file.read_text() and yaml.safe_load(file.read_text())["stages"][0]["num_replicas"] == 8
    assert run(*command, "lint", file).stdout == "0 errors, 0 warnings, 0 notes\n"
    file.write_text(legacy_text())
    assert "stages:" in run(*command, "migrate", file).stdout
    assert "config_cls" in run(*command, "resolve", "Zyphra/zonos2").stdout


def test_the_cards_are_asked_unless_a_chip_is_named(npu_smi):
    npu_smi(shared_data("npu-smi/npu-smi_910B2C.txt").read_text())
    detected, named = (
        json.loads(config("resolve", QWEN.hub_id, "--json", *more).stdout) for more in ([], ["--chip", "A3"])
    )
    assert "910B2C" in detected["yaml"] and "43.8 of 64 GiB free" in str(detected["choices"])
    assert "64.0 of 64 GiB free" in str(named["choices"])


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["resolve", "someone/else"], "not a model that npu-tts knows"),
        (["resolve", "./nowhere"], "neither a folder nor a hub id"),
        (["resolve", QWEN.hub_id, "--devices", "7-0"], "not a list of devices"),
        (["resolve", QWEN.hub_id, "--omni-version", "0.14.0"], f"knows vLLM-Omni {spell(KNOWN)}"),
        (["resolve", QWEN.hub_id, "--free-memory", "99"], "cannot be free"),
        (["lint", "nowhere.yaml"], "cannot be read"),
    ],
)
def test_bad_input_is_named(args, said):
    with pytest.raises(InputError, match=said):
        config(*args)


def test_bad_input_exits_with_2():
    done = run(*NPU_TTS, "config", "lint", "nowhere.yaml", check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "cannot be read" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("command", ["lint", "migrate"])
def test_a_gbk_file_needs_its_encoding_named(tmp_path, command):
    file, text = (
        tmp_path / "my.yaml",
        "\n# 我的配置\n" + legacy_text(talker={"tokenizer": "x"}).replace(": x", ": 声音"),
    )
    file.write_text(text, "utf-8")
    wanted = config(command, file, "--json").stdout
    file.write_text(text, "gbk")
    with pytest.raises(InputError, match=r"Line 2 of .*my.yaml is not utf-8. .*--encoding gbk"):
        config(command, file)
    assert config(command, file, "--json", "--encoding", "gbk").stdout == wanted
    assert ("声音" if command == "migrate" else "old-schema") in wanted


def test_migration_keeps_values_and_lists_the_rest(tmp_path):
    old = tmp_path / "old.yaml"
    old.write_text(legacy_text(release=16, talker={"max_model_len": 3000, "gone": 1}, top={"async_chunk": None}))
    result = json.loads(config("migrate", old, "--chip", "910B", "--json", "-o", tmp_path / "new.yaml").stdout)
    new = yaml.safe_load((tmp_path / "new.yaml").read_text())
    assert new == result["config"] and new["async_chunk"] is False
    talker = new["stages"][0]
    assert (talker["max_model_len"], talker["max_num_seqs"], talker["devices"], talker["enforce_eager"]) == (
        3000,
        1,
        "0",
        True,
    )
    assert new["connectors"]["codes"]["extra"]["codec_left_context_frames"] == 72
    dropped = {item["key"]: item["line"] for item in result["dropped"]}
    assert {"gone", "scheduler_cls", "edges", "defaults", "engine_input_source", "architectures"} < dropped.keys()
    assert all(key in old.read_text().splitlines()[line - 1] for key, line in dropped.items())
    assert "eager-talker" in [finding["rule"] for finding in result["findings"]]
    assert "error" not in [finding["severity"] for finding in result["findings"]]


def test_a_model_that_upstream_dropped_migrates_to_our_pipeline():
    result = json.loads(
        config("migrate", shared_data("config-cases/f05_legacy_voxcpm15_removed.yaml"), "--json").stdout
    )
    assert (result["config"]["pipeline"], result["findings"]) == ("npu_tts_voxcpm", [])


def test_migration_overwrites_nothing(tmp_path):
    old, other = tmp_path / "old.yaml", tmp_path / "other.yaml"
    old.write_text(legacy_text())
    other.write_text("mine")
    os.link(old, tmp_path / "hard.yaml")
    (tmp_path / "soft.yaml").symlink_to(old)
    for name in ("old.yaml", "hard.yaml", "soft.yaml"):
        with pytest.raises(InputError, match="never overwritten"):
            config("migrate", old, "-o", tmp_path / name, "--force")
    with pytest.raises(InputError, match="exists"):
        config("migrate", old, "-o", other)
    assert (old.read_text(), other.read_text()) == (legacy_text(), "mine")
