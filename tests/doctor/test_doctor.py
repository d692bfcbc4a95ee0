import json
import os
import shutil
from pathlib import Path

import pytest

from npu_tts.doctor import cards, environment, model, packages
from npu_tts.errors import NpuTtsError
from npu_tts.platform import hardware, releases, smi
from npu_tts.supervisor import preflight
from scripts import write_releases
from tests.support import NPU_TTS, ROOT, python_path, run, shared_data

SETS = {release.minor: release for release in releases.RELEASES if release.ascend}


def table(name):
    return shared_data(f"npu-smi/npu-smi_{name}.txt").read_text()


def said(checks, *statuses):
    return [f"{check.message} {check.fix}" for check in checks if check.status in statuses]


@pytest.mark.parametrize(
    ("name", "chip", "free_mib", "tenants"),
    [
        ("910B2C", "910B2C", [44835, 44849], [[124528], []]),
        ("A3", "A3", [62403, 62660, 62420, 54968], [[], [], [], [990711]]),
        ("310P3", "310P", [19677, 19676], [[], []]),
        ("310P3_vnpu_container", "310P", [8192], [[]]),
        ("310B4", "310B4", [11981], [[]]),
    ],
)
def test_npu_smi(npu_smi, name, chip, free_mib, tenants):
    npu_smi(table(name).replace("\n", "\r\n"))
    found = hardware.detect()
    assert (found.chip.name, [gib * 1024 for gib in found.free_gib]) == (chip, free_mib)
    facts = [check.facts for check in cards.checks() if check.topic == "card"]
    assert [[tenant["pid"] for tenant in card["tenants"]] for card in facts] == tenants


def test_tenants_health_and_driver_are_reported(npu_smi):
    npu_smi(table("910B2C"))
    first, second = said(cards.checks(), "warning")
    assert "python3.8 (pid 124528, 17.0 GiB)" in first and "none that this container can see" in second
    assert "23.0.2.1" in said(cards.checks(), "ok")[0]
    npu_smi(table("310B4"))
    assert "Its health is Alarm. It is an unknown chip" in said(cards.checks(), "warning")[0]


def test_visible_devices_are_renumbered(npu_smi, monkeypatch):
    npu_smi(table("A3"))
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2,3")
    assert [gib * 1024 for gib in hardware.detect().free_gib] == [62420, 54968]
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4")
    assert "the devices here are 0 to 3" in said(cards.checks(), "error")[0]


@pytest.mark.parametrize(
    ("printed", "ending", "words"),
    [
        ("dcmi module initialize failed. ret is -8005", "exit 1", "ret is -8005"),
        ("", "sleep 600", "no answer"),
        ("| 0 910B3 | OK | 1 |", "", "cannot read"),
    ],
)
def test_a_broken_npu_smi(npu_smi, monkeypatch, printed, ending, words):
    npu_smi(printed, ending)
    monkeypatch.setattr(smi, "DEADLINE_SECONDS", 0.5)
    assert words in said(cards.checks(), "error")[0]
    with pytest.raises(NpuTtsError, match=words):
        hardware.detect()


def with_packages(monkeypatch, found):
    monkeypatch.setattr(releases, "installed", found.get)
    return list(packages.checks())


@pytest.mark.parametrize("known", SETS.values(), ids=lambda known: known.omni)
def test_a_known_set_is_recognised(monkeypatch, known):
    checks = with_packages(monkeypatch, known.packages | {"torch": f"{known.torch}+cpu", "vllm": f"{known.vllm}+empty"})
    assert f"The known set of vLLM-Omni {known.omni}" in said(checks, "ok")[0]


@pytest.mark.parametrize(
    ("changes", "status", "needs"),
    [
        ({"vllm-omni": "0.32.0rc1"}, "error", "It needs vllm-omni==0.28.0."),
        ({"vllm-ascend": "0.35.0rc1", "vllm": "0.28.1"}, "error", "It needs vllm==0.28.0 vllm-ascend==0.28.0rc1."),
        ({"transformers": "5.14.10"}, "warning", "It needs transformers==5.14.1."),
        ({"torch": "2.13.0"}, "error", "does not go with torch 2.13.0"),
        ({"torch": "2.10.0+cu128"}, "error", "CUDA build"),
    ],
)
def test_the_nearest_set_is_named(monkeypatch, changes, status, needs):
    assert needs in said(with_packages(monkeypatch, SETS[28].packages | changes), status)[0]


# As the requirements of vllm-ascend 0.35.0rc1 spell them.
NEWEST_IMAGE = {
    "vllm": "0.35.0+empty",
    "vllm-ascend": "0.35.0rc1",
    "torch": "2.13.0+cpu",
    "torch-npu": "2.13.0.post1+dev20261216",
    "transformers": "5.19.0",
    "triton-ascend": "3.6.0+dev20261215",
}


def test_an_image_that_no_vllm_omni_goes_with_is_known_and_cannot_serve(monkeypatch):
    checks = with_packages(monkeypatch, NEWEST_IMAGE)
    known, triton = said(checks, "ok")
    assert "The known set of vllm-ascend 0.35.0rc1" in known and "triton-ascend 3.6.0" in triton
    assert "To serve, use the vllm-ascend 0.30.0rc2 image" in said(checks, "note")[-1]
    assert said(checks, "warning") == said(checks, "error") == []
    monkeypatch.setattr(preflight.doctor, "examine", lambda model, deadline: checks)
    with pytest.raises(NpuTtsError, match="without vLLM-Omni"):
        preflight.examine("MODEL")


