"""Rules for each card's memory."""

import math

from npu_tts.config.document import Section
from npu_tts.config.findings import LARGEST_SHARE, Findings, error, note, warning
from npu_tts.config.sglang import models
from npu_tts.config.sglang.effective import RULES, SglangConfig, valid
from npu_tts.config.sglang.loader import REFUSED
from npu_tts.config.sglang.memory import FRACTION, SIZED_BY_FRACTION, STATIC, Card, cards, request_tokens, static_share
from npu_tts.config.sglang.models import GIB
from npu_tts.config.sglang.schema import COUNT, SHARE

_ROUNDING = 1e-9
_RESOLVE = "`npu-tts config resolve` plans one for this card."


def _pool_key(cfg: SglangConfig) -> tuple[Section, str]:
    if cfg.engine.get("kv_cache_bytes"):
        return cfg.engine, "kv_cache_bytes"
    share = static_share(cfg)
    return share.section, share.key


def _largest(cfg: SglangConfig, card: Card) -> Section:
    """The stage with the largest declared share."""
    return cfg.stages[card.instances[card.declared.index(max(card.declared))].stage]


def _sum(shares: list[float]) -> str:
    terms = " + ".join(f"{share:g}" for share in shares if share)
    return f"{terms} = {sum(shares):.3g}" if "+" in terms and len(terms) < 60 else f"{sum(shares):.3g}"


def _limit(cfg: SglangConfig) -> float:
    return cfg.top.section("placement").get("max_total_gpu_memory_fraction_per_gpu", 1.0) + _ROUNDING


@RULES("sglang_omni/config/placement.py, validate_memory_budgets")
def shares_over_limit(cfg: SglangConfig) -> Findings:
    for card in cards(cfg):
        if sum(card.declared) > _limit(cfg):
            message = f"{FRACTION} is {_sum(card.declared)} on device {card.device}, over {_limit(cfg):g}, {REFUSED}."
            yield error(_largest(cfg, card), FRACTION, message, f"Lower the shares to {LARGEST_SHARE} in all.")


@RULES("https://github.com/vllm-project/vllm-omni/issues/4855")
def no_headroom(cfg: SglangConfig) -> Findings:
    for card in cards(cfg):
        over = sum(card.shares) - LARGEST_SHARE
        if sum(card.declared) > _limit(cfg):
            continue
        if over > _ROUNDING:
            declared = sum(card.declared) > LARGEST_SHARE + _ROUNDING
            section, key = (_largest(cfg, card), FRACTION) if declared else _pool_key(cfg)
            left = max(1 - sum(card.shares), 0) * cfg.hardware.total_gib
            message = (
                f"With {key}, the shares of device {card.device} are {_sum(card.shares)}. That leaves {left:.1f} GiB "
                "for graphs, workspaces and other tenants, so a request can run out of memory."
            )
            yield warning(section, key, message, f"Lower them by {over:.3g}, to {LARGEST_SHARE} in all.")
        elif card.engines and card.free < (needed := card.engines * card.pool + card.beside):
            section, key = _pool_key(cfg)
            message = (
                f"With {key}, device {card.device} needs about {needed:.1f} GiB ({card.beside:.1f} of them outside the "
                f"engine's pool) and has {card.free:.1f} free, so it can run out of memory."
            )
            yield warning(section, key, message, f"Use a smaller pool or fewer streams. {_RESOLVE}")


@RULES("sglang 0.5.22, _profile_available_bytes; sglang_omni/scheduling/omni_scheduler.py")
def pool_too_small(cfg: SglangConfig) -> Findings:
    section, key = _pool_key(cfg)
    wanted = request_tokens(cfg.model)
    for card in (card for card in cards(cfg) if card.engines):
        pool = f"{key} gives the engine {card.pool:.1f} GiB of device {card.device}'s {card.free:.1f} free"
        fix = f"It needs {card.weights + wanted * cfg.model.kv_bytes / GIB:.1f} GiB at least. {_RESOLVE}"
        if min(card.pool, card.free) <= card.weights:
            yield error(section, key, f"{pool}. Its weights are about {card.weights:.1f}, so it fails at start.", fix)
        elif card.kv_tokens < wanted:
            message = (
                f"{pool}, with a KV cache of about {card.kv_tokens:,} tokens, so long requests are cut or refused."
            )
            yield warning(section, key, message, fix)
    tokens = valid(cfg.engine, "max_total_tokens", COUNT, math.inf)
    if tokens < wanted:
        message = (
            f"max_total_tokens is {tokens:,}: under {cfg.model.seconds(tokens):.0f} seconds of speech for all streams "
            "together, so long requests are cut or refused."
        )
        yield warning(cfg.engine, "max_total_tokens", message, f"Make it {wanted:,} or more.")


@RULES("sglang_omni/platforms/xpu.py, zonos2_bf16_mem_fraction_static")
def bf16_pool(cfg: SglangConfig) -> Findings:
    section, key = _pool_key(cfg)
    if cfg.model is not models.ZONOS2 or key != STATIC or static_share(cfg).value > (cfg.model.static_share or 0):
        return
    for card in (card for card in cards(cfg) if card.engines and card.kv_tokens >= request_tokens(cfg.model)):
        fit = card.kv_tokens // cfg.model.context
        message = (
            f"{STATIC} is {static_share(cfg).value:g}, a size for 8-bit weights. Beside {card.weights:.1f} GiB of "
            f"bf16 ones it leaves a KV cache for {fit} full-length streams, and {cfg.streams} may run."
        )
        yield (warning if fit < cfg.streams else note)(section, key, message, f"Raise it. {_RESOLVE}")


@RULES("sglang_omni/config/runtime.py, resolve_factory_signature_args; models/*/engine_builder.py")
def share_not_kept(cfg: SglangConfig) -> Findings:
    stage, share = cfg.engine_stage, static_share(cfg)
    fraction, static = stage[FRACTION], valid(cfg.engine, STATIC, SHARE)
    if not fraction or cfg.engine.get("kv_cache_bytes"):
        return
    if cfg.model is models.MOSS and static and static != fraction:
        message = f"MOSS-TTS sizes its pool by {FRACTION}, so {STATIC} does nothing."
        yield warning(cfg.engine, STATIC, message, f"Remove it, and set the stage's {FRACTION}.")
    elif share.value > fraction and cfg.model is models.MOSS_LOCAL:
        message = f"{STATIC} is {share.value:g}, over the stage's {FRACTION} of {fraction:g}, {REFUSED}."
        yield error(share.section, STATIC, message, "Lower it, or set it to null.")
    elif share.value > fraction:
        how = f"{STATIC} overrides it" if cfg.model in SIZED_BY_FRACTION else f"the engine reads only {STATIC}"
        message = f"{FRACTION} is {fraction:g}, but {how}, and takes {share.value:g}."
        yield warning(stage, FRACTION, message, f"Set engine.{STATIC} to {fraction:g} too.")
