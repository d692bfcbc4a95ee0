"""Rules for devices, replicas, and the shares of each device's memory."""

from collections import defaultdict

from npu_tts.config.document import Section
from npu_tts.config.findings import LARGEST_SHARE, Findings, error, warning
from npu_tts.config.omni import memory, ours, schema
from npu_tts.config.omni.effective import PARALLEL_SIZES, EffectiveConfig, devices_of, dtype_of, ranks
from npu_tts.config.omni.plan import LENGTH
from npu_tts.config.omni.rules.base import issue_url, rule
from npu_tts.options import HF_OVERRIDES, mismatch

_SHARE = "gpu_memory_utilization"
_VLLM_SHARE = 0.9
_PLAN = "`npu-tts config resolve` plans the shares in GiB."
_LAYOUT = "vllm_omni/engine/stage_init_utils.py"


def _stages_by_device(cfg: EffectiveConfig) -> dict[int, list[Section]]:
    """The stages on each device, once for each replica. A diffusion stage sets no share, and takes none."""
    stages = defaultdict(list)
    for stage in cfg.stages.values():
        for device in devices_of(stage) or () if cfg.kind or _SHARE in stage else ():
            stages[device].append(stage)
    return stages


@rule(_LAYOUT)
def devices(cfg: EffectiveConfig) -> Findings:
    present = len(cfg.hardware.free_gib)
    for stage in cfg.stages.values():
        numbers = devices_of(stage)
        if numbers is None and str(stage["devices"]) != "cpu":
            message = f"devices is {stage['devices']}, which vLLM-Omni cannot read, so the start fails."
            yield error(stage, "devices", message, 'List each one, as in "0,1,2".')
        elif numbers and present and max(numbers) >= present:
            message = f"devices needs device {max(numbers)}, and this host shows {present}, so the start fails."
            yield error(stage, "devices", message, f"Use 0 to {present - 1}.")


@rule(_LAYOUT)
def replicas(cfg: EffectiveConfig) -> Findings:
    for stage in cfg.stages.values() if cfg.kind else ():
        count, numbers = stage.get("num_replicas", 1), devices_of(stage)
        if cfg.ours and ranks(stage) > 1:  # that is refused, whatever the devices
            continue
        if count > 1 and cfg.release not in schema.REPLICAS:
            yield warning(stage, "num_replicas", "num_replicas is ignored before 0.20.", "Start several servers.")
        elif count and numbers and "devices" in stage and len(numbers) != (needed := count * ranks(stage)):
            report = warning if count == 1 and len(numbers) > needed else error
            outcome = "the others stay idle" if report is warning else "the start fails"
            message = f"devices lists {len(numbers)}, and the replicas of this stage take {needed}, so {outcome}."
            fix = "Make num_replicas match the devices."
            if ranks(stage) > 1:
                axes = [key for key in stage if key in PARALLEL_SIZES and stage[key] > 1]
                message = f"devices lists {len(numbers)}, and {' with '.join(axes)} takes {needed}, so {outcome}."
                fix = f"List {needed} devices for this stage, or remove {axes[0]}: the model fits on one card."
            yield report(stage, "devices", message, fix)


@rule(issue_url(5362))
def memory_shares(cfg: EffectiveConfig) -> Findings:
    for device, stages in _stages_by_device(cfg).items():
        shares = [stage.get(_SHARE, _VLLM_SHARE) for stage in stages]
        total, free = round(sum(shares), 6), cfg.hardware.free(device) / cfg.hardware.total_gib
        largest = stages[shares.index(max(shares))]
        said = f"{_SHARE} adds up to {total:g} on device {device}"
        said += f" (vLLM takes {_VLLM_SHARE} where it is not set)" * any(_SHARE not in stage for stage in stages)
        pinned = cfg.ours or any("kv_cache_memory_bytes" in stage for stage in stages)  # less than the share
        if max(shares) > free:
            message = f"{said}, and only {free:.2f} of it is free, so vllm-ascend refuses to start."
            yield error(largest, _SHARE, message, f"Lower it, or free the device. {_PLAN}")
        elif total > free:
            message = f"{said}, where {free:.2f} is free, so the last stage to start finds too little."
            yield (warning if pinned else error)(largest, _SHARE, message, f"Lower the shares. {_PLAN}")
        elif total > LARGEST_SHARE:
            message = f"{said}. That leaves no headroom for graphs and workspaces, so a request may run out of memory."
            yield warning(largest, _SHARE, message, f"Keep the sum at {LARGEST_SHARE} or less. {_PLAN}")


@rule(issue_url(2318))
def too_little_memory(cfg: EffectiveConfig) -> Findings:
    if cfg.model is None or not cfg.stock(cfg.model.kind) or 0 not in cfg.stages:
        return
    stage = cfg.stages[0]
    need = memory.stock(cfg.model, dtype_of(stage), 1, max(stage.get("max_model_len", LENGTH), 1))[0]
    given = stage.get(_SHARE, _VLLM_SHARE) * cfg.hardware.total_gib * ranks(stage)
    if given < need.weights + need.cache and "kv_cache_memory_bytes" not in stage:
        message = (
            f"{_SHARE} gives stage 0 {given:.1f} GiB. Its weights and the KV cache of one request take "
            f"{need.weights + need.cache:.1f}, so the start fails."
        )
        yield error(stage, _SHARE, message, f"Raise it to {need.share(cfg.hardware)} or more.")


@rule("npu_tts/config/omni/memory.py")
def too_many_slots(cfg: EffectiveConfig) -> Findings:
    if cfg.model is None or not cfg.ours:
        return
    stage = cfg.stages[0]
    slots, length = stage.get("max_num_seqs", 1), max(stage.get("max_model_len", LENGTH), 1)
    chunk = stage.section("hf_overrides").get("chunk_frames", ours.CHUNK)
    chunk = ours.CHUNK if mismatch(HF_OVERRIDES["chunk_frames"], chunk) else chunk
    positions = stage.section("hf_overrides").get("cache_positions", 0)
    positions = None if mismatch(HF_OVERRIDES["cache_positions"], positions) else min(positions, slots * length)
    (need,) = memory.ours(cfg.model, dtype_of(stage), slots, length, chunk, positions)
    free = min(map(cfg.hardware.free, devices_of(stage) or [0]))
    if need.total > free:
        report = error if need.weights + need.cache > free else warning
        message = f"max_num_seqs {slots} may run out of memory: {free:.1f} GiB is free, and it needs {need}."
        other = f"cache_positions from {positions}" if positions else f"max_model_len from {length}"
        yield report(stage, "max_num_seqs", message, f"Lower it, or {other}.")
