"""Verdicts and compiled kernels on disk: a folder for each set of chip, versions and shapes."""

import atexit
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from npu_tts.engine.selfcheck.verdicts import Verdicts
from npu_tts.ops.policy import Compiled
from npu_tts.platform.host import cache_folder
from npu_tts.platform.outputs import write_text

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MAX_BYTES = 8 << 20


def digest(value: Any) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, default=repr).encode()
    return hashlib.sha256(data).hexdigest()


class VerdictCache:
    """The folder for `key`. Use it only within `locked`."""

    def __init__(self, key: dict[str, Any]) -> None:
        self._key = json.loads(json.dumps(key, default=repr))
        self.folder = cache_folder() / "self-check" / digest(self._key)[:16]
        self.write_error = ""  # why nothing will be there for the next start

    @property
    def kernels(self) -> Path:
        return self.folder / "triton"

    @property
    def log(self) -> Path:
        return self.folder / "log"

    @property
    def _file(self) -> Path:
        return self.folder / "verdicts.json"

    @contextmanager
    def locked(self, seconds: float) -> Iterator[None]:
        """Waits for another start that is running the same check. If the folder cannot be used, a copy of it is."""
        with ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.folder).close()
                stack.enter_context(_acquire(FileLock(self.folder / "lock"), seconds))
                self.log.open("ab").close()
            except OSError as error:
                self.write_error = f"{self.folder} cannot be used ({error.strerror or 'another start has locked it'})"
                copy = Path(tempfile.mkdtemp(prefix="npu-tts-"))
                atexit.register(shutil.rmtree, copy, ignore_errors=True)
                _copy_contents(self.folder, copy)
                self.folder = copy
            yield

    def read(self) -> Verdicts:
        """Returns empty verdicts if the file or a compiled kernel is not as it was written."""
        try:
            with self._file.open("rb") as file:
                content = json.loads(file.read(_MAX_BYTES))
            if content["version"] != FORMAT_VERSION or content.pop("digest") != digest(content):
                raise ValueError("its version or its checksum is wrong")
            if content["key"] != self._key or not content["kernels"].items() <= self._kernel_digests().items():
                raise ValueError("it does not match its folder")
            timed = {name: content[name] for name in ("picks", "compiled_remark") if name in content}
            compiled = Compiled(**content["compiled"]) if content.get("compiled") else None
            return Verdicts(content["failed"], complete=content["complete"], compiled=compiled, **timed)
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            if os.path.lexists(self._file):
                logger.warning("The self-check runs again, since %s cannot be trusted: %s.", self._file, error)
            shutil.rmtree(self.kernels, ignore_errors=True)
            return Verdicts()

    def write(self, verdicts: Verdicts) -> None:
        """After a transient fault the record is incomplete, so the next start checks again."""
        complete = verdicts.complete and not verdicts.transient and verdicts.graph_limit is None
        content = {"version": FORMAT_VERSION, "key": self._key, "complete": complete, "failed": verdicts.persistent}
        content["picks"], content["compiled_remark"] = verdicts.picks if complete else {}, verdicts.compiled_remark
        content["compiled"] = verdicts.compiled._asdict() if verdicts.compiled and complete else None
        try:
            content["kernels"] = self._kernel_digests()
            write_text(self._file, json.dumps(content | {"digest": digest(content)}, indent=2) + "\n")
        except OSError as error:
            self.write_error = f"{self._file} cannot be written ({error.strerror})"

    def forget(self) -> None:
        with suppress(OSError):
            self._file.unlink()

    def _kernel_digests(self) -> dict[str, str]:
        files = (path for path in self.kernels.rglob("*") if path.is_file())
        return {str(path.relative_to(self.kernels)): digest(path.read_bytes()) for path in files}


def _acquire(lock: FileLock, seconds: float) -> AbstractContextManager[object]:
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        logger.info("Waiting for another start's self-check.")
        return lock.acquire(timeout=seconds)


def _copy_contents(source: Path, copy: Path) -> None:
    """Copies what can be read, without its permissions."""
    with suppress(OSError):
        for path in filter(Path.is_file, (source / "verdicts.json", *source.glob("triton/**/*"))):
            place = copy / path.relative_to(source)
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, place)