@pytest.mark.parametrize(
    ("changes", "status", "needs"),
    [
        ({"vllm-omni": "0.32.0rc1"}, "error", "vLLM-Omni 0.30.0 in the vllm-ascend 0.30.0rc2 image"),
        ({"transformers": "5.27.1"}, "warning", "is vllm-ascend 0.35.0rc1. It needs transformers==5.19.0."),
        ({"triton-ascend": "3.2.0"}, "warning", "is 3.2.0, and vllm-ascend 0.35.0rc1 is built with 3.6.0"),
    ],
)
def test_a_change_to_that_image_is_named(monkeypatch, changes, status, needs):
    (message,) = said(with_packages(monkeypatch, NEWEST_IMAGE | changes), status)
    assert needs in message


def test_the_constraints_and_the_manual_follow_the_table_of_releases():
    """After a change to the table, run scripts/write_releases.py."""
    files = write_releases.files()
    assert {path: path.read_text("utf-8") for path in files} == files
    assert set(ROOT.glob("constraints/vllm-omni-*.txt")) < files.keys()
    assert all(
        f"| {release.omni} | {release.vllm} |" in files[ROOT / "docs/serving.md"] for release in releases.RELEASES
    )


def test_a_known_fault_is_named(monkeypatch):
    (warning,) = said(with_packages(monkeypatch, SETS[18].packages), "warning")
    assert "Voice cloning" in warning and "issues/2323" in warning


@pytest.mark.parametrize(("version", "status"), [("9.1.0", "ok"), ("8.5.0", "warning")])
def test_cann(monkeypatch, tmp_path, version, status):
    (tmp_path / "aarch64-linux").mkdir()
    record = f"package_name=Ascend-cann-toolkit\nversion={version}\ninnerversion=V100\n"
    (tmp_path / "aarch64-linux/ascend_toolkit_install.info").write_text(record)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    check = with_packages(monkeypatch, SETS[30].packages)[0]
    assert (check.topic, check.status, check.facts) == ("CANN", status, {"version": version})


@pytest.mark.parametrize(
    ("name", "harmful", "harmless", "status"),
    [
        ("TASK_QUEUE_ENABLE", "2", "1", "error"),
        ("ASCEND_LAUNCH_BLOCKING", "1", "0", "error"),
        ("PYTORCH_NPU_ALLOC_CONF", "pin_memory_expandable_segments:True", "expandable_segments:True", "error"),
        ("VLLM_PLUGINS", "ascend", "ascend,npu_tts", "warning"),
        ("NPU_TTS_DISABLE", "1", "0", "warning"),
    ],
)
def test_variables(monkeypatch, name, harmful, harmless, status):
    monkeypatch.setattr(os, "environ", {name: harmful})
    assert [(check.status, check.facts) for check in environment.checks()] == [(status, {name: harmful})]
    monkeypatch.setattr(os, "environ", {name: harmless})
    assert [check.status for check in environment.checks()] == ["ok"]


@pytest.mark.parametrize(
    ("name", "cut", "missing", "pointer"),
    [
        ("customvoice", "speech_tokenizer/model.safetensors", "merges.txt", "model.safetensors"),
        ("voxcpm-0.5b", "audiovae.pth", "tokenizer.json", "pytorch_model.bin"),
    ],
)
@pytest.mark.heavy
def test_a_models_files(checkpoint, tmp_path, name, cut, missing, pointer):
    folder = shutil.copytree(checkpoint(name), tmp_path / "model")
    assert [check.status for check in model.checks(str(folder))] == ["ok"]
    os.truncate(folder / cut, (folder / cut).stat().st_size - 100)
    (folder / missing).unlink()
    (folder / pointer).write_text("version https://git-lfs.github.com/spec/v1\n")
    found = " ".join(said(model.checks(str(folder)), "error"))
    for words in (f"{cut} is cut short", f"{missing} is missing", f"{pointer} is a Git LFS pointer"):
        assert words in found


@pytest.mark.heavy
def test_it_answers_when_imports_hang_crash_or_fail(tmp_path, checkpoint):
    sources = {
        "torch": f"import os, time\nopen({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))\ntime.sleep(600)",
        "vllm": "import os\nos.abort()",
        "vllm_omni": "raise ImportError('libhccl.so: cannot open shared object file')",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
        (tmp_path / f"{name}-0.30.0.dist-info").mkdir()
        (tmp_path / f"{name}-0.30.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 0.30.0\n")
    variables = os.environ | {"PYTHONPATH": python_path(tmp_path, ROOT)}
    done = run(*NPU_TTS, "doctor", checkpoint(), "--timeout", 4, "--json", env=variables, check=False)
    checks = json.loads(done.stdout)["checks"]
    hung, crashed, failed = [
        check["message"] for check in checks if (check["topic"], check["status"]) == ("imports", "error")
    ]
    assert "import torch hangs" in hung and 'torch.py", line 3' in hung
    assert "import vllm crashes: Aborted" in crashed and "libhccl.so" in failed
    assert (done.returncode, checks[-1]["status"]) == (1, "ok")
    assert not Path(f"/proc/{(tmp_path / 'pid').read_text()}").exists()


@pytest.mark.heavy
def test_a_sound_machine_with_no_card_passes():
    printed = run(*NPU_TTS, "doctor").stdout
    assert "No Ascend card was found" in printed and "import torch works" in printed
    assert f"The nearest known set is vLLM-Omni {SETS[max(SETS)].omni}" in printed
