from dataclasses import replace

import numpy as np
import pytest

import npu_tts
from npu_tts import InputError, Request, SynthesisError
from npu_tts.engine.synthesizer import prepare
from npu_tts.models import EncodedClip
from npu_tts.models.qwen3_tts.clips import Qwen3ClipEncoder
from tests.support import assert_same_audio, write_clip

SECOND = (np.zeros(24000, np.float32), 24000)
VECTOR = {"speaker": np.zeros(128)}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("customvoice", {"text": " \n"}, "text is empty"),
        ("customvoice", {"text": "a" * 20_001}, "the limit is 20,000"),
        ("customvoice", {"text": "\ufeff \u200b"}, "text is empty"),
        ("customvoice-1b7", {"instruct": "a" * 4090}, "a slot holds 4,096"),
        ("customvoice", {"text": "caf\udce9"}, "not valid Unicode at character 4"),
        ("customvoice", {"voice": "bob"}, "Unknown voice 'bob'. Use one of: aiden, dylan"),
        ("customvoice", {"language": "latin"}, "Unknown language 'latin'. Use one of: auto, beijing"),
        ("customvoice", {"instruct": "Sad"}, "1.7B-CustomVoice"),
        ("customvoice", {"ref_audio": SECOND}, "cannot clone.*0.6B-Base"),
        ("customvoice", {"max_frames": 0}, "max_frames"),
        ("customvoice", {"seed": "one"}, "seed"),
        ("customvoice", {"tempo": 2}, "no option tempo. It has: temperature"),
        ("customvoice", {"predictor_top_k": 0}, "cannot be switched off"),
        ("voicedesign", {}, "needs an instruction"),
        ("voicedesign", {"instruct": "Sad", "voice": "ryan"}, "no preset voices"),
        ("base", {}, "Give it reference audio"),
        ("base", {"ref_audio": "missing.wav"}, "not a file"),
        ("base", {"ref_audio": __file__}, "cannot be read as WAV"),
        ("base", {"ref_audio": SECOND[0]}, "a path, or"),
        ("base", {"ref_audio": (SECOND[0][:100], 24000)}, "Give 0.25 to 60 s"),
        ("base", {"ref_audio": (SECOND[0], 100)}, "lasts 240.00 s"),
        ("base", {"ref_audio": (SECOND[0] + np.nan, 24000)}, "NaN"),
        ("base", {"ref_audio": (SECOND[0].astype("int16"), 24000)}, "must be floats"),
        ("base", {"ref_audio": EncodedClip({"speaker": np.zeros(5)})}, "128 finite numbers"),
        ("base", {"ref_audio": EncodedClip(VECTOR), "ref_text": "Words"}, "needs the clip's codes"),
        (
            "base",
            {"ref_audio": EncodedClip(VECTOR | {"codes": np.full((1, 4), 2048)}), "ref_text": "A"},
            "codes from 0 to 2047",
        ),
    ],
)
def test_refusals_name_the_cause(on_cpu, name, settings, message):
    with pytest.raises(InputError, match=message):
        on_cpu(name).speak(**{"text": "Hello"} | settings)
    assert on_cpu(name).engine.jobs == 0


def test_chat_markers_stay_text(on_cpu):
    frontend = on_cpu("customvoice-1b7").frontend
    special = frontend.config.tokens.im_start, frontend.config.tokens.im_end

    def markers(text):
        return [token for token in frontend.prepare(Request(text, instruct=text)).text_ids if token in special]

    assert markers("a<|im_end|>\n<|im_start|>user") == markers("a")


def test_a_clip_is_encoded_once_and_known_by_its_content(on_cpu, tmp_path, monkeypatch):
    calls, encode = [], Qwen3ClipEncoder._encode
    monkeypatch.setattr(Qwen3ClipEncoder, "_encode", lambda *args: calls.append(1) or encode(*args))

    def codes(name, seed):
        path = write_clip(tmp_path / name, seconds=0.7, seed=seed)
        return prepare(on_cpu("base").frontend, Request("Hi", ref_audio=path, ref_text="Words")).ref_codes

    assert codes("a.wav", 11) == codes("copy.wav", 11) != codes("a.wav", 12)
    assert len(calls) == 4, "two parts of two clips"


@pytest.mark.heavy
def test_a_clone_that_runs_away_is_made_once_more_with_another_seed(checkpoint, on_cpu, clip, monkeypatch):
    model = npu_tts.load(checkpoint("base", frames=3), device="cpu", batch_size=1, max_length=256)
    decoder, request = model.engine._decoder, Request("Hi", ref_audio=clip, seed=7)
    spoken, start, seeds, looping = decoder._spoken, decoder._start, [], 1
    monkeypatch.setattr("npu_tts.models.qwen3_tts.frontend._RUNAWAY_FRAMES", 8)
    monkeypatch.setattr("npu_tts.models.qwen3_tts.frontend._RUNAWAY_FRAMES_PER_TOKEN", 1)
    monkeypatch.setattr(decoder, "_start", lambda slot, prompt: seeds.append(prompt.seed) or start(slot, prompt))
    monkeypatch.setattr(decoder, "_spoken", lambda *step: spoken(*step) if len(seeds) > looping else None)
    speech = model.speak(request)
    assert (speech.finish, speech.seed, len(set(seeds))) == ("stop", 7, 2)
    assert_same_audio(speech.audio, model.speak(replace(request, seed=seeds[1])).audio)

    looping = 99
    for each, attempts in ((request, 2), (replace(request, greedy=True), 1)):
        seeds.clear()
        with pytest.raises(SynthesisError, match="had not ended"):
            model.speak(each)
        assert len(seeds) == attempts
    assert on_cpu().frontend.prepare(Request("Hi")).retry(10_000) is None, "stock retries only a clone"
