"""Code of the kind that speech models hold. Each case takes a device, and must give there what it gives on the CPU."""

import copy
import io
import json
import pickle
import sys
import tempfile
import traceback

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._pytree import tree_map_only


def noise(device, *shape):
    return torch.randn(*shape).to(device)


def tokens(device, count=40):
    return torch.randint(0, 9, (count,)).to(device)


def nonzero(d):
    x = noise(d, 4, 5) > 0
    out = torch.empty(0, dtype=torch.long, device=d)
    return x.nonzero(), x.T.nonzero(as_tuple=True), torch.where(x), torch.nonzero(x, out=out), (x & ~x).nonzero()


def boolean_indexing(d):
    x = noise(d, 4, 5, 3)
    rows, columns = x[:, 0, 0] > 0, x[0, :, 0] > 0
    return x[x > 0], x[rows], x[:, columns], x[x[..., 0] > 0, 1], x[rows.cpu()], x[x > 9], x[rows, :, [1]]


def boolean_assignment(d):
    x, y, z = noise(d, 4, 5), noise(d, 4, 5), noise(d, 4, 5)
    mask = x > 0
    x[mask] = -1.0
    y[mask] = z[mask] * 2
    z[mask[:, 0]] += noise(d, 5)
    return x, y, z, x.index_put((mask,), y[mask], accumulate=True), x.masked_scatter(mask, z)


def masked_select(d):
    x = noise(d, 4, 5)
    return x.masked_select(x > 0), x.masked_select(x[0] > 0)


def unique(d):
    x, more = tokens(d), {"return_inverse": True, "return_counts": True}
    return x.unique(**more), x.unique_consecutive(**more), (x % 2).view(-1, 2).unique(dim=0, **more), x.bincount()


def repeat_interleave(d):
    x, durations = noise(d, 40, 3), tokens(d)
    whole = x.repeat_interleave(durations, 0, output_size=int(durations.sum()))
    return x.repeat_interleave(durations, 0), whole, torch.repeat_interleave(durations), x.repeat_interleave(2, 1)


def isin(d):
    x, many = torch.arange(3000, device=d), torch.arange(100, 2000, 3, device=d)
    return torch.isin(x, many), torch.isin(x, many[:2]), torch.isin(tokens(d), many - 100, invert=True)


def comparisons(d):
    x = noise(d, 5)
    return torch.equal(x, x + 0), torch.equal(x, x + 1), torch.allclose(x, x + 1e-9), torch.allclose(x, x + 1)


def one_hot(d):
    return F.one_hot(tokens(d), 12), F.one_hot(tokens(d))


def seeded_draws(d):
    x = torch.empty(6, device=d)
    shapes = torch.randn(3, device=d), torch.randn_like(x), torch.randint(9, (4,), device=d), torch.rand(2, device=d)
    return shapes, x.exponential_(), torch.randperm(7, device=d), torch.normal(x, x + 1), torch.bernoulli(x.sigmoid())


def multinomial(d):
    probabilities, generator = noise(d, 3, 50).softmax(-1), torch.Generator(d).manual_seed(5)
    own = [probabilities.multinomial(2, generator=generator) for _ in range(3)]
    return own, probabilities.multinomial(1), torch.distributions.Categorical(probabilities).sample()


def generator_state(d):
    generator = torch.Generator(d).manual_seed(3)
    draws = [torch.rand(3, device=d, generator=generator)]
    state = generator.get_state()
    draws += [torch.rand(3, device=d, generator=generator) for _ in range(2)]
    draws.append(torch.rand(3, device=d, generator=generator.set_state(state)))
    return draws, torch.rand(3, device=d, generator=generator.manual_seed(3))


def seeding_the_device_alone(d):
    seed, draws = torch.manual_seed if d == "cpu" else torch.npu.manual_seed, []
    for number in (7, 7, 8):
        seed(number)
        draws += [torch.rand(3, device=d), torch.rand(3, device=d)]
    return draws


def forked_generators(d):
    draws = [torch.rand(3, device=d)]
    with torch.random.fork_rng(devices=[] if d == "cpu" else [0], device_type=d):
        draws.append(torch.rand(3, device=d))
    return draws, torch.rand(3, device=d)


def dropout_that_stays_on(d):
    kept = F.dropout(torch.ones(4000, device=d), 0.5, training=True)
    return kept.unique(), abs(kept.mean().item() - 1) < 0.1


def autocast(d):
    layer, x = nn.Linear(16, 16).to(d), noise(d, 3, 16)
    with torch.autocast(d, dtype=torch.bfloat16):
        return layer(x), x @ x.T


def recurrent(d):
    x, kinds = noise(d, 2, 6, 16), (nn.LSTM, nn.GRU, nn.RNN)
    layers = [kind(16, 16, 2, batch_first=True, bidirectional=True).to(d).eval() for kind in kinds]
    cells = [kind(16, 16).to(d)(x[:, 0]) for kind in (nn.LSTMCell, nn.GRUCell)]
    return [layer(x) for layer in layers], cells, nn.LSTM(16, 16).to(d)(x), nn.GRU(16, 16).to(d)(x)


def recurrent_with_autograd_on(d):
    with torch.inference_mode(False), torch.enable_grad():
        results = recurrent(d)
        assert results[2][0].requires_grad
        return tree_map_only(torch.Tensor, torch.Tensor.detach, results)


