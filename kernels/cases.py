"""The sizes at which each Triton kernel is checked."""

from collections.abc import Iterator

from npu_tts.platform.host import hide_unusable_torch_npu

hide_unusable_torch_npu()

from npu_tts import ops  # noqa: E402
from npu_tts.ops.contract import Call, Implementation, Operator, dtype_name  # noqa: E402

Sizes = dict[str, int]


def _heads(heads: int, kv_heads: int, head_dim: int, **rest: int) -> Sizes:
    return {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, **rest}


# The sizes of the released models. "largest" is the size within the contract that needs the most on-chip memory.
CASES: dict[str, dict[str, Sizes]] = {
    "split_qkv": {
        "Qwen talker": _heads(16, 8, 128, normed=True, cached=True),
        "Qwen codec": _heads(16, 16, 64, normed=False, cached=True),
        "VoxCPM 1.x": _heads(16, 2, 64, normed=False, cached=True),
        "VoxCPM2": _heads(16, 2, 128, normed=False, cached=True),
        "Spark-TTS": _heads(14, 2, 64, normed=False, cached=True),
        "largest": _heads(32, 32, 128, normed=True, cached=False),
    },
    "short_attention": {
        "Qwen predictor": _heads(16, 8, 128, normed=True, cached=True, positions=16),
        "VoxCPM 0.5B encoder": _heads(16, 2, 64, normed=False, cached=False, positions=3),
        "VoxCPM 0.5B DiT, 1.5 encoder": _heads(16, 2, 64, normed=False, cached=False, positions=5),
        "VoxCPM1.5 DiT": _heads(16, 2, 64, normed=False, cached=False, positions=9),
        "VoxCPM2 encoder": _heads(16, 2, 128, normed=False, cached=False, positions=5),
        "VoxCPM2 DiT": _heads(16, 2, 128, normed=False, cached=False, positions=11),
        "largest": _heads(32, 32, 128, normed=True, cached=False, positions=16),
    },
    "next_token": {
        "Qwen talker": {"vocabulary": 3072, "guarded": True},
        "Qwen predictor": {"vocabulary": 2048, "guarded": False},
        "largest": {"vocabulary": 4096, "guarded": True},
    },
    "repetition_aware": {"CosyVoice 3": {"vocabulary": 6761}, "largest": {"vocabulary": 8192}},
    "norm_swiglu": {"Qwen 0.6B": {"width": 1024, "ffn": 3072}, "VoxCPM2": {"width": 2048, "ffn": 6144}},
    "embedding_sum": {
        "Qwen 0.6B": {"groups": 16, "width": 1024},
        "Qwen 1.7B": {"groups": 16, "width": 2048},
        "Qwen codec": {"groups": 16, "width": 512},
    },
    "flow_step": {"VoxCPM 0.5B": {"size": 128}, "VoxCPM 1.5 and 2": {"size": 256}, "largest": {"size": 2048}},
    "snake": {"all": {}},
    "unfold": {
        "Piper flow": {"channels": 384, "width": 192},
        "Piper vocoder, last layers": {"channels": 32, "width": 32},
        "HiFT source": {"channels": 270, "width": 270},
        "largest": {"channels": 1024, "width": 1024},
    },
    "conv_input": {"Qwen codec": {"channels": 1536}, "VoxCPM2 VAE": {"channels": 32}, "largest": {"channels": 2048}},
    "depthwise_conv": {"VoxCPM2 VAE": {"channels": 32, "taps": 7}, "largest": {"channels": 2048, "taps": 7}},
    "gated_tanh": {"Piper flow": {"width": 192}, "largest": {"width": 1024}},
    "add_rms_norm": {"Qwen 0.6B": {"width": 1024}, "VoxCPM2": {"width": 2048}, "largest": {"width": 8192}},
    "swiglu": {"Qwen 0.6B": {"width": 6144}, "VoxCPM2": {"width": 12288}},
    "attention": {
        "Qwen talker": _heads(16, 8, 128, tokens=1, paged=True),
        "VoxCPM 1.x": _heads(16, 2, 64, tokens=1, paged=True),
    },
    "int8_linear": {"gate and up": {"inputs": 1024, "outputs": 6144}, "down": {"inputs": 4096, "outputs": 1024}},
}


OPERATORS = [value for value in vars(ops).values() if isinstance(value, Operator)]
TRITON_KERNELS = [(op, each) for op in OPERATORS for each in op.implementations if each.name == "triton"]


def cases(hardware: str, dtypes: list[str] | None = None) -> Iterator[tuple[Operator, Implementation, str, Call]]:
    """Yield each Triton implementation that supports `hardware`, at each of its sizes and dtypes."""
    for operator, implementation in TRITON_KERNELS:
        for dtype in implementation.dtypes.get(hardware, ()):
            if dtypes is None or dtype_name(dtype) in dtypes:
                for name, sizes in CASES[operator.name].items():
                    yield operator, implementation, name, Call(hardware=hardware, dtype=dtype, **sizes)
