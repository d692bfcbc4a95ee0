"""What a frame may cost, and does: the difference between runs of 160 and 60 frames, over 100."""

FRAMES = (60, 160)
KEYS = ("host_launches", "syncs", "device_kernels", "cpu_fallbacks")
# By model: the budget of device kernels, then the count at a batch of 1 and of 8. docs/performance.md quotes these.
KERNELS = {
    "customvoice": (1800, 1446.4, 1544.4),
    "customvoice-1b7": (1800, 1447.4, 1545.4),
    "voxcpm-0.5b": (1150, 899.16, 929.28),
    "voxcpm-1.5": (1750, 1325.28, 1357.4),
    "voxcpm2": (2350, 1756.12, 1792.24),
}


def per_frame(short, long):
    return {key: (long[key] - short[key]) / 100 for key in KEYS}


def exact(name, batch=1):
    return dict(zip(KEYS, (2.6, 0.12, KERNELS[name][1 + (batch > 1)], 0), strict=True))


def assert_within_budget(cost, name):
    assert all(cost[key] <= most for key, most in zip(KEYS, (4, 0.25, KERNELS[name][0], 0), strict=True)), cost
