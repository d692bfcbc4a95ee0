"""A voice with random weights, made and exported by piper-tts's own training code, for what no trained one here has."""

import json
import warnings

import torch
from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP
from piper.train.vits.models import SynthesizerTrn

SPEAKERS = {"Ann": 0, "bob": 2, "1": 0}


class _Inference(torch.nn.Module):
    """Its members keep the names that they have in a released voice."""

    infer = SynthesizerTrn.infer

    def __init__(self, model):
        super().__init__()
        vars(self).update(vars(model))

    def forward(self, ids, lengths, scales, speaker):
        noise, length, noise_w = scales[0], scales[1], scales[2]
        return self.infer(ids, lengths, speaker, noise, length, noise_w)[0].unsqueeze(1)


def export_x_low(file, fold):
    """Three speakers, at the sizes of the quality x_low. Without `fold`, weight norm stays in the graph."""
    torch.manual_seed(0)
    sizes = {"inter_channels": 96, "hidden_channels": 96, "filter_channels": 384, "n_heads": 2, "n_layers": 6}
    vocoder = {
        "resblock": "2",
        "resblock_kernel_sizes": (3, 5, 7),
        "resblock_dilation_sizes": ((1, 2), (2, 6), (3, 12)),
    }
    ups = {"upsample_rates": (8, 8, 4), "upsample_initial_channel": 256, "upsample_kernel_sizes": (16, 16, 8)}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = SynthesizerTrn(
            256, 513, 32, kernel_size=3, p_dropout=0.1, n_speakers=3, gin_channels=512, **sizes, **vocoder, **ups
        ).eval()
        model.dec.remove_weight_norm()
        for name, parameter in model.named_parameters():  # training starts many at 0, where a fault would not show
            parameter += torch.randn_like(parameter) * (0.2 if name.startswith("dp.flows") else 0.01)
        model.dec.conv_post.weight *= 8  # as loud as speech
        inputs = torch.randint(256, (1, 50)), torch.tensor([50]), torch.tensor([0.667, 1.0, 0.8]), torch.tensor([0])
        torch.onnx.export(
            _Inference(model).eval(),
            inputs,
            file,
            dynamo=False,
            opset_version=15,
            do_constant_folding=fold,
            input_names=["input", "input_lengths", "scales", "sid"],
            output_names=["output"],
            dynamic_axes={"input": {0: "batch", 1: "phonemes"}, "input_lengths": {0: "batch"}},
        )
    settings = {
        "audio": {"sample_rate": 16000, "quality": "x_low"},
        "espeak": {"voice": "en-us"},
        "phoneme_id_map": DEFAULT_PHONEME_ID_MAP,
        "num_symbols": 256,
        "num_speakers": 3,
        "speaker_id_map": SPEAKERS,
    }
    file.with_name(f"{file.name}.json").write_text(json.dumps(settings))
    return file
