"""The real STFT and its inverse, against torch's. `tests/porting/on_npu.py` captures them on each chip."""

import random
import warnings

import pytest
import torch

from npu_tts import InputError
from npu_tts.layers.stft import Stft


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def settings(seed):
    draw = random.Random(seed)
    n_fft = draw.choice([4, 15, 16, 20, 64])
    width = draw.choice([n_fft, n_fft - 1, n_fft // 2])
    window = draw.choice([None, torch.hann_window(width), torch.hamming_window(width), 1 + noise(width).abs()])
    options = {"hop_length": draw.choice([None, 1, width, draw.randint(1, width)]), "win_length": width}
    return draw, n_fft, options | {"window": window, "center": draw.random() < 0.7, "normalized": draw.random() < 0.3}


def both(ours, theirs, tolerance):
    """Whether both gave a result. If torch refuses the call, so must we."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            want = theirs()
        except (RuntimeError, IndexError):
            with pytest.raises(InputError):
                ours()
            return False
    got = ours()
    assert got.shape == want.shape and (got - want).norm() <= tolerance * want.norm()
    return True


def forward_case(seed):
    draw, n_fft, options = settings(seed)
    options["pad_mode"] = draw.choice(["reflect", "constant", "replicate", "circular"])
    wave = noise(*draw.choice([(), (1,), (3,)]), draw.choice([n_fft // 2, n_fft // 2 + 1, n_fft, 150]))
    layer = Stft(n_fft, **options)
    return both(
        lambda: layer(wave), lambda: torch.view_as_real(torch.stft(wave, n_fft, **options, return_complex=True)), 1e-6
    )


def inverse_case(seed):
    draw, n_fft, options = settings(seed)
    spectrum = noise(*draw.choice([(), (1,), (3,)]), n_fft // 2 + 1, draw.choice([1, 2, 5, 70]), 2)
    layer, length = Stft(n_fft, **options), draw.choice([None, None, 1, n_fft, 100, 5000])
    complex_spectrum = torch.view_as_complex(spectrum)
    return both(
        lambda: layer.inverse(spectrum, length),
        lambda: torch.istft(complex_spectrum, n_fft, **options, length=length),
        1e-4,  # torch's float32 FFT is divided by envelopes that are nearly zero
    )


@pytest.mark.parametrize("case", [forward_case, inverse_case])
def test_it_gives_and_refuses_what_torch_does(case):
    assert 150 < sum(map(case, range(400))) < 390


def test_a_round_trip_at_the_size_of_a_vocoder_adds_nothing_to_a_state_dict():
    layer, wave = Stft(1024, 256, window=torch.hann_window(1024)), noise(2, 5000)
    torch.testing.assert_close(layer.inverse(layer(wave), 5000), wave, rtol=0, atol=1e-5)
    assert not layer.state_dict()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Stft(16, 0), "hop_length=0"),
        (lambda: Stft(16, 4, 17), "win_length=17"),
        (lambda: Stft(8192), "n_fft <= 4096"),
        (lambda: Stft(16, window=torch.ones(8)), "16 real values"),
        (lambda: Stft(16)(torch.ones(1, 1, 64)), r"not \(1, 1, 64\)"),
        (lambda: Stft(16)(torch.ones(8)), "at least 9 samples"),
        (lambda: Stft(16).inverse(torch.ones(9, 2, 2, dtype=torch.complex64)), "complex64"),
        (lambda: Stft(16).inverse(torch.ones(8, 5, 2)), "9, frames, 2"),
        (lambda: Stft(16, 4, 16, torch.hann_window(16), center=False).inverse(torch.ones(9, 5, 2)), "no inverse"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(InputError, match=words):
        call()
