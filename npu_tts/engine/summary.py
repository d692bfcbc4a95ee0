"""The start-up report. It says which implementations and graphs are in use, and why the others are not."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any

import torch

from npu_tts.graph import Buckets, GraphPool
from npu_tts.ops import PAGE, Target
from npu_tts.ops.contract import dtype_name
from npu_tts.ops.policy import graph_path
from npu_tts.platform.host import in_dry_run


def describe(title: str, target: Target, pool: GraphPool, buckets: Buckets, has_cache: bool) -> str:
    sites = defaultdict(list)
    for choice in target.choices:
        sites[choice.operator, choice.implementation, choice.reason].append(choice.site)
    operators = [operator for operator, _, _ in sites]

    lines = [
        f"{title} on {target.device} ({target.hardware}), {dtype_name(target.dtype)}, "
        f"{buckets.batch_size} x {buckets.capacity} positions",
        *[f"  {'KV cache':<18}{buckets.pages * PAGE:,} positions, which the requests share"] * has_cache,
        f"  {'self-check':<18}{target.policy.summary}",
        f"  {'Triton':<18}{target.triton}",
        *(f"  {name:<18}{remark}" for name, remark in target.policy.remarks.items()),
    ]
    for (operator, implementation, reason), where in sorted(sites.items()):
        scope = f" in {', '.join(where)}" if operators.count(operator) > 1 else ""
        lines.append(f"  {operator:<18}{implementation}{scope}{f': {reason}' if reason else ''}")
    for grant in pool.grants:
        outcome = f"eager: {grant.reason}" if grant.reason else f"{grant.graphs} graph{'s' * (grant.graphs > 1)}"
        lines.append(f"  {grant.name:<18}{outcome}")
    return "\n".join(lines)


def setup(target: Target, pool: GraphPool, buckets: Buckets) -> dict[str, Any]:
    """The same report as JSON values."""
    device = target.device
    chosen = dict.fromkeys((choice.operator, choice.implementation, choice.reason) for choice in target.choices)
    return {
        "device": device.type,
        "chip": None if device.type == "cpu" else torch.get_device_module(device).get_device_name(device),
        "dry_run": in_dry_run(),
        "dtype": dtype_name(target.dtype),
        "slots": buckets.batch_size,
        "cache_positions": buckets.pages * PAGE,
        "chunk_frames": buckets.chunks[-1],
        "fused": target.fused,
        "triton": str(target.triton),
        "self_check": target.policy.summary,
        "fallbacks": [*dict.fromkeys(target.policy.fallbacks)],
        "int8": target.int8,
        "stage_graphs": pool.stage_graphs,
        "operators": [dict(zip(("operator", "form", "reason"), row, strict=True)) for row in chosen],
        "graphs": [asdict(grant) for grant in pool.grants],
    }


def paths_off(target: Target, pool: GraphPool) -> list[tuple[str, str]]:
    """Each operator and each function's graphs that lack a faster path, with the reason."""
    operators = [(each.operator, each.reason) for each in target.choices if not each.reason.startswith("timed faster")]
    graphs = [(graph_path(grant.name), grant.reason) for grant in pool.grants]
    return sorted({(path, reason) for path, reason in (*operators, *graphs) if reason})
