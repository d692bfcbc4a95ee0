"""The budget and the exact cost of a frame: the difference between runs of 160 and 60 frames, divided by 100."""

FRAMES = (60, 160)
KEYS = ("host_launches", "syncs", "device_kernels", "cpu_fallbacks")
# By model: the budget of device kernels, then the count at a batch of 1 and of 8. docs/performance.md quotes these.
KERNELS = {
    "customvoice": (760, 757.52, 757.52),
    "customvoice-1b7": (760, 758.52, 758.52),
    "voxcpm-0.5b": (580, 553.64, 553.64),
    "voxcpm-1.5": (850, 809.44, 842.62),
    "voxcpm2": (1150, 1071.24, 1110.12),
}
WITHOUT_TRITON = {
    "customvoice": 1508.24,
    "customvoice-1b7": 1509.24,
    "voxcpm-0.5b": 895.32,
    "voxcpm-1.5": 1321.8,
    "voxcpm2": 1753.0,
}
UNDER_TRAFFIC = {"host_launches": 5, "syncs": 0.3}  # the budget for a frame of every stream


def per_frame(short, long, frames=100):
    return {key: (long[key] - short[key]) / frames for key in KEYS}


def per_frame_from_chunks(four, eight, twelve):
    """The same from runs of 4, 8 and 12 frames. 160 frames are 12 more chunks than 60, and end with 8 frames, not 4."""
    return {key: (12 * (twelve[key] - four[key]) + eight[key] - four[key]) / 100 for key in KEYS}


def exact(name, batch=1, new_pages=0):
    """Runs of 60 and 160 frames differ by one new KV page, which takes one launch."""
    return dict(zip(KEYS, ((248 + new_pages) / 100, 0.12, KERNELS[name][1 + (batch > 1)], 0), strict=True))


def assert_within_budget(cost, name):
    assert all(cost[key] <= most for key, most in zip(KEYS, (4, 0.25, KERNELS[name][0], 0), strict=True)), cost
