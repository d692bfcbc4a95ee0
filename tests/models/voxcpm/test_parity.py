"""Our output against voxcpm 2.0.3, the reference implementation, on the same random weights."""

import functools
import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import torchaudio
from voxcpm import VoxCPM
from voxcpm.model import voxcpm, voxcpm2

import npu_tts
from npu_tts import SynthesisError
from npu_tts.models.voxcpm.flow import Flow
from tests.models.commands import command
from tests.support import VOX_CLOCK, assert_same_audio, clear_of_ties, differ, read_wav, write_clip

TEXT = "Hello  the\nworld, 你好世界 é!"
RELEASES = ["voxcpm-0.5b", "voxcpm-1.5", "voxcpm2"]
TOLERANCE = 2e-3
pytestmark = pytest.mark.heavy


@functools.cache
def reference(folder, dtype="float32"):
    with pytest.MonkeyPatch.context() as patch:
        for module in (voxcpm, voxcpm2):
            patch.setattr(module, "pick_runtime_dtype", lambda device, configured: dtype)
        return VoxCPM.from_pretrained(str(folder), load_denoiser=False, optimize=False, device="cpu")


@pytest.fixture(autouse=True)
def _read_audio_without_torchcodec(monkeypatch):
    def load(path):
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        return torch.from_numpy(samples.T.copy()), rate

    monkeypatch.setattr(torchaudio, "load", load)


def their_audio(folder, text, seed, ref_audio=None, ref_text=None, instruct=None, with_reference=False, **settings):
    if ref_text:
        settings |= {"prompt_wav_path": str(ref_audio), "prompt_text": ref_text}
    if ref_audio and (with_reference or not ref_text):
        settings["reference_wav_path"] = str(ref_audio)
    model = reference(folder)
    torch.manual_seed(seed)
    return model.generate(f"({instruct}){text}" if instruct else text, **settings)


def ours(model, text, seed, **settings):
    return clear_of_ties(model, npu_tts.Request.of(text, seed=seed, **settings))[1]


@pytest.fixture(scope="module")
def with_mup(checkpoint, tmp_path_factory):
    """No release switches muP on, or reaches the long RoPE factors and their gain. A copy does."""

    @functools.cache
    def copy(name):
        folder = shutil.copytree(checkpoint(name, frames=0), tmp_path_factory.mktemp("mup") / "model")
        config = json.loads((folder / "config.json").read_text())
        del config["lm_config"]["use_mup"]  # the reference's default is on
        rope = config["lm_config"]["rope_scaling"]
        rope |= {"original_max_position_embeddings": 4096, "long_factor": [2 * f for f in rope["long_factor"]]}
        (folder / "config.json").write_text(json.dumps(config))
        return folder, npu_tts.load(folder, device="cpu", batch_size=1, max_length=256)

    return copy


CLONE = {"ref_audio": True, "ref_text": "A clip. "}
MODES = [
    *((name, settings) for name in RELEASES for settings in ({}, CLONE)),
    ("voxcpm2", {"ref_audio": True}),
    ("voxcpm2", {"instruct": "A low voice"}),
    ("voxcpm2", {"ref_audio": True, "instruct": "Sadly"}),
    ("voxcpm2", CLONE | {"with_reference": True}),
]


def mode_id(value):
    return value if isinstance(value, str) else "+".join(value) or "plain"


@pytest.mark.parametrize(("name", "settings"), MODES, ids=mode_id)
def test_each_release_and_mode_to_its_own_end(checkpoint, on_cpu, clip, name, settings):
    settings = settings | ({"ref_audio": clip} if "ref_audio" in settings else {})
    speech = ours(on_cpu(name), TEXT, 5, **settings)
    assert speech.finish == "stop"
    assert 8 < speech.frames < VOX_CLOCK + 4
    assert_same_audio(speech.audio, their_audio(checkpoint(name), TEXT, speech.seed, **settings), TOLERANCE)
    assert speech.sample_rate == reference(checkpoint(name)).tts_model.sample_rate


@pytest.mark.parametrize(("name", "settings"), MODES, ids=mode_id)
def test_with_mup(with_mup, clip, name, settings):
    settings = settings | ({"ref_audio": clip} if "ref_audio" in settings else {})
    folder, model = with_mup(name)
    speech = ours(model, TEXT, 6, max_frames=6, **settings)
    theirs = their_audio(folder, TEXT, speech.seed, max_len=6, retry_badcase=False, **settings)
    assert_same_audio(speech.audio, theirs, TOLERANCE)


@pytest.mark.parametrize(("steps", "guidance"), [(2, 2.0), (6, 1.0), (50, 3.0)])
def test_flow_steps_and_guidance(checkpoint, steps, guidance):
    folder = checkpoint("voxcpm-0.5b")
    model = npu_tts.load(folder, device="cpu", batch_size=1, flow_steps=steps)
    speech = ours(model, TEXT, 1, guidance=guidance, max_frames=4)
    theirs = their_audio(folder, TEXT, speech.seed, inference_timesteps=steps, cfg_value=guidance, max_len=4)
    assert_same_audio(speech.audio, theirs, TOLERANCE)


