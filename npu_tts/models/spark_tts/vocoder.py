"""BiCodec's streaming decoder. A frame is a semantic code, followed by the voice codes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.lookahead import Moment, Timeline
from npu_tts.layers.streaming import Block, StreamState, chain, snake
from npu_tts.models.checkpoint import Read, pair
from npu_tts.models.dac import DILATIONS, fold_weight_norm, snake_parameters
from npu_tts.models.spark_tts import vocos
from npu_tts.models.spark_tts.config import REACH, Config

_BACKBONE = "prenet.vocos_backbone"


def _code_table(read: Read) -> Tensor:
    """Return the codebook, (codes, width), with the two linear layers that follow it folded in."""
    weight, bias = fold_weight_norm(read, "quantizer.out_project")
    return F.linear(F.linear(read("quantizer.codebook.weight"), weight[..., 0], bias), *pair(read, "prenet.linear_pre"))


def _voice_table(levels: tuple[int, ...]) -> Tensor:
    """(voice codes, digits). A code is a number in mixed radix, its lowest digit first."""
    digits = torch.cartesian_prod(*(torch.arange(level) for level in reversed(levels))).flip(1)
    half = torch.tensor(levels) // 2
    return (digits - half) / half


def _voice_layer(config: Config, read: Read) -> list[Tensor]:
    """Fold the linear layers from a voice's digits to its vector and to every norm's scale and shift into one."""
    spread, spread_bias = pair(read, "speaker_encoder.quantizer.project_out")
    weight, bias = pair(read, "speaker_encoder.project")
    weight = weight.unflatten(1, (len(spread), -1))  # (out, latent, token)
    vector = torch.einsum("olt,ld->otd", weight, spread).flatten(1), bias + weight.sum(2) @ spread_bias
    norms = vocos.norms_of(_BACKBONE, config.prenet.vocos_num_layers)
    layers = [pair(read, f"{norm}.{part}") for norm in norms for part in ("scale", "shift")]
    parts = [vector, *((w @ vector[0], w @ vector[1] + b) for w, b in layers)]
    return [torch.cat(each) for each in zip(*parts, strict=True)]


class BiCodec:
    def __init__(self, target: ops.Target, config: Config, read: Read, slots: int) -> None:
        self.sample_rate, self.frame_samples = config.sample_rate, config.frame_samples
        self.state, self._target, self._read = StreamState(target, slots), target, read
        self._timeline = timeline = Timeline(self.state)
        self._snake_kernel = target.choose(ops.SNAKE, "vocoder")

        # Two codes past the codebook are silent: before a speech, and after it.
        self._codes = target.put(F.pad(_code_table(read), (0, 0, 0, 2)))
        self._audible = target.put((torch.arange(config.codes + 2) < config.codes).float()[:, None])
        self._digits = target.put(_voice_table(config.speaker_encoder.fsq_levels))
        self._voice = [*map(target.put, _voice_layer(config, read))]

        prenet, wave = config.prenet, config.decoder
        self._stages = chain(*vocos.stages(target, read, "prenet", prenet, timeline.padding))
        self._backbone = vocos.Vocos(
            target, read, _BACKBONE, prenet.vocos_num_layers, timeline.padding, conditioned=True
        )
        self._widen = [*map(target.put, pair(read, "prenet.linear"))]
        blocks = [self._padded("decoder.model.0")]
        for i, rate in enumerate(wave.rates, 1):
            name = f"decoder.model.{i}.block"
            blocks += self._snake(f"{name}.0"), timeline.upsample(*fold_weight_norm(read, f"{name}.1"), rate)
            blocks += (self._unit(f"{name}.{j}.block", dilation) for j, dilation in enumerate(DILATIONS, 2))
        last = len(wave.rates) + 1
        blocks += self._snake(f"decoder.model.{last}"), self._padded(f"decoder.model.{last + 1}"), timeline.close(1)
        self._wave, self.lookahead = chain(*blocks), timeline.lookahead
        del self._read

    def __call__(self, slots: Tensor, positions: Tensor, frames: Tensor) -> Tensor:
        """The voice codes are complete before the first audible frame, so the last frame's codes serve all frames."""
        codes, voice = frames[:, :, 0], frames[:, -1, 1:]
        now = self._timeline.moment(slots, F.embedding(codes, self._audible)[..., 0])
        voiced = F.linear(F.embedding(voice, self._digits).flatten(1), *self._voice)[:, None]
        vector, norms = voiced.tensor_split([len(self._widen[1])], 2)
        conditions = [each.unbind(2) for each in norms.unflatten(2, (-1, 2, self._codes.shape[1])).unbind(2)]

        x = self._backbone(self._stages(F.embedding(codes, self._codes).transpose(1, 2), now), now, conditions)
        x = (F.linear(x.transpose(1, 2), *self._widen) + vector).transpose(1, 2)
        return self._wave(x, now).tanh().view(*codes.shape, -1)

    def _snake(self, name: str) -> Block:
        return snake(self._target, self._snake_kernel, *snake_parameters(self._read, name))

    def _conv(self, name: str, dilation: int = 1) -> Block:
        weight, bias = map(self._target.put, fold_weight_norm(self._read, name))
        return lambda x, now: F.conv1d(x, weight, bias, dilation=dilation)

    def _padded(self, name: str) -> Block:
        return chain(self._timeline.padding(self._read(f"{name}.weight_v").shape[1], REACH), self._conv(name))

    def _unit(self, name: str, dilation: int) -> Block:
        """Snake maps zero to zero. So the padding can come first, where it also delays the skip connection."""
        reach = REACH * dilation
        pad = self._timeline.padding(len(self._read(f"{name}.1.bias")), reach)
        first, second = (self._snake(f"{name}.{i}") for i in (0, 2))
        branch = chain(first, self._conv(f"{name}.1", dilation), second, self._conv(f"{name}.3"))

        def run(x: Tensor, now: Moment) -> Tensor:
            x = pad(x, now)
            return x[:, :, reach:-reach] + branch(x, now)

        return run
