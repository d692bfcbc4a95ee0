"""The start-up report: what runs fused, what runs as a graph, and why anything does not."""

from collections import defaultdict

from npu_tts.graph import Buckets, GraphPool
from npu_tts.ops import Target
from npu_tts.ops.contract import dtype_name


def describe(title: str, target: Target, pool: GraphPool, buckets: Buckets) -> str:
    sites = defaultdict(list)
    for choice in target.choices:
        sites[choice.operator, choice.form, choice.reason].append(choice.site)
    operators = [operator for operator, _, _ in sites]

    lines = [
        f"{title} on {target.device} ({target.hardware}), {dtype_name(target.dtype)}, "
        f"{buckets.slots} x {buckets.capacity} positions"
    ]
    for (operator, form, reason), where in sorted(sites.items()):
        scope = f" in {', '.join(where)}" if operators.count(operator) > 1 else ""
        lines.append(f"  {operator:<18}{form}{scope}{f': {reason}' if reason else ''}")
    for grant in pool.grants:
        outcome = f"eager: {grant.reason}" if grant.reason else f"{grant.graphs} graph{'s' * (grant.graphs > 1)}"
        lines.append(f"  {grant.name:<18}{outcome}")
    return "\n".join(lines)