@pytest.mark.parametrize("name", RELEASES)
@pytest.mark.parametrize(("seconds", "rate", "channels"), [(0.9, 16000, 1), (0.51, 44100, 2), (0.7, 48000, 1)])
def test_clips_are_encoded_alike(checkpoint, on_cpu, tmp_path, name, seconds, rate, channels):
    path = write_clip(tmp_path / "clip.wav", seconds, rate, channels)
    theirs = reference(checkpoint(name)).tts_model.build_prompt_cache("Words", str(path))["audio_feat"]
    assert theirs.std(0).mean() > 0.05, "the latents must answer to the clip"
    np.testing.assert_allclose(on_cpu(name).encode_clip(path).arrays["continuation"], theirs, atol=2e-4)


def test_a_clip_across_prefill_chunks(checkpoint, on_cpu, tmp_path):
    """Its patches fill several blocks, and run from one chunk into the next."""
    folder, path = checkpoint("voxcpm-0.5b", frames=0), write_clip(tmp_path / "clip.wav", 12, 16000)
    settings = {"ref_audio": path, "ref_text": "abcdefg " * 20}
    speech = npu_tts.load(folder, device="cpu", batch_size=1).speak(TEXT, seed=2, max_frames=4, **settings)
    assert_same_audio(speech.audio, their_audio(folder, TEXT, 2, max_len=4, **settings), TOLERANCE)


def test_a_suspect_speech_is_made_again_as_in_the_reference(checkpoint, on_cpu):
    """With four tokens, 24 patches are suspect. This model always takes that many, so the third attempt is kept."""
    model, folder = on_cpu("voxcpm-0.5b"), checkpoint("voxcpm-0.5b")
    retried = ours(model, "Hey", 3)
    seed, once = retried.seed, model.speak("Hey", seed=retried.seed, attempts=1)
    assert 24 <= retried.frames < 34
    assert differ(retried.audio, once.audio)
    assert_same_audio(retried.audio, their_audio(folder, "Hey", seed), TOLERANCE)
    assert_same_audio(once.audio, their_audio(folder, "Hey", seed, retry_badcase=False), TOLERANCE)
    assert_same_audio(np.concatenate(list(model.stream("Hey", seed=seed))), once.audio)
    with pytest.raises(SynthesisError, match="had not ended after 22 frames"):
        model.speak("H", seed=3)


def test_an_early_stop_is_ignored_as_in_the_reference(checkpoint, clip):
    """The checkpoint's timer runs out within the clip."""
    folder, settings = checkpoint("voxcpm2", frames=6), {"ref_audio": clip, "ref_text": "Words"}
    speech = npu_tts.load(folder, device="cpu", batch_size=1).speak("Hello", seed=1, **settings)
    assert (speech.frames, speech.finish) == (4, "stop")
    assert_same_audio(speech.audio, their_audio(folder, "Hello", 1, **settings), TOLERANCE)


def test_the_command_line(checkpoint, clip, tmp_path):
    folder, flags = checkpoint("voxcpm-1.5"), ("--ref-audio", clip, "--ref-text", "Words", "--flow-steps", 4)
    command("speak", folder, TEXT, "--seed", 9, "--guidance", 1.5, *flags, "-o", tmp_path / "a.wav")
    theirs = their_audio(folder, TEXT, 9, clip, "Words", inference_timesteps=4, cfg_value=1.5)
    assert_same_audio(read_wav(tmp_path / "a.wav"), theirs, TOLERANCE)


@pytest.mark.parametrize("name", RELEASES)
def test_the_weights_answer_to_every_input(on_cpu, clip, tmp_path, name):
    def speak(text="Hello", **settings):
        return on_cpu(name).speak(text, seed=1, max_frames=4, **settings).audio

    assert differ(speak(), speak("Hallo"))
    assert differ(speak(), speak(guidance=1.0))
    other = write_clip(tmp_path / "other.wav", seconds=1.03, seed=3)
    assert differ(speak(ref_audio=clip, ref_text="A"), speak(ref_audio=other, ref_text="A"))


@pytest.mark.parametrize("name", RELEASES)
def test_bfloat16_on_teacher_forced_steps(checkpoint, on_cpu, monkeypatch, name):
    """Each solve gets the reference's noise, and their patch is fed back. The bound is relative RMS error."""
    theirs, noises, wanted, got = reference(checkpoint(name), "bfloat16"), [], [], []
    solve, our_solve = theirs.tts_model.feat_decoder.solve_euler, Flow.__call__

    def record(x, **others):
        noises.append(x.transpose(1, 2).float())
        patch = solve(x, **others)
        wanted.append(patch.transpose(1, 2))
        return patch

    def force(self, base, residual, previous, noise, guidance):
        got.append(our_solve(self, base, residual, previous, noises[len(got)], guidance))
        return wanted[len(got) - 1]

    model = on_cpu(name, dtype="bfloat16")
    monkeypatch.setattr(theirs.tts_model.feat_decoder, "solve_euler", record)
    torch.manual_seed(0)
    theirs.generate(TEXT, max_len=4)
    monkeypatch.setattr(Flow, "__call__", force)
    model.speak(TEXT, max_frames=4)
    errors = [((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in zip(got, wanted, strict=True)]
    assert len(errors) == 4
    assert max(errors) < 0.04
