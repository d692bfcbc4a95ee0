import pytest
import torch
import torch.nn.functional as F

from npu_tts.layers import folded_biases


@pytest.fixture
def draw():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 1e-3)])
def test_an_mlp_after_its_norm_needs_no_bias(draw, dtype, tolerance):
    x, gain, shift = 3 * draw(50, 256) + 2, 1 + 0.3 * draw(256), 0.3 * draw(256)
    up, up_bias, down, down_bias = draw(1024, 256) / 16, draw(1024), draw(256, 1024) / 32, draw(256)
    want = F.linear(F.gelu(F.linear(F.layer_norm(x, [256], gain, shift), up, up_bias)), down, down_bias)

    up, up_bias, down = folded_biases.through_gelu(up, up_bias, down, down_bias)
    up = folded_biases.after_norm(up, up_bias, gain, shift)

    def rounded(tensor):
        return tensor.to(dtype).double()

    hidden = rounded(rounded(F.layer_norm(x, [256]) + folded_biases.SHIFT) @ rounded(up).T)
    got = rounded(rounded(F.gelu(hidden)) @ rounded(down).T)
    assert (got - want).norm() <= tolerance * want.norm()


def test_the_bias_after_attention_moves_into_its_values_only_if_it_stays_exact_and_small(draw):
    values, out, bias = draw(64, 32) / 6, draw(32, 64) / 8, 0.1 * draw(32)
    assert torch.allclose(out @ folded_biases.into_values(values, out, bias), bias)
    for weakness in (1e-4, 0):
        weak = torch.cat([weakness * out[:1], out[1:]])
        assert folded_biases.into_values(values, weak, bias) is None
