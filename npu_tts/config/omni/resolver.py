"""Chooses the config for a model, its cards and a vLLM-Omni release. `config resolve` and the plugin both call it."""

import shlex
from collections.abc import Iterator

from npu_tts.config import stock_pipelines
from npu_tts.config.models import Model
from npu_tts.config.omni import legacy, ours, schema, stock
from npu_tts.config.omni.plan import Overrides, Plan
from npu_tts.config.resolution import Resolution
from npu_tts.errors import InputError
from npu_tts.platform import chips
from npu_tts.platform.hardware import Hardware
from npu_tts.platform.releases import WITH_OUR_PIPELINE, spell


def resolve(
    model: Model, hardware: Hardware, release: int, overrides: Overrides | None = None, served_as: str | None = None
) -> Resolution:
    """Raise InputError if no pipeline serves the model, or if it does not fit."""
    plan = Plan(model, hardware, release, overrides or Overrides())
    if hardware.free_gib and max(plan.overrides.devices) >= len(hardware.free_gib):
        raise InputError(f"There is no device {max(plan.overrides.devices)}: this host shows {len(hardware.free_gib)}.")
    on_ours = _on_ours(plan)
    tree = ours.tree(plan) if on_ours else stock.TREES[model.kind](plan)
    older = not on_ours and (release not in schema.DEPLOY or model.kind is stock_pipelines.VOXCPM)
    flag = "--stage-configs-path" if older else "--deploy-config"
    return Resolution(
        f"From npu-tts: {model.name} on {hardware.chip.name}, vLLM-Omni 0.{release}, profile {plan.overrides.profile}.",
        legacy.from_deploy(tree, model.kind, release) if older else tree,
        "ours" if on_ours else "stock",
        f"vllm serve {shlex.quote(served_as or model.hub_id)} --omni {flag} FILE",
        tuple(_notes(plan, on_ours)),
    )


def stock_runs(model: Model, hardware: Hardware, release: int) -> bool:
    """Whether the stock stages have this model and support it on this chip."""
    support = hardware.chip.family.stock
    patched = support == "patched" and model.kind is stock_pipelines.QWEN3_TTS and release >= 24
    return release in model.kind.stock_releases and (support == "supported" or patched)


def _on_ours(plan: Plan) -> bool:
    model, release, overrides = plan.model, plan.release, plan.overrides
    if release in WITH_OUR_PIPELINE and not overrides.stock:
        return overrides.ours or overrides.profile != "safe" or not stock_runs(model, plan.hardware, release)
    if release not in model.kind.stock_releases:
        others = f": {spell(model.kind.stock_releases)} have it" if model.kind.stock_releases else ""
        raise InputError(
            f"The stock stages of vLLM-Omni 0.{release} lack {model.name}{others}. "
            f"Use `vllm serve` on vLLM-Omni {spell(WITH_OUR_PIPELINE)}, where npu-tts serves it, or npu_tts.load."
        )
    return False


def _notes(plan: Plan, on_ours: bool) -> Iterator[str]:
    model, release, chip = plan.model, plan.release, plan.hardware.chip
    if chip.family is chips.UNKNOWN:
        yield f"{chip.name} is an unknown chip, so it gets the plain path: no graphs and no fused operators of ours."
    if chip.family.stock == "unsupported":
        yield (
            f"{chip.name} is a {chip.family.name} chip, which vllm-ascend does not support, so this may not start. "
            f"It gets {chip.family.dtypes[0]} on the plain path."
        )
    if on_ours and plan.overrides.profile == "safe":
        why = "The config names our pipeline" if plan.overrides.ours else f"Upstream cannot serve {model.name} here"
        yield f"{why}, so the safe profile is our pipeline, eager and unfused."
    if not on_ours and release not in WITH_OUR_PIPELINE:
        yield f"This is the stock pipeline: ours supports vLLM-Omni {spell(WITH_OUR_PIPELINE)}, not 0.{release}."
    if not on_ours and chip.family.stock == "patched" and not stock_runs(model, plan.hardware, release):
        yield f"On {chip.name} upstream supports only Qwen3-TTS, and only from 0.24, so this may not start."
    if not on_ours and model.kind is not stock_pipelines.QWEN3_TTS:
        yield "The stock stages import the model's reference implementation: pip install voxcpm."
    if release not in schema.REPLICAS and len(plan.overrides.devices) > 2:
        yield "This release has no replicas, so only two devices are used. Start a server for each further pair."
