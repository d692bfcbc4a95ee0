"""Converts a `stage_args` file to the schema of `--deploy-config`."""

from dataclasses import dataclass, field
from typing import Any

from npu_tts.config import document, models, stock_pipelines
from npu_tts.config.document import Place, Section, plain, shown
from npu_tts.config.findings import Finding
from npu_tts.config.omni import effective, legacy, ours, schema
from npu_tts.config.omni.deployment import entries
from npu_tts.config.omni.effective import EffectiveConfig
from npu_tts.config.omni.rules import run_rules
from npu_tts.config.resolution import Choice, Resolution
from npu_tts.errors import InputError
from npu_tts.platform.hardware import Hardware
from npu_tts.platform.releases import WITH_OUR_PIPELINE, spell

_IN_CODE = "the pipeline's code now decides this"
_GONE = "nothing reads it any more"
_KEPT_ON_OURS = "devices", "num_replicas", "env", "dtype", "max_num_seqs", "max_model_len", "gpu_memory_utilization"


@dataclass(frozen=True)
class Dropped:
    """A setting with no equivalent."""

    place: Place
    key: str
    value: Any
    reason: str

    def __str__(self) -> str:
        return f"{self.place}: {self.key}: {shown(self.value)} has no equivalent: {self.reason}."

    def as_json(self) -> dict[str, Any]:
        return vars(self.place) | {"key": self.key, "value": plain(self.value), "reason": self.reason}


@dataclass
class _Migration:
    cfg: EffectiveConfig
    dropped: list[Dropped] = field(default_factory=list)

    def drop(self, section: Section, reason: str) -> None:
        self.dropped += [Dropped(section.at(key), str(key), value, reason) for key, value in section.items()]

    def stage(self, entry: Section) -> Section:
        runtime, engine = entry.section("runtime"), entry.section("engine_args")
        self.drop(entry.pick(schema.LEGACY_TOPOLOGY).without("stage_id"), _IN_CODE)
        self.drop(entry.without("runtime", "engine_args", *schema.LEGACY_TOPOLOGY, *schema.WIRING), "it was never read")
        self.drop(runtime.without("max_batch_size", *schema.PLACEMENT), _GONE)
        self.drop(engine.pick(key for key in engine if key in legacy.TOPOLOGY_KEYS), _IN_CODE)
        engine = engine.without(*legacy.TOPOLOGY_KEYS)
        if self.cfg.kind:
            self.drop(engine.without(*schema.STAGE_KEYS), "a stage no longer takes it")
            engine = engine.pick(key for key in engine if key in schema.STAGE_KEYS)
        stage = entry.pick(["stage_id"]).under(runtime.pick(schema.PLACEMENT)).under(engine)
        if "max_batch_size" in runtime and "max_num_seqs" in stage:
            self.drop(runtime.pick(["max_batch_size"]), "max_num_seqs is set too, and is kept")
        elif "max_batch_size" in runtime:
            stage.put("max_num_seqs", runtime["max_batch_size"], runtime.at("max_batch_size"))
        stage = stage.under(entry.pick(schema.WIRING))
        return self.trimmed(
            self.trimmed(stage, "hf_overrides", "architectures"), "default_sampling_params", "detokenize"
        )

    def trimmed(self, stage: Section, key: str, inner: str) -> Section:
        values = stage.section(key)
        self.drop(values.pick([inner]), _IN_CODE)
        stage.put(key, values.without(inner), stage.at(key))
        return stage if stage[key] else stage.without(key)

    def on_ours(self, stages: list[Section], connectors: Section, kind: stock_pipelines.ModelKind) -> dict[str, Any]:
        """Move a model that upstream has dropped to our pipeline."""
        reason = "our pipeline is one stage, with its own settings"
        for section in (stages[0].without("stage_id", *_KEPT_ON_OURS), *(s.without("stage_id") for s in stages[1:])):
            self.drop(section, reason)
        self.drop(connectors, reason)
        stage = plain(stages[0].pick(("stage_id", *_KEPT_ON_OURS))) | ours.FIXED
        pipeline = Choice(kind.ours, "Upstream no longer has this model.")
        return {"pipeline": pipeline, "async_chunk": False, "stages": [stage]}


def migrate(
    file: Section, model: models.Model | None, hardware: Hardware, release: int, name: str
) -> tuple[Resolution, list[Dropped], list[Finding]]:
    """Values are kept even if the new release needs others. The findings report those, and call the result `name`."""
    old = effective.build(file, model, hardware, release)
    resolution, dropped = _converted(old)
    new = effective.build(document.parse(resolution.yaml, name), model, hardware, release, kind=old.kind)
    return resolution, dropped, run_rules(new)


def _converted(cfg: EffectiveConfig) -> tuple[Resolution, list[Dropped]]:
    file, release, kind = cfg.deployment.merged, cfg.release, cfg.kind
    if not cfg.deployment.legacy:
        raise InputError(f"{file.place.file} has no stage_args, so there is nothing to migrate.")
    if release not in schema.DEPLOY:
        raise InputError(f"vLLM-Omni 0.{release} reads only stage_args. Name the new release with --omni-version.")
    work, runtime = _Migration(cfg), file.section("runtime")
    if not 0 < len(entries(file, "stage_args")) == len(file.sections("stage_args")):
        raise InputError(f"{file.at('stage_args')}: stage_args must list each stage once.")
    stages = [work.stage(entry) for entry in file.sections("stage_args")]
    work.drop(file.without("async_chunk", "runtime", "stage_args", *file.templates), _GONE)
    work.drop(runtime.pick(["edges"]), _IN_CODE)
    work.drop(runtime.without("connectors", "edges"), _GONE)
    connectors = runtime.section("connectors")
    on_ours = kind is not None and release not in kind.stock_releases
    if kind is stock_pipelines.VOXCPM and release not in WITH_OUR_PIPELINE:
        raise InputError(
            f"In the new schema only our pipeline serves VoxCPM 1.x, on vLLM-Omni {spell(WITH_OUR_PIPELINE)}."
        )
    if kind and on_ours:
        tree = work.on_ours(stages, connectors, kind)
    else:
        tree = {"async_chunk": file.get("async_chunk", False)}  # the new schema's default is true
        tree |= ({"connectors": plain(connectors)} if connectors else {}) | {"stages": plain(stages)}
    title = f"Migrated by npu-tts from {file.place.file}, for vLLM-Omni 0.{release}. Its comments are not carried over."
    command = "vllm serve MODEL --omni --deploy-config FILE"
    dropped = sorted(work.dropped, key=lambda item: item.place.line or 0)
    return Resolution(title, tree, "ours" if on_ours else "stock", command), dropped
