"""The budget of a frame: the difference between runs of 160 and 60 frames, over 100."""

BUDGET = {"host_launches": 4, "syncs": 0.25, "device_kernels": 1800, "cpu_fallbacks": 0}
FRAMES = (60, 160)
# What a frame costs now, by batch size. docs/performance.md quotes these.
EXACT = {
    1: {"host_launches": 2.6, "syncs": 0.12, "device_kernels": 1446.4, "cpu_fallbacks": 0},
    8: {"host_launches": 2.6, "syncs": 0.12, "device_kernels": 1544.4, "cpu_fallbacks": 0},
}


def per_frame(short, long):
    return {key: (long[key] - short[key]) / 100 for key in BUDGET}


def assert_within_budget(cost, batch):
    assert all(cost[key] <= BUDGET[key] for key in BUDGET), cost
    assert cost == EXACT[batch]
