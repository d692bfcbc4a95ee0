"""The config that vLLM-Omni would really run on an NPU: after `base_config`, the platform block and any flags."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_tts.config import document
from npu_tts.config.document import Section
from npu_tts.config.omni import schema
from npu_tts.config.omni.flags import Flags
from npu_tts.errors import InputError

MAX_BASES = 8


@dataclass(frozen=True)
class Deployment:
    files: list[Section]  # the file that the user named, then its base files
    merged: Section  # those files merged, still in the layout of a file
    legacy: bool
    top: Section  # the settings of the whole pipeline
    stages: dict[int, Section]  # each stage as one flat mapping, with the values that it inherits
    connectors: Section


def entries(owner: Section, key: str = "stages") -> dict[Any, Section]:
    """The entries of a list of stages, by their ids."""
    for entry in owner.sections(key):
        if not isinstance(entry.get("stage_id"), int | str | float):
            raise InputError(f"{entry.at('stage_id')}: each entry of {key} needs a stage_id, such as 0.")
    return {entry["stage_id"]: entry for entry in owner.sections(key)}


def npu_block(file: Section) -> Section:
    return file.section("platforms").section("npu")


def load(file: Section, release: int, flags: Flags | None = None) -> Deployment:
    flags = flags or Flags()
    if "stage_args" in file:
        return _legacy(file, release, flags)
    files = _with_bases(file)
    merged = files[-1]
    for overlay in reversed(files[:-1]):
        merged = _overlaid(merged, overlay, release)
    if "stage_args" in merged:
        raise InputError(f"{file.at('base_config')}: base_config names a stage_args file. Migrate that one first.")
    block = npu_block(merged)
    top = merged.without("base_config", "platforms", "stages", "connectors")
    top = top.under(block.pick(_read(schema.PLATFORM_BLOCK, release)).without("stages"))
    top = top.under(flags.of(-1).pick(["async_chunk"]))
    inherited = _present(top.pick(_read(schema.PIPELINE_WIDE, release)))
    stages = {}
    for stage_id, entry in entries(merged).items():
        if type(stage_id) is int:
            own = _flat(entry, release)
            if block.get("model_runner") == "v1" and own.get("model_runner") == "v2":
                own = own.without("model_runner")
            if stage_id in entries(block):
                own = own.under(platform_values(entries(block)[stage_id]), deep=(*schema.MERGED, "env"))
            stages[stage_id] = inherited.under(_present(own)).under(flags.of(stage_id).without("async_chunk"), True)
            stages[stage_id].place = entry.place
    return Deployment(files, merged, False, top, stages, merged.section("connectors"))


def with_stages(deployment: Deployment, count: int, release: int, flags: Flags) -> Deployment:
    """A pipeline runs all its stages, whether or not the file has an entry for each."""
    if not deployment.legacy:
        inherited = _present(deployment.top.pick(_read(schema.PIPELINE_WIDE, release)))
        for stage_id in range(count):
            deployment.stages.setdefault(stage_id, inherited.under(flags.of(stage_id).without("async_chunk")))
    return deployment


def _read(keys: dict[str, range], release: int) -> Iterable[str]:
    return (key for key, releases in keys.items() if release in releases)


def _present(section: Section) -> Section:
    """A null value means the same as a missing key."""
    return section.pick(key for key, value in section.items() if value is not None)


def _with_bases(file: Section) -> list[Section]:
    files = [file]
    while (base := files[-1].get("base_config")) is not None:
        place = files[-1].at("base_config")
        if not isinstance(base, str) or "\0" in base:
            raise InputError(f"{place}: base_config must be a path.")
        path = Path(place.file).parent / base
        try:
            files.append(document.read(path))
        except InputError as error:
            raise InputError(f"{place}: base_config is looked for beside this file, and {error}") from None
        if any(path.resolve() == Path(seen.place.file).resolve() for seen in files[:-1]):
            chain = " -> ".join(seen.place.file for seen in files)
            raise InputError(f"{place}: base_config makes a cycle: {chain}.")
        if len(files) > MAX_BASES + 1:
            raise InputError(f"{place}: base_config goes on for more than {MAX_BASES} files.")
    return files


def _with_merged_stages(base: Section, overlay: Section) -> Section:
    merged, stages = base.under(overlay), entries(base)
    for stage_id, entry in entries(overlay).items():
        stages[stage_id] = stages[stage_id].under(entry, schema.MERGED) if stage_id in stages else entry
    merged.put("stages", list(stages.values()), merged.at("stages"))
    return merged


def _overlaid(base: Section, overlay: Section, release: int) -> Section:
    merged = _with_merged_stages(base, overlay)
    merged.place = overlay.place
    if release >= 30:
        connectors = base.section("connectors").under(overlay.section("connectors"), deep=True)
        merged.put("connectors", connectors, merged.at("connectors"))
    platforms = base.section("platforms").under(overlay.section("platforms"))
    platforms.put("npu", _with_merged_stages(npu_block(base), npu_block(overlay)), platforms.at("npu"))
    merged.put("platforms", platforms, merged.at("platforms"))
    return merged


def _flat(entry: Section, release: int) -> Section:
    flat = entry.without("stage_id", "runtime", "engine_args", "engine_extras")
    if "engine_args" in entry and release < 22:
        flat = flat.pick((*schema.PLACEMENT, *schema.WIRING))
    extras = entry.section("engine_extras") if release >= 24 else Section(entry.place)
    placement = entry.section("runtime").pick(schema.PLACEMENT)
    return extras.under(flat, deep=True).under(entry.section("engine_args"), deep=True).under(placement)


def platform_values(entry: Section) -> Section:
    if "engine_args" in entry:
        return entry.section("engine_args").under(entry.section("runtime").pick(schema.PLACEMENT))
    return entry.section("engine_extras").under(entry.without("stage_id", "engine_extras"))


def _legacy(file: Section, release: int, flags: Flags) -> Deployment:
    """Load a `stage_args` file. Its values override the command line."""
    stages = {}
    for stage_id, entry in entries(file, "stage_args").items():
        if type(stage_id) is int:
            runtime = entry.section("runtime")
            own = entry.section("engine_args").under(runtime.pick(schema.PLACEMENT)).under(entry.pick(schema.WIRING))
            stage = flags.of(stage_id).without("async_chunk").under(_present(own))
            if release < 18 and "runtime" in entry:
                stage = stage.without("max_num_seqs")
                if "max_batch_size" in runtime:
                    stage.put("max_num_seqs", runtime["max_batch_size"], runtime.at("max_batch_size"))
            stage.place = entry.at("engine_args")
            stages[stage_id] = stage
    top = file.without("stage_args", "runtime")
    return Deployment([file], file, True, top, stages, file.section("runtime").section("connectors"))
