"""The budget and the exact cost of a frame: the difference between runs of 160 and 60 frames, divided by 100."""

FRAMES = (60, 160)
KEYS = ("host_launches", "syncs", "device_kernels", "cpu_fallbacks")
# By model: the budget of device kernels, then the count at a batch of 1 and of 8. docs/performance.md quotes these.
KERNELS = {
    "customvoice": (1100, 969.8, 969.8),
    "customvoice-1b7": (1100, 970.8, 970.8),
    "voxcpm-0.5b": (800, 697.72, 697.84),
    "voxcpm-1.5": (1200, 1039.32, 1101.12),
    "voxcpm2": (1600, 1391.64, 1467.12),
}
WITHOUT_TRITON = {
    "customvoice": 1444.4,
    "customvoice-1b7": 1445.4,
    "voxcpm-0.5b": 890.16,
    "voxcpm-1.5": 1316.28,
    "voxcpm2": 1747.12,
}


def per_frame(short, long):
    return {key: (long[key] - short[key]) / 100 for key in KEYS}


def per_frame_from_chunks(four, eight, twelve):
    """The same from runs of 4, 8 and 12 frames. 160 frames are 12 more chunks than 60, and end with 8 frames, not 4."""
    return {key: (12 * (twelve[key] - four[key]) + eight[key] - four[key]) / 100 for key in KEYS}


def exact(name, batch=1):
    return dict(zip(KEYS, (2.6, 0.12, KERNELS[name][1 + (batch > 1)], 0), strict=True))


def assert_within_budget(cost, name):
    assert all(cost[key] <= most for key, most in zip(KEYS, (4, 0.25, KERNELS[name][0], 0), strict=True)), cost
