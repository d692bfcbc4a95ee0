"""The files here say what those of the real packages do. The outcomes are those of the real pairs."""

import json
import os
import sys
import venv

import pytest

from tests.support import NPU_TTS, python_path, run

HOOK = b"\0_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig30registerDeviceConfigParserHookEO\0"


def packages(folder, torch, npu, cuda=None, abi=11):
    stated = f"{torch}+cu130" if cuda else torch
    files = {
        "torch/version.py": f"__version__ = {stated!r}\ncuda: Optional[str] = {cuda!r}\nhip = None\n".encode(),
        "torch/lib/libtorch_python.so": b"\0__pybind11_internals_v%d_system\0" % abi,
        "torch_npu/version.py": f"__version__ = {npu!r}\n".encode(),
        "torch_npu/lib/libtorch_npu.so": b"\0__pybind11_internals_v11_system\0" + HOOK * (npu >= "2.13"),
    }
    for name, version in {"torch": torch, "torch_npu": npu}.items():
        files[f"{name}/__init__.py"] = b""
        files[f"{name}-{version}.dist-info/METADATA"] = f"Name: {name}\nVersion: {version}\n".encode()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return os.environ | {"PYTHONPATH": python_path(folder)}


def doctor(variables):
    checks = json.loads(run(*NPU_TTS, "doctor", "--json", "--timeout", 0, env=variables, check=False).stdout)["checks"]
    return [(c["status"], c["message"]) for c in checks if c["topic"] == "packages" and c["status"] != "note"]


@pytest.mark.parametrize(
    ("pair", "said", "other_python"),
    [
        (("2.14.0", "2.14.0", "13.0"), "is a CUDA build", False),
        (("2.13.0", "2.13.0", "13.0"), "is a CUDA build", True),
        (("2.13.0+cpu", "2.14.0"), "torch-npu 2.14.0 does not go with torch 2.13.0+cpu", True),
        (("2.14.1", "2.14.0", None, 12), "has pybind11's ABI 12", False),
    ],
)
@pytest.mark.heavy
def test_a_pair_that_would_crash_is_named_before_the_start(tmp_path, pair, said, other_python):
    variables = packages(tmp_path / "site", *pair)
    venv.create(tmp_path / "other", symlinks=True)
    python = tmp_path / "other/bin/python" if other_python else sys.executable
    done = run(*NPU_TTS, "dry-run", python, "-c", "print('started')", env=variables, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr and f"Install torch=={pair[1]}+cpu" in done.stderr
    ((status, message),) = doctor(variables)
    assert status == "error" and said in message


def test_a_cuda_build_that_works_with_no_gpu_is_only_a_warning(tmp_path):
    ((status, message),) = doctor(packages(tmp_path, "2.10.0", "2.10.0.post4", "12.8"))
    assert status == "warning" and "is a CUDA build" in message


@pytest.mark.dryrun
def test_a_crash_is_not_taken_for_a_choice_of_the_cpu():
    done = run(*NPU_TTS, "dry-run", sys.executable, "-c", "import os; os.abort()", check=False)
    assert "failed with exit status 134" in done.stderr and "Nothing ran" not in done.stderr
