"""Our audio against piper-tts's on onnxruntime, on the CPU in float32."""

import json

import numpy as np
import pytest
import torch
from piper.train.vits.transforms import piecewise_rational_quadratic_transform

import npu_tts
from benchmarks.piper_cpu import piper_tts
from npu_tts.config import models
from npu_tts.models.piper.onnx_file import read_onnx
from npu_tts.models.piper.voice import read_voice
from npu_tts.models.vits.durations import _Spline
from npu_tts.models.vits.weights import VitsWeights
from npu_tts.ops import Target
from tests.models.piper.export import export_x_low
from tests.support import assert_same_audio, differ, piper_voice

pytestmark = pytest.mark.heavy

TEXT = "Is it far? No, just two miles."
STILL = {"noise_scale": 0, "noise_w": 0}


def load(file):
    return npu_tts.load(file, device="cpu", batch_size=1, chunk_frames=4)


def theirs(file, text=TEXT, **scales):
    return piper_tts(file, 1, noise_scale=0, noise_w_scale=0, **scales)(text)


def sizes(file):
    """Without what only a voice with several speakers has."""
    arrays = {
        n: array for n, array in read_onnx(read_voice(file)).arrays.items() if "cond" not in n and "emb_g" not in n
    }
    return [sum(a.size for name, a in arrays.items() if name.startswith("dec.") == last) for last in (False, True)]


@pytest.mark.parametrize(
    "name", ["en_US-ljspeech-medium", "en_US-john-medium", pytest.param("en_GB-cori-high", marks=pytest.mark.slow)]
)
def test_each_trained_voice_whole_and_streamed(name):
    file = piper_voice(name)
    model, want = load(f"rhasspy/piper-voices:{name}"), theirs(file)
    speech = model.speak(TEXT, **STILL)
    assert (speech.parts, speech.sample_rate) == (2, 22050)
    assert_same_audio(speech.audio, want, 2e-3)
    assert_same_audio(np.concatenate(list(model.stream(TEXT, **STILL))), want, 2e-3)
    release = models.find(name)
    assert sizes(file) == [release.parameters, release.vocoder_parameters]
    assert release.frame_rate == 22050 / model.engine.frame_samples


def test_the_quality_low_and_a_length_scale(tmp_path):
    """A low voice has a medium one's layers, at 16 kHz."""
    (file := tmp_path / "low.onnx").symlink_to(piper_voice())
    settings = read_voice(piper_voice()).json | {"audio": {"sample_rate": 16000, "quality": "low"}}
    (tmp_path / "low.onnx.json").write_text(json.dumps(settings))
    speech = load(tmp_path).speak("Slowly, now.", length_scale=1.7, **STILL)
    assert speech.sample_rate == 16000
    assert_same_audio(speech.audio, theirs(file, "Slowly, now.", length_scale=1.7), 2e-3)


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.slow
def test_the_quality_x_low_with_several_speakers(tmp_path, fold):
    """The weights are random, so this is noise."""
    file = export_x_low(tmp_path / "three.onnx", fold)
    model = npu_tts.load(file, device="cpu", batch_size=3, chunk_frames=2)
    voices = {None: 0, "BOB": 2, "ann": 0, "2": 2, "1": 0}  # a name comes before a number
    requests = [npu_tts.Request.of("Hi there.", voice=voice, **STILL) for voice in voices]
    want = {speaker: theirs(file, "Hi there.", speaker_id=speaker) for speaker in (0, 2)}
    assert differ(want[0], want[2])
    for speech, speaker in zip(model.speak_many(requests), voices.values(), strict=True):
        assert_same_audio(speech.audio, want[speaker], 2e-4)
        assert_same_audio(model.decode(speech.latents), want[speaker], 2e-4)
    with pytest.raises(npu_tts.InputError, match="Use default, Ann, bob, 1, or a number below 3"):
        model.speak("Hi", voice="3")
    release = models.find(str(file))
    assert sizes(file) == [release.parameters, release.vocoder_parameters]


def test_noise_takes_the_same_way_as_in_their_graph():
    """onnxruntime draws its own noise, so its two draws are replaced by ours."""
    import onnx
    import onnxruntime

    file, text = piper_voice("en_US-john-medium"), "Noise changes every sound."
    model = load(file)
    speech, (prompt,) = model.speak(text, seed=5), model.plan(text, seed=5).prompts
    (ids,), draw = prompt.sentences, np.random.default_rng([5, 0])
    shapes = (len(ids), 2), (len(speech.audio) // 256, 192)
    durations, prior = (draw.standard_normal(shape, np.float32).T[None] for shape in shapes)
    graph = onnx.load(file)
    draws = [node for node in graph.graph.node if node.op_type == "RandomNormalLike"]
    for node, noise in zip(draws, (durations, prior), strict=True):
        node.CopyFrom(onnx.helper.make_node("Constant", [], node.output, value=onnx.numpy_helper.from_array(noise)))
    inputs = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0.667, 1, 0.8])}
    (want,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, inputs)
    assert_same_audio(speech.audio, want.ravel(), 2e-3)


def test_the_spline_in_every_bin_and_beyond_its_ends():
    """Usual noise never reaches the outer bins."""
    read = VitsWeights(*read_onnx(read_voice(piper_voice())))
    spline = _Spline(Target(torch.device("cpu"), torch.float32, "cpu"), read, "dp.flows.7")
    y, states = torch.linspace(-7, 7, 561), torch.randn(1, 561, 192, generator=torch.Generator().manual_seed(0))
    spline._convs = lambda x, mask: states
    weight, bias = read.conv("dp.flows.7.proj")
    widths, heights, slopes = (states[0] @ weight[:, :, 0].T + bias).split([10, 10, 9], 1)
    options = {"inverse": True, "tails": "linear", "tail_bound": 5.0}
    want, _ = piecewise_rational_quadratic_transform(y, widths / 192**0.5, heights / 192**0.5, slopes, **options)
    got = spline(y[None, :, None], y[None, :, None], states, None)
    torch.testing.assert_close(got.flatten(), want, atol=1e-3, rtol=0)