def packed_sequences(d):
    packed = nn.utils.rnn.pack_padded_sequence(noise(d, 2, 6, 16), [4, 6], batch_first=True, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(nn.LSTM(16, 16, bidirectional=True).to(d)(packed)[0])


def spectra(d):
    wave, results = noise(d, 2, 4000), []
    for size, hop in ((16, 4), (400, 160), (1024, 256)):
        window = torch.hann_window(size, device=d)
        spectrum = torch.stft(wave, size, hop, window=window, return_complex=True)
        rebuilt = torch.polar(torch.view_as_real(spectrum).norm(dim=-1), spectrum.angle())
        results += [torch.view_as_real(spectrum), torch.istft(rebuilt, size, hop, window=window)]
    return results


def complex_numbers(d):
    z = torch.complex(noise(d, 3, 8), noise(d, 3, 8))
    pairs = torch.view_as_complex(noise(d, 3, 8, 2))
    return z * pairs.conj(), z.conj().imag + 1, torch.exp(1j * z.real), torch.fft.irfft(z), torch.fft.ifft(z.real)


def complex_magnitude(d):
    return torch.view_as_complex(noise(d, 3, 8, 2)).abs()


def weight_norm(d):
    old = nn.utils.weight_norm(nn.Conv1d(4, 6, 3, dilation=2)).to(d)
    new = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(6, 2, 4, 2)).to(d)
    x = noise(d, 1, 4, 20)
    return new(old(x)), nn.utils.remove_weight_norm(old)(x)


def attention(d):
    (q, k, v), attend = noise(d, 3, 2, 4, 6, 16), F.scaled_dot_product_attention
    visible = torch.ones(6, 6, dtype=torch.bool, device=d).tril()
    padded = visible & (torch.arange(6, device=d) > 1)  # as with padding on the left, some rows see nothing
    masked = [attend(q, k, v, mask) for mask in (None, visible, visible[-2:-1], noise(d, 6, 6))]
    grouped = attend(q, k[:, :2], v[:, :2], enable_gqa=True, scale=0.1)
    return masked, grouped, attend(q, k, v, is_causal=True), attend(q, k, v, padded)


def attention_with_autograd_on(d):
    with torch.inference_mode(False), torch.enable_grad():
        q, k, v = noise(d, 3, 2, 4, 6, 16).requires_grad_()
        padded = torch.ones(6, 6, dtype=torch.bool, device=d).tril() & (torch.arange(6, device=d) > 1)
        return F.scaled_dot_product_attention(q, k, v, padded).detach()


def compiled(d):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(d)
    return torch.compile(model, backend="eager", fullgraph=True)(noise(d, 3, 4))


def transformer_layers(d):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 2, None, False)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2], device=d)
    return encoder.to(d).eval()(noise(d, 2, 5, 32), src_key_padding_mask=padding)[:, :3]


def norms_pools_and_resampling(d):
    x = noise(d, 2, 4, 12)
    layers = nn.BatchNorm1d(4), nn.InstanceNorm1d(4), nn.GroupNorm(2, 4), nn.MaxPool1d(2), nn.LogSigmoid(), nn.Mish()
    resampled = [F.interpolate(x, scale_factor=2.5, mode=mode) for mode in ("nearest", "linear")]
    return [layer.to(d).eval()(x) for layer in layers], resampled, F.pad(x, (3, 3), "reflect")


def linear_algebra(d):
    """torch-npu checks these on the host, after kernels that the stand-in does not run."""
    x = noise(d, 4, 4) + 4 * torch.eye(4, device=d)
    return torch.linalg.inv(x.T), torch.linalg.solve(x, x[0]), torch.linalg.pinv(x), x.logdet()


def saving_and_loading(d):
    layer, file = nn.Linear(4, 3).to(d), io.BytesIO()
    torch.save({"strided": layer.weight.T[::2], **layer.state_dict()}, file)
    loaded = [torch.load(io.BytesIO(file.getvalue()), map_location=place) for place in (None, "cpu", d)]
    with tempfile.NamedTemporaryFile() as other:
        save_file(layer.state_dict(), other.name)
        loaded.append(load_file(other.name, device=d))
    return loaded, copy.deepcopy(layer)(noise(d, 4)), pickle.loads(pickle.dumps(layer.weight.data * 2))


def to_python_and_back(d):
    x = noise(d, 3, 4).T
    printed = str(x).partition("]]")[0]
    made = torch.tensor([x[0, 1], x[1, 1]], device=d), torch.as_tensor(np.arange(3), dtype=torch.half, device=d)
    return (
        printed == str(x.cpu()).partition("]]")[0],
        x.tolist(),
        x.cpu().numpy(),
        made,
        x.new_tensor([1, 2]),
        x[[2, 0]],
    )


@torch.jit.script
def gate(a, b):
    return torch.tanh(a + b) * torch.sigmoid(a - b)


def scripted_and_traced(d):
    x, layer = noise(d, 3, 4), nn.Linear(4, 4).to(d)
    return [gate(x, x * n) for n in range(4)], torch.jit.script(layer)(x), torch.jit.trace(layer, x)(x * 2)


def gradients(d):
    with torch.inference_mode(False), torch.enable_grad():
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GELU(), nn.Linear(6, 2)).to(d)
        model(noise(d, 1, 2, 8)).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]


def outcome(case):
    """None, or what went wrong. torch-npu takes other routes where autograd is off altogether."""
    try:
        for mode in (torch.no_grad, torch.inference_mode):
            results = []
            for device in ("cpu", "npu"):
                torch.manual_seed(0)
                with mode():
                    results.append(tree_map_only(torch.Tensor, torch.Tensor.cpu, case(device)))
            tolerance = 1e-2 if case is autocast else 1e-4
            torch.testing.assert_close(results[1], results[0], atol=tolerance, rtol=tolerance)
    except Exception:
        return f"{mode.__name__}: {traceback.format_exc()}"


if __name__ == "__main__":
    print(json.dumps({name: outcome(globals()[name]) for name in sys.argv[1:]}))
