"""Checks a model for missing or truncated files, and for tensors that its loader would refuse."""

import sys
from collections.abc import Iterator
from pathlib import Path

from npu_tts.config import models
from npu_tts.doctor.check import Check
from npu_tts.errors import InputError
from npu_tts.platform import child
from npu_tts.platform.model_files import MissingFile, adapter_in, check_whole, first_of, shards_of, uses_modelscope

_IMPORTED, _REFUSED = "torch is imported", "refused: "
# The working folder must not shadow a package.
_PROGRAM = f"""
import pathlib, pkgutil, sys
sys.path.remove("")
from npu_tts.errors import InputError
from npu_tts.platform.host import hide_unusable_torch_npu
hide_unusable_torch_npu()
import torch
print("{_IMPORTED}", flush=True)
try:
    pkgutil.resolve_name(sys.argv[1])(pathlib.Path(sys.argv[2]))
except InputError as error:
    sys.exit(f"{_REFUSED}{{error}}")
"""


def checks(name: str, deadline: float | None = None, revision: str | None = None) -> Iterator[Check]:
    """With a `deadline`, the loader itself reads the tensors' names and shapes, in a child process."""
    folder = models.path_of(name, revision)
    if folder is None:
        hub = "ModelScope" if uses_modelscope() else "Hugging Face"
        yield Check("model", "note", f"{name} is not in {hub}'s cache, so its files were not checked.")
        return
    model, files = None, []
    faults: dict[Path | None, Exception] = {}
    try:
        if model := models.at(folder):
            model.port.check(folder)
        else:
            message = f"{folder} is not a model that npu-tts knows, so it cannot tell which files are missing."
            yield Check("model", "warning", message)
        files = _files(model, folder)
    except (InputError, OSError) as error:
        faults[None] = error
    for path in files:
        try:
            check_whole(path)
            files += [shard for shard in shards_of(path) if shard != path]  # this loop then checks them too
        except (InputError, OSError) as error:
            faults[path] = error

    awaited = [] if models.local_path(name) else [at for at, e in faults.items() if _will_be_downloaded(at, e, folder)]
    if awaited:
        yield Check("model", "warning", f"{name} is only partly downloaded. Its next start downloads the rest.")
    for at, fault in faults.items():
        if at not in awaited:
            yield Check("model", "error", str(fault), facts={"file": str(at)} if at else {})
    if model and not faults:
        whole = f"{len(files)} files" if files else "files"
        fine = f"{folder} has the layout of {model.name}, and its {whole} are whole."
        hook = model.port.check_tensors
        yield _ask_loader(hook, folder, deadline, fine) if hook and deadline else Check("model", "ok", fine)


def _files(model: models.Model | None, folder: Path) -> list[Path]:
    if model is None:
        return sorted(folder.glob("*.safetensors"))
    files = [*(first_of(folder, names) for names in model.files), *model.port.more_files(folder)]
    adapter = "lora" in (model.port.options or ()) and adapter_in(folder)
    return [*dict.fromkeys([*files, adapter] if adapter else files)] or sorted(folder.glob("*.safetensors"))


def _will_be_downloaded(path: Path | None, fault: Exception, folder: Path) -> bool:
    """Whether the next download brings this file. A hub's client adds missing files, but does not repair any."""
    return isinstance(fault, MissingFile) and (path is None or path.is_relative_to(folder))


def _ask_loader(hook: str, folder: Path, deadline: float, fine: str) -> Check:
    status, output = child.run([sys.executable, "-c", _PROGRAM, hook, str(folder)], deadline)
    if status == 1 and _REFUSED in output:
        return Check("model", "error", output.partition(_REFUSED)[2].strip())
    if status == 0:
        return Check("model", "ok", f"{fine} Its tensors fit its config.")
    if _IMPORTED not in output:  # the check of imports reports that, and the model is not the cause
        return Check("model", "ok", f"{fine} Its tensors were not checked, since torch cannot be imported.")
    cause = f"it took over {deadline:g} s" if status is None else output.strip().rpartition("\n")[2][:300]
    return Check("model", "warning", f"{fine} Its tensors could not be checked: {cause}")
