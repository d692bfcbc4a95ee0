"""A reader's working folder: the files that the pages name, and a cache in which hub ids are random checkpoints."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from huggingface_hub import constants

from npu_tts.config.models import every_model
from npu_tts.models import make_checkpoint
from tests.docs import exceptions
from tests.profiler.synthetic import Synthetic, speech
from tests.serving.server import Server
from tests.support import ROOT, free_port, read_wav, run, serving_python, write_clip

MODEL = "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice"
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
    def __init__(self, folder, hub, as_a_user):
        """`as_a_user` starts with no cache, and leaves the self-check on."""
        super().__init__()
        self._folder, self._hub, self._settings = folder, hub, ""
        self._serving, self._server = self.enter_context(ExitStack()), None
        self._variables = os.environ | {
            "PATH": os.pathsep.join(map(str, (folder / "bin", Path(sys.executable).parent, os.environ["PATH"]))),
            "HF_HUB_CACHE": str(hub.folder),
            "OMP_NUM_THREADS": "1",
            "no_proxy": "*",
        }
        if as_a_user:
            self._variables |= {"HOME": str(folder), "NPU_TTS_CACHE": str(folder / "cache"), "NPU_TTS_SELF_CHECK": "1"}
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
                server = self._server or self._serve(f"vllm serve {MODEL} --omni")
                statement = statement.replace("localhost:8000", f"127.0.0.1:{server.port}")
            status = re.search(r"#.*exits with (\d)", statement, re.IGNORECASE)
            self._run(self._bash(statement), statement, int(status[1]) if status else 0)

    def _bash(self, statement):
        return ["bash", "-euo", "pipefail", "-c", self._settings + statement]

    def _run(self, command, text, status=0):
        self._hub.provide(text, self._folder)
        done = run(*command, check=False, cwd=self._folder, env=self._variables, stdin=subprocess.DEVNULL)
        assert done.returncode == status, f"exit status {done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[-5000:]}"
        for path in self._folder.glob("*.wav"):  # curl would save an error there, and exit with 0
            assert read_wav(path).std() > 0.001, f"{path.name} is silent"

    def _serve(self, statement):
        """Under the dry run, on loopback and a free port. It serves until the page starts another."""
        self._serving.close()
        self._hub.provide(statement, self._folder)
        server, tools = Server(free_port(), self._folder), serving_python().parent
        command = self._bash(_with(statement, f"--host 127.0.0.1 --port {server.port}"))
        with (self._folder / "log").open("w") as log:
            process = subprocess.Popen(
                [tools / "npu-tts", "dry-run", "--", *command],
                cwd=self._folder,
                env=self._variables | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._serving.callback(_stop, process)
        deadline = time.monotonic() + 1200
        while not _is_up(server, supervised="npu-tts serve" in statement):
            assert process.poll() is None and time.monotonic() < deadline, server.log[-8000:]
            time.sleep(1)
        assert "npu-tts serves" in server.log or "NPU_TTS_DISABLE=1" in statement
        self._server = server
        return server


def _with(statement, arguments):
    words = shlex.split(statement.replace("\\\n", " "), comments=True)
    return f"env {shlex.join(words)} {arguments}"


def _is_up(server, supervised):
    if supervised:
        return bool(re.search("^ready: ", server.log, re.MULTILINE))
    with suppress(OSError):
        return server.open("/health").status == 200
    return False


def _stop(process):
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
