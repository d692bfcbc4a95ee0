"""A reader's working folder: the files that the pages name, and a cache in which hub ids are random checkpoints."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from huggingface_hub import constants

from npu_tts.config.models import every_model
from npu_tts.models import make_checkpoint
from tests.docs import exceptions
from tests.profiler.synthetic import Synthetic, speech
from tests.serving.server import Server, running
from tests.support import ROOT, free_port, qwen_with, read_wav, run, serving_python, warm_caches, write_clip

MODEL = "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice"
DEFAULT_SERVER = f"vllm serve {MODEL} --omni"  # for a page that shows a client and starts no server
# The self-check of 16 slots takes minutes. tests/serving/test_cloning.py runs that one.
_SERVER_FLAGS = "--host 127.0.0.1 --max-num-seqs 2"
_FRAMES, _SPARK_FRAMES = 24, 90  # after which a checkpoint ends its noise. Spark-TTS's voice and a clip count too
_TEXTS = {
    "lines.txt": "Good morning.\n\n早上好，今天天气很好。\n",
    "higgs.yaml": "config_cls: HiggsTtsPipelineConfig\nmodel_path: bosonai/higgs-audio-v3-tts-4b\n",
    "my.yaml": "base_config: stage_configs/qwen3_tts.yaml\nstages: [{stage_id: 0, max_num_seqs: 4}]\n",
    "their_script.py": "import torch\nprint(torch.ones(3, device='npu').sum().item())\n",
    "bin/aplay": '#!/bin/sh\n[ "$(wc -c)" -gt 1000 ]\n',  # in place of a sound card
}
_ON_AN_NPU = re.compile(r"""["']npu(:\d)?["']|\.npu\(|torch_npu|npu_tts\.dryrun""")
# As on a host where `import torch` works: one with CANN, or with no torch-npu.
_RUN_PAGE = """
import sys
from npu_tts.platform.host import hide_unusable_torch_npu
hide_unusable_torch_npu()
exec(compile(sys.argv.pop(), sys.argv.pop(), "exec"), {"__name__": "__main__"})
"""


class Hub:
    """Hugging Face's cache, filled with what the commands ask for."""

    def __init__(self, folder):
        self.folder = folder
        self._releases = {model.name.lower() for model in every_model() if ":" not in model.hub_id}

    def _home(self, hub_id, cache=None):
        return Path(cache or self.folder, "models--" + hub_id.replace("/", "--"))

    def checkpoint(self, hub_id):
        home, commit = self._home(hub_id), "0" * 40
        if not home.exists():
            frames = _SPARK_FRAMES if "spark" in hub_id.lower() else _FRAMES
            with qwen_with(codebooks=4):
                make_checkpoint(hub_id, home / "snapshots" / commit, frames=frames)
            (home / "refs").mkdir()
            (home / "refs" / "main").write_text(commit)
        return home / "snapshots" / commit

    def provide(self, text, folder):
        text += " SparkAudio/Spark-TTS-0.5B" * ("spark" in text)  # a fine-tune takes its codec from there
        for owner, name in re.findall(r"([\w.-]+)/([\w.-]+)", text):
            if name.lower() in self._releases and owner != ".":
                self.checkpoint(f"{owner}/{name}")
            elif name.lower() in self._releases and not (folder / name).exists():
                (folder / name).symlink_to(self.checkpoint(f"local/{name}"))
        for hub_id, played_by in exceptions.TRAINED.items():
            real = self._home(played_by, constants.HF_HUB_CACHE)
            if real.exists() and not self._home(hub_id).exists():
                self._home(hub_id).symlink_to(real)
            if hub_id in text and not real.exists():
                pytest.skip(f"run `hf download {played_by}` first")


class Workspace(ExitStack):
    def __init__(self, folder, hub, servers=None):
        """With `servers`, the commands run as for a user: the self-check is on, and the first page has no cache."""
        super().__init__()
        self._folder, self._hub, self._servers, self._settings = folder, hub, servers, ""
        self._serving, self._server = self.enter_context(ExitStack()), None
        self._variables = os.environ | {
            "PATH": os.pathsep.join(map(str, (folder / "bin", Path(sys.executable).parent, os.environ["PATH"]))),
            "HF_HUB_CACHE": str(hub.folder),
            "OMP_NUM_THREADS": "1",
            "no_proxy": "*",
        }
        if servers:
            self._variables |= warm_caches() | {"HOME": str(folder), "NPU_TTS_CACHE": str(hub.folder / "npu-tts")}
            self._variables |= {"NPU_TTS_SELF_CHECK": "1", "VLLM_NO_USAGE_STATS": "1"}
        self._furnish()

    def _furnish(self):
        for name, text in _TEXTS.items():
            self.save(name, text)
        for path in ROOT.iterdir():
            if path.name in ("benchmarks", "constraints", "examples", "kernels", "profiling", "stage_configs"):
                (self._folder / path.name).symlink_to(path)
        (self._folder / "MODEL").symlink_to(self._hub.checkpoint(MODEL))
        write_clip(self._folder / "me.wav", seconds=1.03)
        for name, layers in (("CAPTURE", 2), ("BEFORE", 3), ("AFTER", 2)):
            with Synthetic(self._folder / name) as capture:
                speech(capture, layers=layers)

    def save(self, name, text):
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def python(self, program, name):
        dry = ("npu-tts", "dry-run", "--") if _ON_AN_NPU.search(program) else ()
        self._run([*dry, "python", "-c", _RUN_PAGE, name, program], program)

    def shell(self, statement):
        if pattern := exceptions.first_match(exceptions.SHORTENED, statement):
            statement = _with(statement, exceptions.SHORTENED[pattern])
        if re.match(r"(export|cd) |\w+=\S*\s*(#.*)?$", statement):
            self._settings += statement
        elif exceptions.first_match([exceptions.SERVERS], statement):
            self._serve(statement)
        else:
            if exceptions.first_match([exceptions.CLIENTS], statement):
                server = self._server or self._serve(DEFAULT_SERVER)
                statement = statement.replace("localhost:8000", f"127.0.0.1:{server.port}")
            status = re.search(r"#.*exits with (\d)", statement, re.IGNORECASE)
            self._run(_bash(self._settings + statement), statement, int(status[1]) if status else 0)

    def _run(self, command, text, status=0):
        self._hub.provide(text, self._folder)
        done = run(*command, check=False, cwd=self._folder, env=self._variables, stdin=subprocess.DEVNULL)
        assert done.returncode == status, f"exit status {done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[-5000:]}"
        for path in self._folder.glob("*.wav"):  # curl would save an error there, and exit with 0
            assert read_wav(path).std() > 0.001, f"{path.name} is silent"

    def _serve(self, statement):
        self._hub.provide(statement, self._folder)
        self._server = self._servers.start(self._settings, statement, self._folder, self._variables, self._serving)
        return self._server


class Servers(ExitStack):
    """Starts the servers that the pages name, under the dry run, on loopback and a free port.

    A start takes a minute, and several pages show the same command. So the server that the clients need stays up
    for all pages. Any other is started once, and runs until its page starts another.
    """

    def __init__(self):
        super().__init__()
        self._default, self._tested = None, set()

    def start(self, settings, statement, folder, variables, page):
        """The server, or None if this command has been shown to work and its server is gone."""
        command = settings + _with(statement, _SERVER_FLAGS)
        if command == _with(DEFAULT_SERVER, _SERVER_FLAGS):
            self._default = self._default or self.enter_context(_started(command, folder, variables))
            return self._default
        page.close()
        if command in self._tested:
            return None
        server = page.enter_context(_started(command, folder, variables))
        self._tested.add(command)
        return server


@contextmanager
def _started(command, folder, variables):
    server, tools = Server(free_port(), Path(tempfile.mkdtemp(dir=folder))), serving_python().parent
    dry_run = tools / "npu-tts", "dry-run", "--", *_bash(f"{command} --port {server.port}")
    variables = variables | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    is_ready = _says_ready if "npu-tts serve" in command else Server.is_healthy
    with running(server, dry_run, is_ready, cwd=folder, env=variables):
        assert "npu-tts serves" in server.log or "NPU_TTS_DISABLE=1" in command
        yield server


def _says_ready(server):
    return bool(re.search("^ready: ", server.log, re.MULTILINE))


def _bash(script):
    return ["bash", "-euo", "pipefail", "-c", script]


def _with(statement, arguments):
    words = shlex.split(statement.replace("\\\n", " "), comments=True)
    return f"env {shlex.join(words)} {arguments}"
