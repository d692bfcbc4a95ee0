"""Turns a server's arguments into its config. The plugin serves the result, and `npu-tts serve` checks it first."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from npu_tts.config import bundled, document
from npu_tts.config.document import Section
from npu_tts.config.models import Model
from npu_tts.config.omni import options
from npu_tts.config.omni.complete import Completed, complete
from npu_tts.config.omni.flags import FILE_KEYS, Flags
from npu_tts.config.omni.plan import Overrides
from npu_tts.errors import InputError
from npu_tts.platform.hardware import Hardware
from npu_tts.platform.model_files import adapter_in

_FOR_THROUGHPUT = re.compile("high_concurrency|batch")  # in the names of upstream's files


def files_in(settings: Mapping[str, Any]) -> list[str]:
    return [os.fspath(name) for key in FILE_KEYS if isinstance(name := settings.get(key), str | os.PathLike) and name]


@dataclass(frozen=True)
class Startup:
    model: Model
    overrides: Overrides
    own: Section | None = None  # the user's file
    replaced: Path | None = None  # the file of vLLM-Omni that the user named, which our config replaces

    @classmethod
    def of(cls, model: Model, settings: Mapping[str, Any], overrides: Overrides) -> "Startup":
        if settings.get("forced_aligner") or settings.get("forced_aligner_config"):  # it adds a stock stage
            overrides = replace(overrides, stock=True)
        if not (names := files_in(settings)):
            return cls(model, overrides)
        file = document.read(bundled.locate(names[0]))
        if (theirs := bundled.original(file, model)) is None:
            return cls(model, overrides, own=file)
        if not overrides.names_profile and _FOR_THROUGHPUT.search(theirs.name):
            overrides = replace(overrides, profile="throughput")
        return cls(model, overrides, replaced=theirs)

    def config(self, hardware: Hardware, release: int, flags: Flags, folder: Path | None = None) -> Completed:
        """Raise an InputError that lists every error. `folder` is the checkpoint, if it is already on disk."""
        try:
            result = complete(self.own, self.model, hardware, release, flags, self.overrides)
            named = _lora_of(result)
            if folder and result.config and not result.ours and (adapter := adapter_in(folder)):
                is_other = Path(str(named or folder)).resolve() != folder.resolve()
                if is_other or release not in self.model.kind.lora_releases:
                    raise InputError(f"the stock stages would drop the adapter {adapter}. Serve our pipeline.")
                flags = flags.with_overrides({options.LORA: named or str(folder.absolute())})  # only stock needs this
                result = complete(self.own, self.model, hardware, release, flags, self.overrides)
        except InputError as error:
            raise InputError(f"npu-tts refuses to start: {error}") from None
        if errors := [str(finding) for finding in result.findings if finding.severity == "error"]:
            fix = "NPU_TTS_DISABLE=1 starts vLLM-Omni without this check."
            raise InputError("\n".join(["npu-tts refuses to start with this config:", *errors, fix]))
        if named and "${" not in named and not Path(named).expanduser().exists():
            raise InputError(f"npu-tts refuses to start: the LoRA adapter {named} does not exist.")
        return result


def _lora_of(result: Completed) -> Any:
    hf_overrides = result.config.get("stages", [{}])[0].get("hf_overrides")
    return isinstance(hf_overrides, dict) and options.lora_in(hf_overrides)
