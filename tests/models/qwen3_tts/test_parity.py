"""Our output against qwen-tts 0.1.1, the reference implementation, on the same random weights."""

import functools

import numpy as np
import pytest
import torch
from qwen_tts import Qwen3TTSModel

import npu_tts
from npu_tts.layers.sampler import Sampler
from tests.models.commands import command
from tests.support import CLOCK, assert_same_audio, differ, read_wav, write_clip

TEXT = "Hello there, the user said: 你好世界!"
LONG_TEXT = "The quick brown fox jumps over the lazy dog. " * 7  # a prompt of two prefill chunks
GREEDY = {"do_sample": False, "subtalker_dosample": False}
TOLERANCE = 2e-3
SHORT = 24  # frames. Two tasks run for CLOCK frames instead, which is longer than the codec's window
pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def reference(checkpoint):
    return functools.cache(
        lambda name, dtype=torch.float32, frames=CLOCK: Qwen3TTSModel.from_pretrained(
            checkpoint(name, frames=frames), dtype=dtype
        )
    )


def their_audio(model, text, voice=None, whole_text=None, frames=None, **settings):
    settings |= GREEDY | ({} if whole_text is None else {"non_streaming_mode": whole_text})
    settings["max_new_tokens"] = frames + 1 if frames else 300
    if "ref_audio" in settings:
        settings |= {"ref_audio": str(settings["ref_audio"]), "x_vector_only_mode": "ref_text" not in settings}
        audio = model.generate_voice_clone(text, **settings)[0][0]
        return audio[len(audio) % 1920 :]  # their cut of the clip is by a float ratio, and sometimes a sample early
    if voice:
        return model.generate_custom_voice(text, voice, **settings)[0][0]
    return model.generate_voice_design(text, **settings)[0][0]


@pytest.mark.parametrize(
    ("name", "frames", "text", "settings"),
    [
        ("customvoice", CLOCK, TEXT, {"voice": "Ryan", "language": "English"}),
        ("customvoice", SHORT, TEXT, {"voice": "eric"}),
        ("customvoice-1b7", SHORT, TEXT, {"voice": "vivian", "instruct": "Speak sadly."}),
        ("voicedesign", SHORT, TEXT, {"instruct": "A deep, slow voice.", "language": "German"}),
        ("base", SHORT, TEXT, {"ref_audio": True}),
        ("base", CLOCK, TEXT, {"ref_audio": True, "ref_text": "A clip."}),
        ("base-1b7", SHORT, "Hi", {"ref_audio": True, "ref_text": "Yes", "language": "French"}),
    ],
    ids=["preset", "dialect", "instruction", "design", "speaker vector", "transcript", "transcript under the clip"],
)
def test_each_task_to_its_own_end(reference, checkpoint, clip, name, frames, text, settings):
    settings = {key: clip if value is True else value for key, value in settings.items()}
    speech = npu_tts.load(checkpoint(name, frames=frames), device="cpu").speak(text, greedy=True, **settings)
    assert speech.finish == "stop"
    assert frames - 18 < speech.frames < frames + 5, "a clip's 13 frames count too"
    assert_same_audio(speech.audio, their_audio(reference(name, frames=frames), text, **settings), TOLERANCE)


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        ("customvoice", TEXT, {"voice": "dylan", "language": "Chinese"}),
        ("customvoice", TEXT, {"voice": "dylan", "language": "English"}),
        ("customvoice", "Hello", {"voice": "ryan", "whole_text": False}),
        ("customvoice", LONG_TEXT, {"voice": "serena"}),
        ("customvoice", "\n  Spaces,\r\nbreaks and cafe\u0301.  ", {"voice": "serena"}),
        ("customvoice", TEXT, {"voice": "aiden", "repetition_penalty": 0.2}),
        ("base", TEXT, {"ref_text": "A clip.", "whole_text": True}),
        ("base", TEXT, {"whole_text": True}),
    ],
)
def test_prompt_layouts(reference, on_cpu, clip, name, text, settings):
    settings = settings | ({"ref_audio": clip} if name == "base" else {})
    speech = on_cpu(name).speak(text, greedy=True, max_frames=12, **settings)
    assert_same_audio(speech.audio, their_audio(reference(name), text, frames=12, **settings), TOLERANCE)


