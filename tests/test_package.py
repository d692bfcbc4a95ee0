"""The package as pip installs it, in an environment that has its dependencies and has never seen the checkout."""

import json
import os
import shutil
import sys
import sysconfig
import venv
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
import yaml

import npu_tts
from npu_tts.config import omni
from tests.config.samples import A2, QWEN
from tests.support import ROOT, assert_same_audio, piper_voice, read_wav, run

NEWEST_ENV = Path(os.environ.get("NEWEST_ENV", ROOT / ".venv-newest")).absolute()


def test_importing_loads_no_torch_and_changes_nothing():
    program = "import os, sys; env = dict(os.environ); import npu_tts, npu_tts.cli, npu_tts.serving"
    assert (
        run(sys.executable, "-c", f"{program}; print('torch' in sys.modules, env == os.environ)", fork=False).stdout
        == "False True\n"
    )


def newest():
    if not (NEWEST_ENV / ".installed").exists():
        pytest.fail("There is no environment with the newest dependencies. Run `make newest-env`.")
    return Path(sysconfig.get_path("purelib", "venv", {"base": NEWEST_ENV}))


def environment(folder, packages):
    """Its site-packages: links to `packages`, but for ours and the hook of its editable install."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for path in packages.iterdir():
        if "npu_tts" not in path.name and path.name != "__pycache__":
            (site / path.name).symlink_to(path)
    return site


def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the sdist
    return next(source.glob("dist/*.whl"))


def git_url(source):
    author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "All")):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


def install(package, packages, folder):
    """Gives a function that runs a command in `folder`, whose environment has `packages` and ours."""
    source, site = folder / "source", environment(folder / "env", packages)
    left_out = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist")
    shutil.copytree(ROOT, source, symlinks=True, ignore=left_out)
    variables = os.environ | {"PYTHONPATH": str(ROOT / "tests" / "startup")}
    variables |= {"PATH": f"{folder}/env/bin:{os.environ['PATH']}", "NPU_TTS_CACHE": str(folder / "cache")}

    def shell(*command, cwd=folder, **options):
        return run(*command, cwd=cwd, env=variables, **options)

    assert "No module named 'npu_tts'" in shell("python", "-c", "import npu_tts", check=False).stderr
    before = set(site.iterdir())
    shell(
        "python",
        "-m",
        "pip",
        "--isolated",
        "install",
        "--no-compile",
        "--no-index",
        "--no-build-isolation",
        package(source),
    )
    shutil.rmtree(source)
    ours, record = sorted(set(site.iterdir()) - before - {site / "__pycache__"})
    assert ours.name == "npu_tts" and any(record.rglob("LICENSE"))
    assert files_of(ours) == files_of(ROOT / "npu_tts")
    assert shutil.which("npu-tts", path=variables["PATH"]) == str(folder / "env" / "bin" / "npu-tts")
    assert shell("python", "-c", "import npu_tts; print(*npu_tts.__path__)").stdout == f"{ours}\n"
    return shell


@pytest.fixture(scope="module")
def with_the_newest(tmp_path_factory):
    return install(wheel, newest(), tmp_path_factory.mktemp("newest"))


@pytest.mark.heavy
@pytest.mark.slow
def test_it_installs_from_a_git_url(tmp_path):
    shell = install(git_url, Path(sysconfig.get_path("purelib")), tmp_path)
    assert shell("npu-tts", "--version").stdout == f"npu-tts, version {npu_tts.__version__}\n"


@pytest.mark.heavy  # `make test-quick` does not install that environment
def test_the_dryrun_extra_keeps_the_cpu_build_of_torch():
    found = {each.name.replace("_", "-"): each.version for each in metadata.distributions(path=[str(newest())])}
    assert found["torch"] == metadata.version("torch")
    assert found["torch-npu"].split(".")[:2] == found["torch"].split(".")[:2]


@pytest.mark.dryrun
def test_the_commands_work_outside_the_checkout(with_the_newest, checkpoint, on_cpu, tmp_path):
    shell = partial(with_the_newest, cwd=tmp_path)
    resolved = shell("npu-tts", "config", "resolve", QWEN.hub_id, "--chip", "910B3", "--omni-version", "0.30").stdout
    assert yaml.safe_load(resolved) == omni.resolve(QWEN, A2, 30).config
    assert "pipeline: npu_tts_spark_tts" in shell("npu-tts", "config", "resolve", "Spark-TTS-0.5B").stdout  # a port

    speak = (
        "npu-tts",
        "speak",
        checkpoint(),
        "Hi",
        "--seed",
        1,
        "--max-frames",
        3,
        "--max-length",
        256,
        "--chunk-frames",
        2,
    )
    shell(*speak, "--device", "cpu", "-o", "cpu.wav")
    assert_same_audio(read_wav(tmp_path / "cpu.wav"), on_cpu().speak("Hi", seed=1, max_frames=3).audio)

    shell("npu-tts", "dry-run", "--report", "report.json", "--", *speak, "-o", "npu.wav")
    assert json.loads((tmp_path / "report.json").read_text())["replays"] > 3
    assert read_wav(tmp_path / "npu.wav").std() > 0.02


TRANSCRIPT = {"ref_audio": True, "ref_text": "Words. "}
TASKS = {
    "customvoice": [{"voice": "ryan"}],
    "voicedesign": [{"instruct": "A low voice."}],
    "base": [{"ref_audio": True}, TRANSCRIPT],
    "spark-tts": [{"voice": "male"}, {"ref_audio": True}, TRANSCRIPT],
    "voxcpm-0.5b": [{}, TRANSCRIPT],
    "voxcpm2": [{"instruct": "A low voice."}, {"ref_audio": True}, TRANSCRIPT],
}
SPEAK_ALL = """
import json, sys, npu_tts
for number, (folder, requests) in enumerate(json.loads(sys.argv[1])):
    model = npu_tts.load(folder, device="cpu", batch_size=1, max_length=256)
    for index, settings in enumerate(requests):
        model.speak("Hi.", **settings).save(f"{number}-{index}.flac")
