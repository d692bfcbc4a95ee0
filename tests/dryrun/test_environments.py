"""Programs that say `cuda`, and Pythons that npu-tts was not installed in."""

import json
import os
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from npu_tts.dryrun import source_scan
from tests.support import NPU_TTS, ROOT, dry_run, run, serving_python

pytestmark = pytest.mark.dryrun

SAYS_CUDA = """\
import os
os.environ["HF_HUB_CACHE"] = "/their/choice"
import torch
x = torch.tensor([1.0, 2.0], device="cuda")
layer = torch.nn.Linear(2, 2).cuda()
with torch.autocast("cuda", torch.float16):
    assert layer(x).dtype == torch.float16
noise = torch.rand(2, device=torch.device("cuda:0"), generator=torch.Generator("cuda").manual_seed(1))
assert noise.tolist() == torch.rand(2, generator=torch.Generator().manual_seed(1)).tolist()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    y = x * 3
graph.replay()
torch.cuda.synchronize()
assert (y.device.type, y.tolist()) == ("npu", [3, 6])
from huggingface_hub.constants import HF_HUB_CACHE
assert HF_HUB_CACHE == "/their/choice", "the transfer imports transformers, so it must not come first"
"""
FROM_A_CONFIG = "import os, torch; device = os.environ['DEVICE']; "


def transfers(report):
    return [(f["file"], f["line"]) for f in report["findings"] if f["kind"] == "needs_transfer"]


def test_a_script_that_says_cuda_runs_unedited_and_is_told_what_a_card_needs(tmp_path):
    (tmp_path / "model.py").write_bytes(SAYS_CUDA.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "main.py").write_text("import model")
    done, report = dry_run(tmp_path, sys.executable, tmp_path / "main.py", fork=False)
    assert (report["replays"], transfers(report)) == (1, [(str(tmp_path / "model.py"), 4)])
    assert "On a card, put that after `import torch`" in " ".join(done.stderr.split())


def test_a_device_that_is_first_named_by_an_operator_gets_a_message(tmp_path):
    program, variables = FROM_A_CONFIG + "torch.ones(1, device=device)", os.environ | {"DEVICE": "cuda"}
    done, _ = dry_run(tmp_path, sys.executable, "-c", program, env=variables, check=False)
    assert done.returncode == 1
    assert "Run again with `npu-tts dry-run --cuda`" in done.stderr


SPAWNS = """
import multiprocessing, torch
def work():
    assert torch.ones(1, device="cuda").is_npu
if __name__ == "__main__":
    (child := multiprocessing.get_context("spawn").Process(target=work)).start()
    child.join()
    assert not child.exitcode
"""
OWN_IMPORT = "import torch; from torch_npu.contrib import transfer_to_npu; torch.ones(1).cuda()"


@pytest.mark.slow
@pytest.mark.parametrize("release", ["2.13", "2.10"])
@pytest.mark.parametrize(
    ("options", "program", "arguments", "told"),
    [
        (["--cuda"], FROM_A_CONFIG + "torch.ones(1, device=device)", [], 1),
        ([], FROM_A_CONFIG + "torch.nn.Linear(1, 1).to(device)", [], 1),
        ([], "import sys, torch; torch.ones(1, device=sys.argv[2])", ["--device", "cuda:0"], 1),
        ([], "import transformers.modeling_utils, torch; torch.ones(1, device='cuda')", [], 1),
        ([], SPAWNS, [], 1),
        ([], OWN_IMPORT, [], 0),
        ([], "import torch; torch.ones(1).cuda()", [], 1),
        ([], "import torch; torch.ones(1, device='npu' if True else 'cuda')", [], 0),
    ],
    ids=["forced", "a config", "an argument", "through a library", "spawned", "its own import", "a method", "unused"],
)
def test_the_other_ways_to_say_cuda(tmp_path, release, options, program, arguments, told):
    (tmp_path / "main.py").write_text(program)
    command = sys.executable if release == "2.13" else serving_python(), tmp_path / "main.py", *arguments
    run(*NPU_TTS, "dry-run", "--report", tmp_path / "r.json", *options, *command, env=os.environ | {"DEVICE": "cuda"})
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["host_launches"]
    assert len(transfers(report)) == told


