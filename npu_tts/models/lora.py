"""Merges a LoRA adapter into each weight as the loader reads it, so the adapter costs nothing afterwards."""

import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.layers.transformer import Shapes
from npu_tts.models.checkpoint import TensorFile, Weights, first_few, locate
from npu_tts.platform.model_files import ADAPTER_FILES, adapter_in, first_of, read_json

logger = logging.getLogger(__name__)

# PEFT's wrappers, its adapter's name and torch.compile each add these parts to a tensor's name.
_WRAPPERS = re.compile(r"^base_model\.model\.|_orig_mod\.|\.base_layer(?=\.)|\.default(?=\.|$)")
_PART = re.compile(r"(.*?)\.(lora_.*|[^.]*)", re.DOTALL)  # splits a name into its module and its part
_PART_ALIASES = {f"lora_{part}.weight": f"lora_{part}" for part in ("A", "B", "magnitude_vector")}
# These keys of PEFT's LoraConfig change more than a weight, and so may any `use_` key that we do not know.
_REFUSED = ("alora_invocation_tokens", "arrow_config", "layer_replication", "target_parameters")
_SWITCHES = ("use_rslora", "use_dora")
_CHANGED_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # values of init_lora_weights

Change = Callable[[Tensor], Tensor]


def find_adapter(lora: object, *folders: Path) -> "Adapter | None":
    """Return the adapter that `lora` names, or else one that is in a folder of the checkpoint."""
    inside = [file for file in map(adapter_in, dict.fromkeys(folders)) if file]
    files = [*{file.resolve(): file for file in inside + ([] if lora is None else [_named(lora)])}.values()]
    if len(files) > 1:
        raise InputError(f"{files[0]} and {files[1]} are two adapters, and a model takes one. Move the first away.")
    return Adapter(files[0]) if files else None


def _named(lora: object) -> Path:
    if not isinstance(lora, str | os.PathLike) or not os.fspath(lora).strip():
        raise InputError(f"lora must be the path of an adapter, not {lora!r}.")
    path = Path(lora).expanduser()
    if path.is_file() and path.suffix != ".json":
        return path
    if not path.exists():
        if path.is_absolute() or len(path.parts) != 2 or path.parent.exists():
            raise InputError(f"The adapter {path} does not exist.")
        path = locate(lora, only=[*ADAPTER_FILES, *ADAPTER_FILES.values()])
    if (file := adapter_in(path.parent if path.is_file() else path)) is None:
        raise InputError(f"{path} holds no adapter: it has none of {', '.join(ADAPTER_FILES)}.")
    return file


