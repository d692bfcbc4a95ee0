import atexit
import functools
import json
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import cachetools
import pytest
from filelock import FileLock

from npu_tts.platform import host
from npu_tts.platform.host import hide_unusable_torch_npu, in_dry_run
from tests.startup import sitecustomize

pytest.register_assert_rewrite("tests.support", "tests.budget", "tests.serving.server")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["NPU_TTS_SELF_CHECK"] = "0"  # it loads each model twice, so only the tests that need it switch it on
os.environ["NPU_TTS_AUTOTUNE"] = "0"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, (os.environ.get("PYTHONPATH"), str(Path(sitecustomize.__file__).parent)))
)
if "NPU_TTS_TEST_SOCKETS" not in os.environ:  # the workers, and the pytest runs that a test starts, share the first one
    os.environ["NPU_TTS_TEST_SOCKETS"] = tempfile.mkdtemp(prefix=f"{os.getpid()}-npu-tts-")
    atexit.register(shutil.rmtree, os.environ["NPU_TTS_TEST_SOCKETS"])
hide_unusable_torch_npu()
import torch  # noqa: E402

os.environ.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)  # the commands that the tests start must cope by themselves
if not in_dry_run():
    host.clock = lambda: 0.0  # otherwise the steps that a test sees would depend on how busy this machine is


# Their slow tests take far longer than their markers suggest.
_LONGEST = (
    *("docs/test_commands.py", "dryrun/test_chips.py", "ops/test_triton.py", "models/piper/test_dry_run.py"),
    *("verify/test_command.py", "serving/test_crowd.py", "dryrun/test_environments.py", "cli/test_voice.py"),
    "models/piper/test_phone.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Runs the long files first, so that the short ones keep both workers busy at the end."""
    weights = {"server": 30, "dryrun": 10, "triton": 10, "slow": 10, "heavy": 2}
    cost = Counter()
    for item in items:
        cost[item.path] += sum(weights.get(mark.name, 0) for mark in item.iter_markers())
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    for rank, name in enumerate(reversed(_LONGEST), 1):
        if (path := Path(__file__).parent / name) in slow:
            cost[path] = rank * 10**6
    items.sort(key=lambda item: (-cost[item.path], item.path))


@pytest.fixture(scope="session", autouse=True)
def shared_folder(tmp_path_factory):
    """A folder that all workers of this run share, and also the pytest runs that a test starts."""
    base = tmp_path_factory.getbasetemp()
    default = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared"
    folder = Path(os.environ.setdefault("NPU_TTS_TEST_SHARED", str(default)))
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def shared_tokenizers():
    """Qwen's 151,000 tokens are most of a tiny model's load. So files with the same content are read only once."""
    from npu_tts.models.qwen3_tts import frontend

    def content(folder, words):
        files = (folder / name for name in ("vocab.json", "merges.txt", "tokenizer.json"))
        return *(file.is_file() and file.read_bytes() for file in files), *words.items()

    read = cachetools.cached(cachetools.LRUCache(2), content)(frontend.read_qwen2_tokenizer)
    with mock.patch.object(frontend, "read_qwen2_tokenizer", read):
        yield


@pytest.fixture(scope="session")
def checkpoint(shared_folder):
    """Gives the folder of a random checkpoint, which is made on first use. Copy it before you change it.

    Qwen3-TTS has the 16 codebooks of its releases, except that a tiny one has 4 unless its name ends in 1b7.
    """
    from npu_tts.models import make_checkpoint
    from tests.support import CLOCK, VOX_CLOCK, qwen_with

    def folder(name="customvoice", size="tiny", frames=None, codebooks=None):
        if frames is None:
            frames = VOX_CLOCK if name.startswith("voxcpm") else CLOCK
        qwen = not name.startswith(("voxcpm", "spark", "cosyvoice"))
        codebooks = codebooks or (4 if size == "tiny" and not name.endswith("1b7") else 16)
        path = shared_folder / (f"{name}-{size}-{frames}" + f"-{codebooks}" * qwen)
        with FileLock(f"{path}.lock"), qwen_with(codebooks):
            if not path.exists():
                make_checkpoint("qwen-" * qwen + name, path, size, frames=frames)
        return path

    return folder


@pytest.fixture(scope="session")
def on_cpu(checkpoint):
    """Gives a tiny model on the CPU in fp32."""
    import npu_tts

    return functools.cache(
        lambda name="customvoice", **options: npu_tts.load(checkpoint(name), device="cpu", **options)
    )


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    from tests.support import write_clip

    return write_clip(tmp_path_factory.mktemp("clip") / "clip.wav", seconds=1.03)


@pytest.fixture(scope="session")
def target():
    """The best device here, in its usual dtype: the stand-in under a dry run, else a card, else the CPU."""
    from npu_tts.engine.device import open_target
    from npu_tts.options import Options

    return open_target(Options.of())


@pytest.fixture(scope="session")
def poisoned(tmp_path_factory):
    """Copies a checkpoint so that the character ~ makes it produce NaN."""
    from safetensors.torch import load_file, save_file

    def copy(source):
        folder = shutil.copytree(source, tmp_path_factory.mktemp("poisoned") / "model")
        pickled = folder / "pytorch_model.bin"
        weights = torch.load(pickled)["state_dict"] if pickled.exists() else load_file(source / "model.safetensors")
        if (source / "vocab.json").exists():
            table, vocab = "talker.model.text_embedding.weight", json.loads((source / "vocab.json").read_bytes())
        else:
            table = "base_lm.embed_tokens.weight"
            vocab = json.loads((source / "tokenizer.json").read_bytes())["model"]["vocab"]
        weights[table][vocab["~"]] = torch.nan
        if pickled.exists():
            torch.save({"state_dict": weights}, pickled)
        else:
            save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return folder

    return copy


@pytest.fixture
def npu_smi(tmp_path, monkeypatch):
    """Puts an npu-smi on PATH that prints a given table, and then runs `ending`."""

    def install(table, ending=""):
        (tmp_path / "table").write_text(table)
        (tmp_path / "npu-smi").write_text(f"#!/bin/sh\ncat '{tmp_path}/table'\n{ending}\n")
        (tmp_path / "npu-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install
