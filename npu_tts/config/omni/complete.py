"""Completes a user's config for the server. It keeps the user's values, and adds ours for the missing keys."""

from dataclasses import dataclass, replace
from typing import Any

from npu_tts.config.document import Place, Section, plain
from npu_tts.config.findings import Finding
from npu_tts.config.models import Model
from npu_tts.config.omni import effective, legacy, options, schema, stock
from npu_tts.config.omni.deployment import Deployment, entries
from npu_tts.config.omni.effective import EffectiveConfig
from npu_tts.config.omni.flags import WRITTEN, Flags
from npu_tts.config.omni.plan import Overrides
from npu_tts.config.omni.resolver import resolve
from npu_tts.config.omni.rules import ignored, on_ours, run_rules
from npu_tts.platform.hardware import Hardware
from npu_tts.platform.releases import WITH_OUR_PIPELINE

OURS = Place("npu-tts's own settings")
# A file with an error from one of these rules cannot be completed.
_UNLOADABLE = "old-schema", "new-schema", "wrong-type", "our-release", "other-model", "unknown-pipeline"


@dataclass(frozen=True)
class Completed:
    config: dict[str, Any]  # it must not be served if a finding is an error
    ours: bool
    findings: list[Finding]
    notes: tuple[str, ...] = ()
    devices: tuple[int, ...] = ()  # the devices of the first stage


def complete(
    file: Section | None, model: Model, hardware: Hardware, release: int, flags: Flags, overrides: Overrides
) -> Completed:
    """If `file` is None, the resolver's config is used. The result is linted with the `flags` applied."""
    given = effective.build(Section(OURS) if file is None else file, model, hardware, release, flags)
    as_given = run_rules(given) if file is not None else []
    overrides = _overrides(given, overrides, own_file=file is not None)
    unloadable = (*_UNLOADABLE, "missing-model") if overrides.stock else _UNLOADABLE
    if fatal := [finding for finding in as_given if finding.rule in unloadable and finding.severity == "error"]:
        return Completed({}, False, fatal)

    resolution = resolve(model, hardware, release, overrides)
    ours = resolution.pipeline == "ours"
    defaults = effective.build(Section.of(resolution.config, OURS), model, hardware, release).deployment
    own = defaults if file is None else effective.build(file, model, hardware, release).deployment
    merged = _fill_legacy(own, defaults, flags, release) if own.legacy else _fill(own, defaults, flags, ours)
    final = effective.build(merged, model, hardware, release, flags)
    findings, devices = run_rules(final), effective.devices_of(final.stages.get(0, Section(OURS))) or overrides.devices
    # The merged file lacks the keys that the loader ignores, so their findings come from the user's own file.
    seen = {(finding.place, finding.key) for finding in findings}
    findings += [f for f in as_given if f.rule in ignored.NAMES and (f.place, f.key) not in seen]
    config = plain(merged)
    for stage in config.get("stages", ()):
        if isinstance(hf_overrides := stage.get("hf_overrides"), dict):
            stage["hf_overrides"] = options.for_ours(hf_overrides) if ours else options.for_stock(hf_overrides)
    findings = on_ours(findings) if ours else findings
    return Completed(config, ours, findings, resolution.notes, tuple(dict.fromkeys(devices)))


def _overrides(given: EffectiveConfig, overrides: Overrides, own_file: bool) -> Overrides:
    first = given.stages.get(0, Section(OURS))
    if given.ours:  # the file names our pipeline, so no profile may switch to the stock one
        overrides = replace(overrides, stock=given.release not in WITH_OUR_PIPELINE, ours=True)
    elif "pipeline" in given.top or (own_file and given.written_for_stock) or given.flags.by_stage.keys() - {0}:
        overrides = replace(overrides, stock=True)
    if first.pick(("devices", "num_replicas")):  # if that device is not there, a rule will say so
        device, present = (effective.devices_of(first) or [0])[0], len(given.hardware.free_gib)
        overrides = replace(overrides, devices=(0 if present and device >= present else device,))
    return replace(
        overrides,
        slots=first.get("max_num_seqs"),
        length=first["max_model_len"] if first.get("max_model_len", -1) > 0 else overrides.length,
        dtype=effective.dtype_of(first) if effective.dtype_of(first) != "auto" else None,
    )


