"""A model's missing or cut files."""

from collections.abc import Iterator

from npu_tts.config import models
from npu_tts.doctor.check import Check
from npu_tts.errors import InputError
from npu_tts.platform.model_files import check_whole


def checks(name: str) -> Iterator[Check]:
    folder = models.path_of(name)
    if folder is None:
        yield Check("model", "note", f"{name} is not in Hugging Face's cache, so its files were not checked.")
        return
    try:
        if model := models.at(folder):
            model.port.check(folder)
    except (InputError, OSError) as error:
        yield Check("model", "error", str(error))
        return
    if model is None:
        yield Check("model", "warning", f"{folder} is not a model that npu-tts knows, so missing files cannot be told.")
    needed = model.files if model else ()
    paths = [next((folder / n for n in names if (folder / n).exists()), folder / names[0]) for names in needed]
    faults = []
    for path in paths or sorted(folder.glob("*.safetensors")):
        try:
            check_whole(path)
        except (InputError, OSError) as error:
            faults.append(Check("model", "error", str(error), facts={"file": str(path)}))
    yield from faults
    if model and not faults:
        files = f"{len(paths)} files" if paths else "files"
        yield Check("model", "ok", f"{folder} has the layout of {model.name}, and its {files} are whole.")