"""


def assert_same_as_here(shell, folder, tasks):
    """The other tests compare the audio of this environment with the reference implementations."""
    shell("python", "-c", SPEAK_ALL, json.dumps(tasks, default=str), cwd=folder)
    for number, (model, requests) in enumerate(tasks):
        here = npu_tts.load(model, device="cpu", batch_size=1, max_length=256)
        for index, settings in enumerate(requests):
            assert_same_audio(read_wav(folder / f"{number}-{index}.flac"), here.speak("Hi.", **settings).audio)


@pytest.mark.heavy
def test_every_task_speaks_with_the_newest_dependencies(with_the_newest, checkpoint, clip, tmp_path):
    def request(task):
        return task | {"seed": 1, "max_frames": 3} | ({"ref_audio": clip} if "ref_audio" in task else {})

    tasks = [(checkpoint(name), [*map(request, each)]) for name, each in TASKS.items()]
    assert_same_as_here(with_the_newest, tmp_path, tasks)


@pytest.mark.heavy
def test_piper_speaks_with_the_newest_dependencies(with_the_newest, tmp_path):
    assert_same_as_here(with_the_newest, tmp_path, [(piper_voice(), [{"seed": 1}])])


@pytest.mark.heavy
def test_a_program_of_the_users_can_import_a_model_of_transformers_without_cann():
    hide = "import npu_tts; npu_tts.hide_unusable_torch_npu()"
    run(sys.executable, "-c", f"{hide}; from transformers import LlamaModel")


def files_of(folder):
    """With those behind a link, and without Python's caches."""
    found = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    return {path.relative_to(folder) for path in found if path.suffix != ".pyc"}