def _without_conflicts(own: Section, defaults: Section) -> Section:
    """Our settings for a stage, without those that would undo a choice of the user."""
    if "devices" in own:
        defaults = defaults.without("num_replicas")
    if own.get("enforce_eager") is True:
        return defaults.without("compilation_config")
    return defaults.without("enforce_eager") if "cudagraph_mode" in effective.compilation(own) else defaults


def _fill_chunks(connector: Section, defaults: Deployment) -> None:
    own, ours = connector.section("extra"), effective.codes_connector(defaults).section("extra")
    if own.pick(schema.CHUNK_KEYS).without("codec_chunk_frames") or own.get("codec_chunk_frames", 25) != 25:
        ours = ours.without(*schema.CHUNK_KEYS)
    connector.put("extra", ours.under(own), connector.at("extra"))


def _fill(own: Deployment, defaults: Deployment, flags: Flags, our_pipeline: bool) -> Section:
    """Merge into one flat file, in which the base files and the platform block are already applied."""
    merged = defaults.top.without(*schema.PIPELINE_WIDE).under(own.top)
    connectors, name = own.connectors, stock.CONNECTOR
    if defaults.connectors:
        connectors = own.connectors or defaults.connectors
        name = next(iter(connectors))
    if defaults.connectors or (connectors and our_pipeline):  # on our pipeline, a rule then refuses them
        merged.put("connectors", connectors, own.merged.at("connectors"))
    stages = []
    for stage_id, ours in defaults.stages.items():
        theirs = own.stages.get(stage_id, Section(OURS))
        if stage_id not in entries(own.merged):
            theirs = theirs.under(own.stages.get(0, theirs).pick(schema.SOURCE_KEYS))
        theirs = theirs.under(flags.of(stage_id).pick(WRITTEN), deep=True)
        ours = _without_conflicts(theirs, ours.without(*legacy.TOPOLOGY_KEYS))
        for key in ours.pick(("output_connectors", "input_connectors")):
            ours.put(key, Section.of(dict.fromkeys(ours[key], name), OURS), OURS)
        inherited = [key for key in own.top.pick(schema.PIPELINE_WIDE) if theirs.at(key) == own.top.at(key)]
        stage = Section.of({"stage_id": stage_id}, theirs.place).under(ours).under(theirs, deep=True)
        stages.append(stage.without(*(key for key in inherited if stage.get(key) == own.top[key])))
    merged.put("stages", stages, own.merged.at("stages"))
    if not our_pipeline and defaults.connectors:
        wired = Deployment([], merged, False, merged, {0: stages[0]}, connectors)
        _fill_chunks(effective.codes_connector(wired), defaults)
    return merged


def _fill_legacy(own: Deployment, defaults: Deployment, flags: Flags, release: int) -> Section:
    """Fill a `stage_args` file in place. Such a file overrides the command line, so the flags are written into it."""
    for stage_id, entry in entries(own.merged, "stage_args").items():
        if stage_id not in defaults.stages:
            continue
        theirs, asked = own.stages[stage_id], flags.of(stage_id).without("async_chunk")
        ours = _without_conflicts(theirs, defaults.stages[stage_id]).without(
            *legacy.TOPOLOGY_KEYS, "hf_overrides", *schema.WIRING
        )
        missing = asked if own is defaults else ours.under(asked, deep=True).without(*theirs)
        runtime = entry.section("runtime").under(missing.pick(schema.PLACEMENT))
        if release < 18 and "max_num_seqs" in missing:
            runtime.put("max_batch_size", missing["max_num_seqs"], missing.at("max_num_seqs"))
        entry.put("runtime", runtime, entry.at("runtime"))
        engine = entry.section("engine_args").under(missing.without(*schema.PLACEMENT), deep=True)
        entry.put("engine_args", engine, entry.at("engine_args"))
    if defaults.connectors:
        _fill_chunks(effective.codes_connector(own), defaults)
    return own.merged
