"""Runs one contender on one model, in a process of its own."""

import importlib.util
import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contenders import SERVED
from benchmarks.parts import MODELS, Part
from npu_tts.bench.traces import Json
from npu_tts.errors import NpuTtsError
from npu_tts.platform.child import Child

ROOT = Path(__file__).parents[1]
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}


@dataclass(frozen=True)
class Environment:
    """What all contenders share."""

    scratch: Path
    serving_env: Path
    faster_packages: Path
    threads: int = 1


class ContenderProcess:
    def __init__(self, name: str, model: str, part: Part, checkpoint: Path, env: Environment) -> None:
        self.name, self.model = name, model
        self._home = env.scratch / f"{part.name}-{model}-{name}"
        self._home.mkdir()
        python = str(env.serving_env / "bin" / "python") if name in SERVED else sys.executable
        command = [python, "-m", "benchmarks.worker", name, str(checkpoint), part.device, part.dtype]
        if part.device == "npu":
            command = [python, "-m", "npu_tts", "dry-run", "--", *command]
        with (self._home / "log").open("w") as log:
            self._process = Child(
                command,
                cwd=self._home,
                env=self._variables(part, env),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )

    def _variables(self, part: Part, env: Environment) -> dict[str, str]:
        paths = [ROOT]
        if part.device == "npu":
            paths.append(ROOT / "benchmarks" / "values_off")
        if self.name == "faster":
            paths.append(env.faster_packages)
        if self.name == "stock" and (found := importlib.util.find_spec("voxcpm")) and found.origin:
            # Stock builds VoxCPM2 from the `voxcpm` package, which the serving environment lacks.
            (self._home / "voxcpm").symlink_to(Path(found.origin).parent)
            paths.append(self._home)
        search = os.pathsep.join(filter(None, [*map(str, paths), os.environ.get("PYTHONPATH")]))
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(env.threads))
        private = {"HOME": str(self._home)} if self.name in SERVED else {}
        # With values off every fast path would fail its check, and on a GPU the check would load each model twice.
        unchecked = {"NPU_TTS_SELF_CHECK": "0"}
        return os.environ | unchecked | _OFFLINE | threads | private | {"PYTHONPATH": search}

    def reply(self, deadline: float) -> Json:
        assert self._process.stdout
        line = b""
        while not line.endswith(b"\n"):
            if not select.select([self._process.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
                raise NpuTtsError("It ran out of time.")
            if not (more := self._process.stdout.read(1 << 16)):
                tail = (self._home / "log").read_text(errors="replace").splitlines()[-25:]
                raise NpuTtsError("\n".join(["Its process ended. The last of its log:", *tail]))
            line += more
        return json.loads(line)

    def ask(self, task: str, frames: int, deadline: float) -> Json:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # the reply says why
            self._process.stdin.write(f"{json.dumps([task, frames])}\n".encode())
        return self.reply(deadline)

    def run(self, frames: int, deadline: float) -> Json:
        """A run that made fewer frames would look fast, so it is refused."""
        timed = self.ask("time", frames, deadline)
        made = timed["samples"] / MODELS[self.model].frame_samples
        if not frames - (self.name == "stock") <= made <= frames:  # stock may not send its last frame
            raise NpuTtsError(f"It made {made:g} frames where {frames} were asked for.")
        return timed

    def close(self) -> None:
        """SIGTERM comes first, so that a server and the dry run can remove their files."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGTERM)
            self._process.wait_for(10)
        self._process.kill_tree(10)
