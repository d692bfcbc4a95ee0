"""The constants of the cost model, each with its source. `kernels/fit_cost_model.py` refits the classes.

A kernel takes fixed + ramp x (1 for a large kernel, 0 for a tiny one) + per_mb x MB + per_gflop x GFLOP + per_round x
rounds of items, in microseconds on a 910B3. `timing.terms` scales these to the other chips.
"""

from dataclasses import dataclass
from typing import Literal

from npu_tts.costmodel.ranges import Range
from npu_tts.platform.chips import parse_chip

REFERENCE = parse_chip("910B3").speed

# The factors from the middle of a range to its ends.
FITTED = (0.7, 1.5)  # two independent sets of measurements were 40% faster and 40% slower than the fit
THIN = (0.5, 2.0)  # fitted to shapes that are unlike a speech model's, or to very few
GUESSED = (0.4, 3.0)

MSOPMODELING = "msopmodeling 1.0.9: kernels of DeepSeek models, on 910B4-1 and A3"
CANN_BENCH = "hicann/cann-bench at 462c88f, tasks/metadata/910b2.json: single calls on a 910B2"
MSINSIGHT = "Ascend/msinsight at 4e16fca, test/data/pytorch/text: AlexNet on an A2"
LAYOUTS = f"{MSINSIGHT}; {CANN_BENCH}"
TRITON = "Azhu-c/zxavllm at 7b4834b, kernel_details.csv: vllm-ascend's split-and-RoPE takes 11.5 us in a replay"
CYCLES = "the compiler's output for our kernel, with msopmodeling's table of cycles. Nothing was measured"


@dataclass(frozen=True)
class KernelClass:
    costs: tuple[float, float, float, float, float]  # fixed, ramp, per_mb, per_gflop, per_round. A 0 is not fitted
    spread: tuple[float, float]
    source: str
    unit: Literal["cube", "vector", "host"] = "vector"  # what limits it. "host" is the same on every chip
    mixed: bool = False  # it uses cube and vector cores together, and a replay leaves a gap on both sides of it


CLASSES = {
    "matmul": KernelClass((6.78, 0, 1.04, 2.67, 0), FITTED, MSOPMODELING, "cube"),
    "norm": KernelClass((4.7, 0.567, 1.19, 0, 0), FITTED, MSOPMODELING),
    "elementwise": KernelClass((1.43, 4.87, 0.689, 0, 0), FITTED, MSOPMODELING),
    "swiglu": KernelClass((3.25, 3.98, 0.923, 0, 0), FITTED, MSOPMODELING),
    "copy": KernelClass((3.41, 7.58, 0.26, 0, 0), FITTED, MSOPMODELING),
    "index": KernelClass((8.73, 0, 0.412, 0, 0), FITTED, MSOPMODELING),
    "element_index": KernelClass((8.89, 63.2, 73.8, 0, 0), THIN, MSOPMODELING),
    "reduction": KernelClass((11, 11, 0.809, 0, 0), FITTED, f"{MSOPMODELING}; {CANN_BENCH}"),
    "attention": KernelClass((31.8, 0, 0.693, 5.82, 1.61), FITTED, CANN_BENCH, "cube", mixed=True),
    "int8_matmul": KernelClass((20.6, 0, 0.709, 6.81, 0), FITTED, CANN_BENCH, "cube", mixed=True),
    "sort": KernelClass((15, 0, 20, 0, 0), THIN, CANN_BENCH),  # read off eight rows, which are too few to fit
    "convolution": KernelClass((0.001, 0, 1.21, 4.57, 0), THIN, LAYOUTS, "cube"),
    "layout": KernelClass((6.1, 5.4, 0.406, 0, 0), THIN, LAYOUTS),
    "weight_layout": KernelClass((4.25, 0, 5.95, 0, 0), THIN, LAYOUTS),
    "depthwise_layout": KernelClass((19.5, 159, 0, 0, 0), THIN, LAYOUTS),  # three kernels
    "triton": KernelClass((9.5, 0, 1, 0, 2), THIN, TRITON),
    "triton_matmul": KernelClass(
        (9.5, 0, 1.04, 2.67, 2), THIN, "the fixed costs of triton, and the rates of matmul", "cube", mixed=True
    ),
    "triton_attention": KernelClass((7, 0, 0, 3200, 2), THIN, CYCLES),
    "triton_sampling": KernelClass((7, 0, 0, 0, 8.5), THIN, CYCLES),
    "ai_cpu": KernelClass((60, 0, 500, 0, 0), GUESSED, f"{MSOPMODELING}: one scatter of int64", "host"),
    "transfer": KernelClass((10, 0, 50, 0, 0), THIN, "a guess: 20 GB/s, of the 32 that PCIe 4.0 x16 has", "host"),
}

# msopmodeling 1.0.9: the waits before 6,313 kernels in replays.
GAP, MIXED_GAP = Range(0, 0.02, 0.3), Range(0.8, 1.15, 1.5)
# On a 910B1, a replay and a wait for it took 39 to 51 us more than the kernels. We give each of the two a half.
REPLAY_START = WAIT = Range(10, 22, 45)
L2_SPEEDUP = 3.4  # hicann/runtime, platform_config/*.ini
NZ_FACTOR = 0.99  # vllm-ascend, pull request 2474
STATIC_FACTOR = 0.95  # static kernels: vllm-ascend, pull request 4700
SUPER_FACTOR = 0.98  # super kernels, on top of static ones: vllm-ascend, pull requests 15059 and 16885

# The host's time for one launch inside CANN. Ascend/msinsight at 4e16fca, api_statistic.csv: 7 to 20 us.
CANN_LAUNCH = Range(5, 12, 25)
# The same with Python and torch-npu. vLLM-Omni, pull request 7275: an eager DiT of 570 launches takes 18.83 ms.
EAGER_LAUNCH = Range(12, 25, 50)
