"""What the cost model makes of a call."""

import math
import random

import pytest

from npu_tts.costmodel import timing, work
from npu_tts.costmodel.constants import CLASSES
from npu_tts.costmodel.work import Operand, Work
from npu_tts.platform.chips import CHIPS, parse_chip

A2 = parse_chip("910B3")


def half(*shape, **more):
    return Operand(shape, "bfloat16", **more)


def kinds(name, *operands, chip="910B3"):
    return [kernel.kind for kernel in work.of_call(name, operands, parse_chip(chip))]


def matmul(rows, inputs, outputs):
    return work.of_kernel("MatMulV2", [half(rows, inputs), half(outputs, inputs), half(rows, outputs)])


def test_a_convolution_is_five_kernels_but_for_the_950():
    operands = half(1, 96, 400), half(96, 96, 7), half(96), half(1, 96, 394)
    assert kinds("aclnnConvolution", *operands) == ["elementwise", "layout", "weight_layout", "convolution", "layout"]
    assert kinds("aclnnConvolution", *operands, chip="950PR") == ["elementwise", "convolution"]


def test_other_hidden_kernels():
    x, weight, out = half(4, 64), half(64, 128, strides=(1, 64)), half(4, 128)
    assert kinds("aclnnMatmul", x, weight, out) == ["matmul"], "a transposed weight is read as it is"
    assert kinds("aclnnAddmm", half(128), x, weight, out) == ["elementwise", "matmul"], "the bias is cast"
    assert kinds("aclnnAdd", half(4, 64, strides=(128, 1)), x, x) == ["copy", "elementwise"]
    assert kinds("aclnnApplyTopKTopP", x, half(4), half(4), x) == ["sort", "reduction"]
    write = half(99, 64), Operand((4,), "int64"), x
    assert (kinds("aclnnInplaceIndexCopy", *write), kinds("aclnnInplaceIndexCopy", *write, chip="310P")) == (
        ["index"],
        ["ai_cpu"],
    )


def test_a_matmul_has_its_bytes_and_its_rows_in_blocks_of_16():
    assert matmul(3, 1024, 2048)[1:3] == (2 * (3 * 1024 + 2048 * 1024 + 3 * 2048), 2 * 16 * 1024 * 2048)


def test_paged_attention_reads_the_pages_of_its_table_and_not_the_whole_cache():
    def read(pages):
        cache = half(4096, 128, 1024)
        operands = half(2, 1, 2048), cache, cache, Operand((2, pages), "int32"), half(2, 1, 2048)
        return work.of_kernel("aclnnFusedInferAttentionScoreV3", operands).nbytes

    assert read(4) - read(2) == 2 * 2 * (2 * 128) * 1024 * 2


def test_any_name_with_any_shapes_has_a_time():
    names = "Matmul Addmm Convolution FusedInferAttentionScore Gather IndexPut ViewCopy TransData Cast Unheard".split()  # noqa: SIM905
    chance = random.Random(0)
    for _ in range(3000):
        shapes = [tuple(chance.choices((0, 1, 3, 64), k=chance.randint(0, 5))) for _ in range(chance.randint(0, 6))]
        operands = [Operand(shape, chance.choice(("bfloat16", "int32", "float32"))) for shape in shapes]
        chip = chance.choice(CHIPS)
        for kernel in work.of_call(chance.choice(names), operands, chip):
            low, mid, high = timing.kernel_time(kernel, chip)
            assert 0 < low < mid < high < math.inf


def test_a_chip_with_no_measurements_has_a_wider_range_and_less_bandwidth_is_slower():
    times = {name: timing.kernel_time(matmul(1, 4096, 4096), parse_chip(name)) for name in ("910B3", "910B4", "310P")}
    assert times["910B3"].mid < times["910B4"].mid < times["310P"].mid
    assert times["310P"].high / times["310P"].low > 3 * times["910B3"].high / times["910B3"].low


@pytest.mark.parametrize(("layers", "hits"), [(5, (1, 1, 0)), (14, (1, 0.5, 0)), (28, (0, 0, 0))])
def test_weights_stay_in_the_l2_cache_only_if_they_fit(layers, hits):
    cache, layer = timing.L2Cache(A2), matmul(1, 1024, 5120)  # 10 MiB of 192
    assert {cache.read(layer, address) for address in range(1, layers + 1)} == {timing.COLD}
    assert cache.read(layer, 1) == hits


def test_a_replay_has_a_gap_beside_a_mixed_kernel():
    plain, mixed = Work("norm"), Work("attention")
    assert timing.gap(plain, plain).mid < 0.1 < 1 < timing.gap(plain, mixed).mid == timing.gap(mixed, plain).mid


def test_each_class_names_its_source():
    assert all(len(kind.source) > 20 for kind in CLASSES.values())