@pytest.mark.parametrize(("seconds", "rate", "channels"), [(1.5, 16000, 1), (2.01, 44100, 2), (12, 24000, 1)])
def test_clips_are_encoded_alike(reference, on_cpu, tmp_path, seconds, rate, channels):
    path = write_clip(tmp_path / "clip.wav", seconds, rate, channels)
    (theirs,) = reference("base").create_voice_clone_prompt(str(path), "Words")
    request = npu_tts.Request("Hi", ref_audio=(read_wav(path), rate), ref_text="Words")
    ours = on_cpu("base").frontend.prepare(request)
    assert len({frame[0] for frame in ours.ref_codes}) > 5
    assert ours.ref_codes == theirs.ref_code.tolist()
    np.testing.assert_allclose(ours.speaker, theirs.ref_spk_embedding, atol=1e-4)


def test_the_command_line(reference, checkpoint, tmp_path):
    folder, theirs = checkpoint(frames=SHORT), reference("customvoice", frames=SHORT)
    command("speak", folder, TEXT, "--voice", "sohee", "--greedy", "--device", "cpu", "-o", tmp_path / "a.wav")
    assert_same_audio(read_wav(tmp_path / "a.wav"), their_audio(theirs, TEXT, "sohee"), TOLERANCE)


def test_the_weights_answer_to_every_input(on_cpu, clip, tmp_path):
    def speak(name, text="Hello", **settings):
        return on_cpu(name).speak(text, greedy=True, max_frames=6, **settings).audio

    plain, cloned = speak("customvoice-1b7"), speak("base-1b7", ref_audio=clip)
    for change in ({"text": "Hallo"}, {"voice": "ryan"}, {"language": "korean"}, {"instruct": "Fast"}):
        assert differ(plain, speak("customvoice-1b7", **change)), change
    assert differ(cloned, speak("base-1b7", ref_audio=write_clip(tmp_path / "other.wav", seed=3)))
    assert differ(cloned, speak("base-1b7", ref_audio=clip, ref_text="Words"))


def their_steps(model, frames):
    """Their codes, and the logits that each was picked from, in order."""
    talker, logits = model.model.talker, []
    heads = [talker.codec_head, *talker.code_predictor.lm_head]
    hooks = [head.register_forward_hook(lambda _, __, out: logits.append(out[:, -1].float())) for head in heads]
    ids = model._tokenize_texts([model._build_assistant_text(TEXT)])
    settings = {"languages": ["auto"], "speakers": ["ryan"], "non_streaming_mode": True, "repetition_penalty": 1.0}
    (codes,), _ = model.model.generate(input_ids=ids, max_new_tokens=frames + 1, **settings, **GREEDY)
    for hook in hooks:
        hook.remove()
    return codes, [step[:, :2048] for step in logits[: codes.numel()]]


@pytest.mark.parametrize("name", ["customvoice", "customvoice-1b7"])
def test_bfloat16_on_teacher_forced_steps(reference, on_cpu, monkeypatch, name):
    """Both sides round differently, so the bound is a few units of bfloat16's 2^-8, as relative RMS error."""
    theirs = reference(name, torch.bfloat16)
    codes, wanted = their_steps(theirs, frames=4)
    model, forced, got = on_cpu(name, dtype="bfloat16"), iter(codes.flatten()), []

    def force(self, logits, *rest):
        got.append(logits[:, :2048].float())
        return next(forced)[None]

    monkeypatch.setattr(Sampler, "__call__", force)
    speech = model.speak(TEXT, voice="ryan", greedy=True, repetition_penalty=1.0, max_frames=4)
    errors = [((ours - want).norm() / want.norm()).item() for ours, want in zip(got, wanted, strict=True)]
    assert len(errors) == 4 * (16 if name.endswith("1b7") else 4)
    assert max(errors) < 0.04
    (audio,), _ = theirs.model.speech_tokenizer.decode([{"audio_codes": codes}])
    assert np.linalg.norm(speech.audio - audio) / np.linalg.norm(audio) < 0.08
