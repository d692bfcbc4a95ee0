"""`npu-tts dry-run` from outside."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from npu_tts import InputError
from npu_tts.dryrun import launcher
from npu_tts.platform import host
from npu_tts.platform.chips import parse_chip
from tests.support import NPU_TTS, dry_run, run

pytestmark = pytest.mark.dryrun


def script(folder, source):
    path = folder / "program.py"
    path.write_text(textwrap.dedent(source).lstrip())
    return sys.executable, path


def test_the_report_has_the_totals_of_all_processes_and_the_lines_at_fault(tmp_path):
    program = """
        import subprocess, sys, torch
        x = torch.zeros(2, device="npu")
        for _ in range(3):
            y = torch.i0(x)
        assert y.tolist() == torch.i0(torch.zeros(2)).tolist()
        assert torch.npu.get_device_name() == "Ascend910B4"
        assert torch.version.cann == "not known", "the import of torch-npu searched the working directory"
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, __file__, "child"], check=True)
            sys.exit(7)
    """
    (tmp_path / "ascend_toolkit_install.info").write_text("version=1.2.3")
    environment = os.environ | {"NPU_TTS_CACHE": str(tmp_path / "cache")}  # so that this is a first use
    done, report = dry_run(
        tmp_path, *script(tmp_path, program), chip="910b4", check=False, env=environment, cwd=tmp_path
    )
    assert done.returncode == 7, done.stderr
    assert (report["version"], report["chip"], report["cpu_fallbacks"], report["device_kernels"]) == (1, "910B4", 6, 2)
    found = [(f["kind"], f["file"], f["line"], f["count"]) for f in report["findings"]]
    assert found == [("cpu_fallback", str(tmp_path / "program.py"), 4, 6), ("blocking_call", found[0][1], 5, 2)]
    assert all(finding["fix"] for finding in report["findings"])
    assert "6 cpu fallbacks" in done.stderr
    assert not done.stdout


def test_a_capture_refuses_a_blocking_call_and_a_legacy_operator(tmp_path):
    program = """
        import torch
        x = torch.ones(4, 4, 4, device="npu")
        torch.npu.config.allow_internal_format = True
        try:
            with torch.npu.graph(torch.npu.NPUGraph()):
                x.sum().item()
        except RuntimeError as error:
            print(error)
        with torch.npu.graph(torch.npu.NPUGraph()):
            torch.conv1d(x, x)
    """
    done, _ = dry_run(tmp_path, *script(tmp_path, program), check=False)
    assert "blocking call is not allowed" in done.stdout
    assert done.returncode == 1
    assert "aclop" in done.stderr


def test_a_python_that_ignores_pythonpath_gets_an_error_and_not_garbage(tmp_path):
    done, _ = dry_run(tmp_path, sys.executable, "-E", "-c", "import torch; print(torch.ones(1).npu() + 1)", check=False)
    assert done.returncode != 0
    assert "did not load npu-tts" in done.stderr


def test_an_existing_sitecustomize_still_runs_and_torch_is_not_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    command = sys.executable, "-c", "import sys; print('torch' in sys.modules)"
    done, report = dry_run(tmp_path, *command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.stdout.count("theirs") == 2, "once for npu-tts, once for its command"
    assert "False" in done.stdout
    assert report["host_launches"] == 0


def test_a_signal_reaches_the_command_and_the_report_is_still_written(tmp_path):
    command = *NPU_TTS, "dry-run", "--report", tmp_path / "r.json", "--", "sh", "-c", "sleep 1; echo up; exec sleep 60"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL) as process:
        assert process.stdout.readline() == b"up\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 128 + signal.SIGTERM
    assert json.loads((tmp_path / "r.json").read_text())["syncs"] == 0


@pytest.mark.parametrize("sign", ["device file", "npu-smi"])
def test_it_refuses_a_host_with_a_card(tmp_path, monkeypatch, sign):
    if sign == "device file":
        (tmp_path / "davinci0").touch()
        monkeypatch.setattr(host, "_DEVICE_FOLDER", tmp_path)
    else:
        (tmp_path / "npu-smi").write_text("#!/bin/sh\n")
        (tmp_path / "npu-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(InputError, match="has an Ascend card"):
        launcher.run(["touch", str(tmp_path / "ran")], parse_chip("910B"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("--chip", "H100", "--", "true"), "Unknown chip 'H100'. Use one of: 910B1"),
        (("--", "no-such-program"), "Cannot start no-such-program"),
        (("--report", "/no/such/folder/r.json", "--", "true"), "cannot be written"),
    ],
)
def test_bad_usage(args, message):
    done = run(*NPU_TTS, "dry-run", *args, check=False)
    assert done.returncode == 2
    assert message in done.stderr
