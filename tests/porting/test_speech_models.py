"""transformers' SpeechT5, VITS and Bark on the CPU. `test_dry_run.py` runs these on transformers 5 too."""

import pytest
import torch

import npu_tts
from tests.porting import speech
from tests.porting.parts import assert_all_ran, assert_close, optimized_beside, swapped

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.heavy]


def own_code(report):
    return {change.path: change.fallbacks for change in report.changed if change.fallbacks}


def test_speecht5_keeps_its_relative_positions_and_gives_its_weights_when_asked():
    report, plain = optimized_beside(model := speech.speecht5())
    assert swapped(report) == {"attention", "layer_norm"}
    assert_close(speech.spectrogram(model), speech.spectrogram(plain))
    ((path, (why,)),) = own_code(report).items()
    assert path == "speecht5.encoder.wrapped_encoder.layers.0.attention" and "relative positions" in why
    assert sum(bool(change.forms) for change in report.changed) == len(report.changed) - 1 == 7
    ours, theirs = (speech.spectrogram(each, output_cross_attentions=True)[1] for each in (model, plain))
    assert_close(ours, theirs)
    report.undo()
    assert torch.equal(speech.spectrogram(model), speech.spectrogram(plain))


@pytest.mark.parametrize("window", [4, None])
def test_vits(window):
    model = speech.vits()
    for layer in model.text_encoder.encoder.layers:
        layer.attention.window_size = window
    report, plain = optimized_beside(model)
    assert swapped(report) == {"attention", "layer_norm", "weight_norm"}
    assert_close(speech.waveform(model), speech.waveform(plain), 1e-4)
    assert ["relative positions" in why for (why,) in own_code(report).values()] == [True] * (2 if window else 0)
    assert all(change.forms for change in report.changed if change.operator == "layer_norm")


def test_bark():
    report, plain = optimized_beside(model := speech.bark())
    assert swapped(report) == {"attention", "layer_norm"}
    assert_close(speech.bark_logits(model), speech.bark_logits(plain))
    assert_all_ran(report)
    left_padded = speech.PADDED.flip(1)
    assert_close(speech.bark_logits(model, mask=left_padded), speech.bark_logits(plain, mask=left_padded))
    ours, theirs = (each(speech.IDS, output_attentions=True).attentions[0] for each in (model, plain))
    assert type(ours) is torch.Tensor and torch.equal(ours, theirs)


def test_barks_fine_model_with_an_example():
    model, plain = speech.bark(fine=True), speech.bark(fine=True)
    report = npu_tts.optimize(model, (2, speech.IDS[..., None].expand(-1, -1, 8)))
    assert len(report.changed) == 4
    assert_close(speech.fine_logits(model), speech.fine_logits(plain))
    assert_all_ran(report)
