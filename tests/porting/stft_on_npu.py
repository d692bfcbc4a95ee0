"""The real STFT on the real torch-npu. `test_dry_run.py` runs these under the dry run, for each chip."""

import pytest
import torch

import npu_tts
from npu_tts.dryrun import counting
from npu_tts.layers.stft import Stft
from tests.porting.parts import assert_all_ran, assert_close, optimized_beside, sample
from tests.porting.spelled import Vocoder

pytestmark = pytest.mark.usefixtures("no_grad")
WAVE = sample(2, 200)


def test_the_layer_in_a_graph():
    window = torch.hann_window(12)
    layer = Stft(16, 4, 12, window).npu()
    graphed = npu_tts.Graphed(lambda x: layer.inverse(layer(x).flip(-1), 200), [(torch.zeros_like(WAVE).npu(),)])
    spectrum = torch.stft(WAVE, 16, 4, 12, window, return_complex=True)
    want = torch.istft(torch.complex(spectrum.imag, spectrum.real), 16, 4, 12, window, length=200)
    assert_close(graphed(WAVE.npu()), want)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("buffer", [True, False])
def test_a_model_no_longer_waits_and_can_be_captured(buffer, mode):
    report, plain = optimized_beside(model := Vocoder(buffer, normalized=buffer).npu())
    plain, wave = plain.cpu(), WAVE.npu()
    with mode():
        assert_close(model(wave), plain(WAVE))
        with counting() as counts:
            model(wave)
        assert (counts["syncs"], counts["aclStft"], counts["host_launches"]) == (0, 0, 18 if buffer else 20)
        assert_close(npu_tts.Graphed(model, [(wave,)])(wave / 2), plain(WAVE / 2))
    for each in (model, plain):
        each.window.add_(0.5)
    assert_close(model(wave), plain(WAVE))
    assert_all_ran(report)


def test_a_window_that_is_changed_after_its_upload():
    class Doubling(Vocoder):
        def synthesise(self, x):
            window = self.window.clone().to(x.device)
            return torch.istft(torch.complex(x, x), 16, window=window.mul_(2))

    report, plain = optimized_beside(model := Doubling(buffer=False))
    for _ in range(2):
        assert_close(model(WAVE.npu()), plain(WAVE))
    assert_all_ran(report)


def test_torch_does_what_the_layer_does_not_and_raises_its_own_errors():
    spectrum = sample(2, 16, 9)
    report, plain = optimized_beside(model := Vocoder(buffer=False, onesided=False))
    assert_close(model.synthesise(spectrum.npu()), plain.synthesise(spectrum))
    assert "two-sided" in str(report)
    model.options = {"center": False}
    with pytest.raises(RuntimeError, match="window overlap add"):
        model.synthesise(spectrum[:, :9].npu())


def test_an_example_confirms_both_directions():
    report = npu_tts.optimize(Vocoder(buffer=False), WAVE.npu())
    assert len(report.changed) == 2
    assert_all_ran(report)