@pytest.mark.parametrize(
    ("options", "program"),
    [
        (["--no-cuda"], "import torch; device = 'cuda'"),
        ([], "import torch; device = 'cuda' if torch.cuda.is_available() else 'npu'"),
        ([], "import sys; sys.modules['vllm'] = sys; import torch; device = 'cuda'"),
    ],
    ids=["switched off", "it takes either", "under vLLM"],
)
def test_the_transfer_stays_off(options, program):
    run(*NPU_TTS, "dry-run", *options, sys.executable, "-c", f"{program}; assert not torch.cuda.is_available()")


def test_the_transfer_stays_off_for_our_own_commands(checkpoint, tmp_path):
    speak = *NPU_TTS, "speak", checkpoint(), "Hi", "--device", "cuda", "-o", tmp_path / "a.wav"
    done, report = dry_run(tmp_path, *speak, check=False)
    assert (done.returncode, report["findings"]) == (2, [])
    assert "cannot see the device cuda" in done.stderr


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("x.to('cuda')", True),
        ("x.cuda()", True),
        ("device = f'cuda:{rank}'", True),
        ("from torch.cuda.amp import autocast", True),
        ("device = 'cuda' if torch.cuda.is_available() else 'cpu'", True),
        ("x = ones(1, device='cuda')\nassert x.device.type == 'npu'", True),
        ("if torch.npu.is_available(): device = 'npu'\nelse: device = 'cuda'", False),
        ("if x.device.type == 'cuda': pass", False),
        ("add('--device', choices=['cuda', 'cpu'])", False),
        ("x = {'cuda': 1}['cuda']", False),
        ("# cuda\nprint('no cuda here')", False),
        ("x.to('cuda'", False),
    ],
)
def test_what_counts_as_saying_cuda(source, says):
    assert source_scan.read(source.encode()).cuda == says


@pytest.fixture
def their_python(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "theirs", symlinks=True)
    return tmp_path / "theirs" / "bin" / "python"


def test_a_python_that_has_torch_npu_but_no_npu_tts_works(their_python, tmp_path):
    """It lacks the packages that the launcher imports too."""
    packages = next(their_python.parents[1].glob("lib/*/site-packages"))
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in package.name for name in ("npu_tts", "psutil", "click")):
            (packages / package.name).symlink_to(package)
    assert "No module named" in run(their_python, "-c", "import npu_tts", cwd=tmp_path, check=False).stderr
    (tmp_path / "main.py").write_text(
        "import torch, npu_tts\nwith npu_tts.stage('all'): print((torch.arange(3, device='npu') * 2).tolist())"
    )
    done, report = dry_run(tmp_path, their_python, tmp_path / "main.py")
    assert (done.stdout, report["steps"][0]["host_launches"]) == ("[0, 2, 4]\n", 3)


def test_a_python_with_no_torch_npu_is_refused(their_python):
    done = run(*NPU_TTS, "dry-run", their_python, "-c", "pass", check=False)
    assert done.returncode == 2
    assert f"{their_python} has no torch-npu" in done.stderr


@pytest.mark.slow
def test_torch_npu_2_14_passes_the_tests_of_the_stand_in_and_of_our_operators(tmp_path):
    python = ROOT / ".venv-2.14/bin/python"
    assert python.exists(), "Run `make test-slow`, which installs it."
    files = "tests/dryrun/test_stand_in.py", "tests/ops/test_implementations.py", "tests/engine/test_equivalence.py"
    done, report = dry_run(tmp_path, python, "-m", "pytest", "-xq", "-m", "device", *files, cwd=ROOT)
    assert " passed" in done.stdout and report["replays"] > 100


@pytest.mark.server
def test_another_torch_npu_behind_a_shell_gets_a_message():
    done = run(*NPU_TTS, "dry-run", "sh", "-c", f"'{serving_python()}' -c 'import torch'", check=False)
    assert done.returncode == 1
    assert "this Python has another" in done.stderr
