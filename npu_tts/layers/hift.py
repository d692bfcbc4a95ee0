"""HiFT, streamed: HiFi-GAN with a harmonic source and an inverse STFT. Its audio equals that of the whole mel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.harmonic_source import HarmonicSource, SourceShape
from npu_tts.layers.linear import Linear
from npu_tts.layers.lookahead import Late, Moment
from npu_tts.layers.matmul_convs import MatmulTimeline, reach
from npu_tts.layers.streaming import History, StreamState, after_repeats, chain
from npu_tts.ops.stft import inverse_basis

SITE = "vocoder"
PITCH_LAYERS = tuple(f"f0_predictor.condnet.{number}" for number in range(0, 10, 2))
_LAST_SLOPE, _LOUDEST = 0.01, 100.0


@dataclass(frozen=True)
class HiftShape:
    source: SourceShape
    rates: tuple[int, ...]
    dilations: tuple[tuple[int, ...], ...]  # of each of the parallel residual blocks
    source_dilations: tuple[tuple[int, ...], ...]  # of the source's block at each rate
    slope: float
    limit: float


class Hift:
    """`layer` gives a layer's plain weight and bias by name, and `alpha` a Snake's parameter.

    The audio is `lookahead` frames late, which is a `multiple` of frames. No speech has more than `frames`.
    """

    def __init__(
        self,
        state: StreamState,
        shape: HiftShape,
        layer: Callable[[str], tuple[Tensor, Tensor]],
        alpha: Callable[[str], Tensor],
        frames: int,
        multiple: int = 1,
    ) -> None:
        self.state, self._shape, self._layer, self._alpha = state, shape, layer, alpha
        target, source = state.target, shape.source
        self.sample_rate, self.frame_samples, self._causal = source.sample_rate, source.frame_samples, source.causal
        self._timeline = timeline = MatmulTimeline(state, SITE)

        self._pitch_layers = [self._conv(name, looks_ahead=name == PITCH_LAYERS[0]) for name in PITCH_LAYERS]
        weight, bias = layer("f0_predictor.classifier")
        self._pitch, self._pitch_delay = Linear(target, SITE, weight, bias=bias), timeline.delay
        self._source = HarmonicSource(state, source, *layer("m_source.l_linear"), frames)
        self._offsets = target.put(torch.arange(frames) - 2 - self._pitch_delay)

        timeline.delay = 0
        self._first = self._conv("conv_pre", looks_ahead=True)
        self._stages = [self._stage(number) for number in range(len(shape.rates))]
        # `fork` sums its blocks. Leaky ReLU commutes with a scale, so the next weight is divided to get their mean.
        self._last = self._conv("conv_post", 1 / len(shape.dilations), slope=_LAST_SLOPE)

        window, self._overlap = torch.hann_window(source.n_fft, dtype=torch.float32), source.n_fft // source.hop - 1
        self._istft = target.choose(ops.ISTFT, SITE)
        self._basis, self._squares = target.put(inverse_basis(window)), target.put(window[:, None] ** 2)
        self._spectra = History(state, 1, self._overlap * (source.n_fft + 3))
        self._spectrum_delay = timeline.delay
        timeline.early, timeline.delay = False, timeline.delay + source.n_fft // source.hop // 2 - 1
        self._close = timeline.close(source.hop, multiple)
        self.lookahead = timeline.lookahead

    def __call__(
        self, slots: Tensor, starts: Tensor, mel: Tensor, sounding: Tensor, watch: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """mel (batch, n, channels) to audio (batch, n, frame_samples). sounding (batch, n) is 1 within the speech.

        `starts` is each row's first frame, counted from the start of its speech. `watch` may replace the pitch.
        """

        def layers(x: Tensor, now: Moment) -> Tensor:
            spectra, x = self._source_spectra(x, starts, now, watch), self._first(x, now)
            for stage in self._stages:
                x = stage(x, spectra, now)
            return self._close(self._wave(self._last(x, now), now), now)

        audio = self._timeline.run(layers, mel, self._timeline.moment(slots, sounding))
        return audio.clamp(-self._shape.limit, self._shape.limit).view(*sounding.shape, -1)

    def _source_spectra(self, x: Tensor, starts: Tensor, now: Moment, watch: Callable[[Tensor], Tensor]) -> Tensor:
        for layer in self._pitch_layers:
            x = F.elu(layer(x, now))
        pitch, delay = watch(self._pitch(x)[:, :, 0].abs()), self._pitch_delay
        frames = (starts[:, None] + self._offsets[: x.shape[1] + 2]).clamp(min=0)
        spectra, rate = self._source(now.slots, pitch, now.mask(1, delay)[:, 0], frames), math.prod(self._shape.rates)
        return spectra * now.mask(rate, (delay + 1) * rate, early=True).mT

    def _wave(self, x: Tensor, now: Moment) -> Tensor:
        """The mask goes through the inverse transform too, which gives the windows' envelope also at both ends."""
        (size, angle), hop = x.chunk(2, 2), self._shape.source.hop
        mask = now.mask(self._timeline.rate, self._spectrum_delay, early=True).mT
        size, angle = size.exp().clamp_(max=_LOUDEST) * mask, angle.sin()
        new = torch.cat([size * angle.cos(), size * angle.sin(), mask], 2)
        frames = self._spectra(new.view(len(x), 1, -1), now.slots).view(len(x), -1, new.shape[2])
        wave, envelope = (
            self._istft(part.contiguous(), basis, hop)[:, self._overlap * hop : frames.shape[1] * hop]
            for part, basis in ((frames[:, :, :-1], self._basis), (frames[:, :, -1:], self._squares))
        )
        return (wave / envelope.clamp(min=1e-6)).view(len(x), -1, hop)

    def _conv(self, name: str, scale: float = 1.0, looks_ahead: bool = False, slope: float = 1.0) -> Late:
        """In a causal HiFT, a convolution that `looks_ahead` reads only later frames."""
        weight, bias = self._layer(name)
        ahead = (weight.shape[2] - 1) * looks_ahead if self._causal else None
        return self._timeline.conv(weight * scale, bias, slope=slope, ahead=ahead)

    def _stage(self, number: int) -> Callable[[Tensor, Tensor, Moment], Tensor]:
        """Upsamples the signal, adds the source at the new rate, and runs the residual blocks."""
        shape, timeline, blocks = self._shape, self._timeline, len(self._shape.dilations)
        (weight, bias), stride = self._layer(f"ups.{number}"), shape.rates[number]
        weight = (after_repeats(weight, stride) if self._causal else weight) / (blocks if number else 1)
        main = [timeline.upsample(weight, bias, stride, shape.slope, self._causal)]
        if number + 1 == len(shape.rates):
            main.append(timeline.reflect(len(bias)))
        main_delay, early = timeline.delay, timeline.early

        timeline.early, timeline.delay = True, (self._pitch_delay + 1) * timeline.rate
        source = [self._downsample(number)]
        timeline.early = early
        source.append(self._block(f"source_resblocks.{number}", shape.source_dilations[number]))
        latest = max(main_delay, timeline.delay)
        source.append(timeline.wait(len(bias), latest - timeline.delay))
        timeline.delay = main_delay
        main.append(timeline.wait(len(bias), latest - main_delay))

        names = (f"resblocks.{number * blocks + each}" for each in range(blocks))
        mixed = timeline.fork(len(bias), *map(partial(partial, self._block), names, shape.dilations))
        upsampled, excited = chain(*main), chain(*source)
        return lambda x, spectra, now: mixed(upsampled(x, now) + excited(spectra, now), now)

    def _downsample(self, number: int) -> Late:
        """A strided convolution of the spectra, as a plain one on groups of `stride` frames."""
        (weight, bias), stride = self._layer(f"source_downs.{number}"), math.prod(self._shape.rates[number + 1 :])
        if stride == 1:
            linear = Linear(self.state.target, SITE, weight[:, :, 0], bias=bias)
            return lambda x, now: linear(x)
        # The first frame is the last of the group before the speech, so it takes the place of one frame of padding.
        before = 0 if self._causal else stride - stride // 2 - 1
        padded = F.pad(weight, (before, -(before + weight.shape[2]) % stride)).unflatten(2, (-1, stride))
        grouped = padded.permute(0, 3, 1, 2).flatten(1, 2)
        conv = self._timeline.conv(grouped, bias, ahead=grouped.shape[2] - 2)
        return lambda x, now: conv(x.view(len(x), -1, grouped.shape[1]), now)

    def _block(self, name: str, dilations: tuple[int, ...]) -> Late:
        return chain(*(self._unit(name, number, dilation) for number, dilation in enumerate(dilations)))

    def _unit(self, name: str, number: int, dilation: int) -> Late:
        first, second = (self._layer(f"{name}.convs{each}.{number}") for each in (1, 2))
        alphas = (self._alpha(f"{name}.activations{each}.{number}") for each in (1, 2))
        snakes, ahead = [torch.stack([alpha, 1 / (alpha + 1e-9)]) for alpha in alphas], 0 if self._causal else None
        lag = 0 if self._causal else reach(first[0], dilation) + reach(second[0])
        branch = self._timeline.branch(*first, dilation, lag=lag, snake=snakes[0], ahead=ahead)
        conv = self._timeline.conv(*second, snake=snakes[1], ahead=ahead)

        def run(x: Tensor, now: Moment) -> Tensor:
            y, late = branch(x, now)
            return conv(y, now).add_(late)

        return run
