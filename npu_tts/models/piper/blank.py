"""A voice of each quality with zeros for weights, so that `npu-tts estimate` needs no download.

The sizes are those of piper_train's defaults and its --quality flag. A test compares them with released voices.
"""

from pathlib import Path

import numpy as np

from npu_tts.errors import InputError
from npu_tts.models.piper.onnx_file import Contents
from npu_tts.models.piper.voice import Voice, require_extra
from npu_tts.models.random_weights import write_files

_SAMPLE_RATES = {"x_low": 16000, "low": 16000, "medium": 22050, "high": 22050}
_SPEAKER_WIDTH = 512
# HiFi-GAN: its first channels, its strides, and the dilations of each kernel size.
_SMALL = 256, (8, 8, 4), {3: (1, 2), 5: (2, 6), 7: (3, 12)}
_LARGE = 512, (8, 8, 2, 2), dict.fromkeys((3, 7, 11), (1, 3, 5))


def write_configs(name: str, folder: Path) -> None:
    """A voice's name ends in its quality. Its text is read as English, which takes about as long as any language."""
    require_extra()
    from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP

    quality = name.rpartition("-")[2]
    settings = {"espeak": {"voice": "en-us"}, "phoneme_id_map": DEFAULT_PHONEME_ID_MAP, "num_symbols": 256}
    audio = {"sample_rate": _SAMPLE_RATES.get(quality, 22050), "quality": quality}
    write_files(folder, {f"{name}.onnx.json": settings | {"audio": audio, "num_speakers": 1}})


class _Builder:
    def __init__(self, speakers: int) -> None:
        self.contents, self._speakers = Contents({}, {}, {}), speakers

    def tensor(self, name: str, *shape: int) -> None:
        self.contents.arrays[name] = np.zeros(shape, np.float32)

    def conv(self, name: str, outputs: int, inputs: int, taps: int = 1, dilation: int = 1, stride: int = 1) -> None:
        """With a stride it is transposed."""
        self.tensor(f"{name}.weight", *(outputs, inputs)[:: 1 if stride == 1 else -1], taps)
        self.tensor(f"{name}.bias", outputs)
        self.contents.dilations[name], self.contents.strides[name] = dilation, stride

    def condition(self, name: str, outputs: int) -> None:
        if self._speakers > 1:
            self.tensor("emb_g.weight", self._speakers, _SPEAKER_WIDTH)
            self.conv(name, outputs, _SPEAKER_WIDTH)

    def norms(self, prefix: str, layer: int, width: int) -> None:
        for name in (f"{prefix}_{n}.{layer}.{part}" for n in (1, 2) for part in ("gamma", "beta")):
            self.tensor(name, width)

    def encoder(self, symbols: int, width: int) -> None:
        self.tensor("enc_p.emb.weight", symbols, width)
        self.conv("enc_p.proj", 2 * width, width)
        for layer in range(6):
            for part in "qkvo":
                self.conv(f"enc_p.encoder.attn_layers.{layer}.conv_{part}", width, width)
            for part in "kv":
                self.tensor(f"enc_p.encoder.attn_layers.{layer}.emb_rel_{part}", 1, 9, width // 2)
            self.conv(f"enc_p.encoder.ffn_layers.{layer}.conv_1", 4 * width, width, 3)
            self.conv(f"enc_p.encoder.ffn_layers.{layer}.conv_2", width, 4 * width, 3)
            self.norms("enc_p.encoder.norm_layers", layer, width)

    def durations(self, width: int) -> None:
        for name in ("m", "logs"):
            self.tensor(f"dp.flows.0.{name}", 2, 1)
        self.condition("dp.cond", width)
        for prefix, inputs, outputs in (("dp", width, width), *((f"dp.flows.{n}", 1, 29) for n in (3, 5, 7))):
            self.conv(f"{prefix}.pre", width, inputs)
            self.conv(f"{prefix}.proj", outputs, width)
            for layer in range(3):
                self.conv(f"{prefix}.convs.convs_sep.{layer}", width, 1, 3, 3**layer)
                self.conv(f"{prefix}.convs.convs_1x1.{layer}", width, width)
                self.norms(f"{prefix}.convs.norms", layer, width)

    def flow(self, width: int) -> None:
        for prefix in (f"flow.flows.{n}" for n in (0, 2, 4, 6)):
            self.conv(f"{prefix}.pre", width, width // 2)
            self.conv(f"{prefix}.post", width // 2, width)
            self.condition(f"{prefix}.enc.cond_layer", 8 * width)
            for layer in range(4):
                self.conv(f"{prefix}.enc.in_layers.{layer}", 2 * width, width, 5)
                self.conv(f"{prefix}.enc.res_skip_layers.{layer}", width * (2 if layer < 3 else 1), width)

    def vocoder(self, width: int, large: bool) -> None:
        channels, strides, kernels = _LARGE if large else _SMALL
        self.conv("dec.conv_pre", channels, width, 7)
        self.condition("dec.cond", channels)
        for level, stride in enumerate(strides):
            self.conv(f"dec.ups.{level}", channels // 2, channels, 2 * stride, stride=stride)
            channels //= 2
            for block, (taps, dilations) in enumerate(kernels.items(), 3 * level):
                for layer, dilation in enumerate(dilations):
                    for name, spread in {"convs1": dilation, "convs2": 1}.items() if large else [("convs", dilation)]:
                        self.conv(f"dec.resblocks.{block}.{name}.{layer}", channels, channels, taps, spread)
        self.conv("dec.conv_post", 1, channels, 7)
        del self.contents.arrays["dec.conv_post.bias"]


def blank_voice(voice: Voice) -> Contents:
    if voice.quality not in _SAMPLE_RATES:
        raise InputError(
            f"{voice.file.stem} has the unknown quality {voice.quality!r}, so its sizes are not known. "
            f"Give its .onnx file, or a voice whose quality is one of: {', '.join(_SAMPLE_RATES)}."
        )
    build, width = _Builder(voice.settings.num_speakers), 96 if voice.quality == "x_low" else 192
    build.encoder(voice.settings.num_symbols, width)
    build.durations(width)
    build.flow(width)
    build.vocoder(width, large=voice.quality == "high")
    return build.contents