class Adapter:
    """`settings` holds the adapter's config file, and `modules` holds each module's tensors by part."""

    def __init__(self, path: Path) -> None:
        self.path = path
        names = [ADAPTER_FILES[path.name]] if path.name in ADAPTER_FILES else [*ADAPTER_FILES.values()]
        self._config = first_of(path.parent, names)
        if not self._config.exists():
            raise InputError(f"{self._config} is missing, so the scale of {path.name} is unknown. Keep them together.")
        content = read_json(self._config)
        self.settings: dict[str, Any] = inner if isinstance(inner := content.get("lora_config"), dict) else content
        self._refuse_settings()

        file = TensorFile(path)
        self.modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name in file.shapes:
            parts, tensor = _PART.fullmatch(_WRAPPERS.sub("", name)), file(name)
            if not parts or not tensor.is_floating_point() or not tensor.isfinite().all():
                raise InputError(f"{path} has the tensor {name}, which is not a finite weight of a layer.")
            self.modules[parts[1]][_PART_ALIASES.get(parts[2], parts[2])] = tensor
        if not self.modules:
            raise InputError(f"{path} holds no tensors.")

    def _refuse_settings(self) -> None:
        settings = self.settings
        refused = [key for key in settings if key in _REFUSED or (key.startswith("use_") and key not in _SWITCHES)]
        refused = [key for key in refused if settings[key]]
        refused += ["peft_type"] * (settings.get("peft_type", "LORA") != "LORA")
        refused += ["init_lora_weights"] * str(settings.get("init_lora_weights")).lower().startswith(_CHANGED_THE_BASE)
        if refused:
            raise InputError(
                f"{self._config} has {refused[0]} = {settings[refused[0]]!r}, which npu-tts cannot merge. Save the "
                "model with its adapter merged, and give that."
            )

    def merge_into(self, weights: Weights, roots: Iterable[str] = ("",)) -> None:
        """An adapter may have been trained on a part of the model. `roots` names those parts, the most likely first."""
        layers = {name.rpartition(".")[0] for name in weights.shapes}
        root = min(roots, key=lambda root: sum(root + module not in layers for module in self.modules))
        if lost := [module for module in self.modules if root + module not in layers]:
            raise InputError(
                f"{self.path} changes {first_few(lost)}, for which this model has no weight that can take an adapter. "
                "Give the model that it was trained on."
            )
        for module in self.modules:
            weights.changes |= self._changes(module, root + module, weights.shapes)
        logger.info("Merging the adapter %s into %d layers.", self.path, len(self.modules))

    def _changes(self, module: str, layer: str, shapes: Shapes) -> dict[str, Change]:
        parts, weight, bias = dict(self.modules[module]), f"{layer}.weight", f"{layer}.bias"

        def take(part: str, shape: tuple[int, ...] | None) -> Tensor:
            if part not in parts:
                raise InputError(f"{self.path} lacks {module}.{part}.")
            if (found := tuple(parts[part].shape)) != shape:
                raise InputError(
                    f"{self.path} has {module}.{part} shaped {found}, and this model with {self._config.name} "
                    f"takes {shape or 'none'}. Give the model and the config that it was trained with."
                )
            return parts.pop(part)

        changes: dict[str, Change] = {}
        saved = {}  # whole tensors: modules_to_save, and biases that were trained
        for part in [part for part in parts if f"{layer}.{part}" in shapes]:
            saved[f"{layer}.{part}"] = take(part, shapes[f"{layer}.{part}"])
        if len(shapes.get(weight, ())) == 2 and any(part.startswith("lora_") for part in parts):
            (rows, columns), (rank, scale) = shapes[weight], self._rank_and_scale(module)
            if "lora_embedding_A" in parts:  # a table has a row for each input
                left, right = take("lora_embedding_A", (rank, rows)).T, take("lora_embedding_B", (columns, rank)).T
                sizes = None
            else:
                left, right = take("lora_B", (rows, rank)), take("lora_A", (rank, columns))
                sizes = take("lora_magnitude_vector", (rows,)) if self.settings.get("use_dora") else None
            changes[weight] = partial(_low_rank, left, right, scale, sizes)
            if "lora_B.bias" in parts:
                changes[bias] = partial(torch.add, scale * take("lora_B.bias", shapes.get(bias)).float())
        if parts:
            raise InputError(f"{self.path} has {module}.{min(parts)}, which npu-tts cannot merge.")
        return changes | {name: partial(_replaced, tensor, changes.get(name)) for name, tensor in saved.items()}

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        settings = self.settings
        rank = self._by_pattern("rank_pattern", module, settings.get("r"))
        alpha = self._by_pattern("alpha_pattern", module, settings.get("lora_alpha", settings.get("alpha")))
        if type(rank) is not int or rank < 1 or type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise InputError(f"{self._config} needs a rank from 1 up and a finite alpha, not {rank!r} and {alpha!r}.")
        return rank, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)

    def _by_pattern(self, key: str, module: str, default: Any) -> Any:
        """As in PEFT, use the first pattern that matches the end of the module's name."""
        patterns: Mapping[str, Any] = self.settings.get(key) or {}
        try:
            return next((value for end, value in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", module)), default)
        except (AttributeError, re.error) as error:
            raise InputError(f"{key} of {self._config} must map patterns to numbers: {error}") from None


def _low_rank(left: Tensor, right: Tensor, scale: float, sizes: Tensor | None, weight: Tensor) -> Tensor:
    """Add in fp32, so that the sum is rounded only once. With DoRA, `sizes` gives the norm of each row."""
    merged = torch.addmm(weight.float(), left.float(), right.float(), alpha=scale)
    return merged if sizes is None else merged.mul_(sizes.float()[:, None] / merged.norm(dim=1, keepdim=True))


def _replaced(saved: Tensor, then: Change | None, _: Tensor) -> Tensor:
    return then(saved) if then else saved.clone()
