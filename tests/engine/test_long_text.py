"""A text that is too long for one pass. A tiny tokenizer takes about a token for each letter."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import npu_tts
from npu_tts import EncodedClip, InputError, Request, SynthesisError
from npu_tts.engine import parts
from npu_tts.engine.synthesizer import prepare
from tests.support import assert_same_audio, differ

SENTENCES = "Dr. Li came in. ", "你好世界。再见！", "It cost 3.5 yuan. ", "Then he left us"
TEXT = "".join(SENTENCES)
STORY = "Hello. We sat down. It was late. He got up. We all left. Then it rained. It was cold. So we ran home. Good."
CLOCK = 6


@pytest.fixture(scope="module")
def model(checkpoint):
    @functools.cache
    def load(name, frames=CLOCK):
        return npu_tts.load(checkpoint(name, frames=frames), device="cpu", batch_size=2, max_length=256)

    return load


def texts_of(model, request, monkeypatch):
    """The parts that the model speaks this request in."""
    seen, cut = [], parts.cut
    with monkeypatch.context() as patch:
        patch.setattr(parts, "cut", lambda *args: seen.extend(cut(*args)) or seen)
        model.plan(request)
    assert "".join(seen) == request.text
    assert len(seen) > 2
    return seen


def joined(speeches):
    return np.concatenate([speech.audio for speech in speeches])


def test_parts_end_with_sentences(model, monkeypatch):
    assert texts_of(model("customvoice"), Request(TEXT), monkeypatch) == list(SENTENCES)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("customvoice-1b7", {"voice": "eric", "instruct": "Sad"}),
        ("base", {"ref_audio": True}),
        ("base", {"ref_audio": True, "ref_text": "Words"}),
        ("voxcpm-0.5b", {"ref_audio": True, "ref_text": "Words"}),
        ("voxcpm2", {"ref_audio": True, "instruct": "Sad"}),
    ],
)
@pytest.mark.heavy
def test_a_preset_or_a_clip_speaks_every_part(model, clip, monkeypatch, name, settings):
    tts, request = model(name), Request(STORY, seed=5, **settings)
    request = replace(request, ref_audio=request.ref_audio and clip)
    texts = texts_of(tts, request, monkeypatch)
    alone = [tts.speak(replace(request, text=text.strip(), seed=5 + n)) for n, text in enumerate(texts)]
    speech = tts.speak(request)
    assert (speech.parts, speech.finish, speech.seed) == (len(texts), "stop", 5)
    assert speech.frames == len(speech.latents) == sum(part.frames for part in alone)
    assert_same_audio(speech.audio, joined(alone))
    assert_same_audio(np.concatenate(list(tts.stream(request))), speech.audio)


@pytest.mark.parametrize(("name", "instruct"), [("voxcpm-0.5b", None), ("voxcpm2", "Low")])
@pytest.mark.heavy
def test_voxcpm_clones_the_first_part_when_nothing_else_sets_the_voice(model, monkeypatch, name, instruct):
    tts, request = model(name), Request(STORY, seed=5, instruct=instruct)
    opening, *rest = texts_of(tts, request, monkeypatch)
    first = tts.speak(replace(request, text=opening.strip()))
    voice = {"ref_audio": EncodedClip({"continuation": first.latents}), "ref_text": "(Low)" * bool(instruct) + opening}
    clones = [tts.speak(text.strip(), seed=5 + n, **voice) for n, text in enumerate(rest, 1)]
    assert_same_audio(tts.speak(request).audio, joined([first, *clones]))
    assert_same_audio(np.concatenate(list(tts.stream(request))), joined([first, *clones]))
    assert differ(clones[0].audio, tts.speak(rest[0].strip(), seed=6, instruct=instruct).audio)


@pytest.mark.parametrize("whole_text", [True, False])
def test_a_designed_voice_goes_on_as_if_it_had_just_spoken_the_first_part(model, whole_text):
    """VoiceDesign cannot clone. This prompt leaves it in the state that its own frames did."""
    tts = model("voicedesign", 0)
    request = Request.of("Hi. Go on.", instruct="Low", greedy=True, repetition_penalty=1.0, whole_text=whole_text)
    whole = tts.speak(replace(request, max_frames=20))
    job = tts.engine.submit(prepare(tts.frontend, replace(request, max_frames=14)).after(whole.latents[:6]))
    while not job.finish:
        tts.engine.step()
    assert_same_audio(np.concatenate(job.chunks).ravel(), whole.audio[6 * 1920 :])


def test_every_later_part_of_a_designed_voice_continues_the_first(model, monkeypatch):
    tts, request = model("voicedesign"), Request(STORY[:56], seed=5, instruct="Low")
    opening, *rest = texts_of(tts, request, monkeypatch)
    first, joins, join = tts.speak(replace(request, text=opening.strip())), [], tts.engine._decoder.join
    monkeypatch.setattr(tts.engine._decoder, "join", lambda *args: joins.append(args[1]) or join(*args))
    assert tts.speak(request).finish == "stop"
    for n, (text, prompt) in enumerate(zip(rest, joins[1:], strict=True), 1):
        both = replace(request, text=(opening + text).strip(), seed=5 + n)
        guard = prepare(tts.frontend, replace(request, text=text.strip())).runaway_frames
        assert prompt == replace(prepare(tts.frontend, both).after(first.latents), runaway_frames=guard)


@pytest.mark.parametrize("name", ["customvoice", "voxcpm-0.5b"])
@pytest.mark.heavy
def test_max_frames_counts_all_the_parts(model, name):
    tts, request = model(name), Request(STORY * 3, seed=1)  # so long that no cap lets it fit one pass
    first = tts.speak(replace(request, text=parts.cut(tts.frontend, request, 18)[0].strip())).frames
    longest = tts.speak(replace(request, max_frames=first + 9))
    assert (longest.frames, longest.finish) == (first + 9, "max_frames")
    for cap in (first - 1, first, first + 1):
        speech = tts.speak(replace(request, max_frames=cap))
        assert (speech.frames, speech.finish) == (cap, "max_frames")
        assert_same_audio(speech.audio, longest.audio[: len(speech.audio)])


@pytest.mark.parametrize("name", ["customvoice", "voxcpm-0.5b"])
def test_a_text_that_fits_keeps_its_one_prompt(model, name):
    tts = model(name)
    for request in (Request(STORY[:32], seed=1), Request(STORY, seed=1, max_frames=100)):
        (prompt,) = tts.plan(request).prompts
        np.testing.assert_equal(vars(prompt), vars(prepare(tts.frontend, request)))


def test_the_reported_seed_repeats_all_the_parts(model):
    first, second = model("customvoice").speak_many([TEXT, TEXT])
    assert differ(first.audio[-3840:], second.audio[-3840:])
    assert_same_audio(model("customvoice").speak(TEXT, seed=first.seed).audio, first.audio)


@pytest.mark.heavy
def test_a_part_that_is_made_again_keeps_the_parts_before_it(model, clip, monkeypatch, caplog):
    """The speech of a single letter is too long for it, and ends within the grace that a last attempt has."""
    tts, request = model("voxcpm2", 14), Request(STORY, ref_audio=clip, seed=3)
    monkeypatch.setattr(parts, "cut", lambda *args: ["Hello there. ", "A"])
    speech = tts.speak(request)
    assert "is made again" in caplog.text
    alone = [tts.speak(replace(request, text=text, seed=seed)) for text, seed in (("Hello there.", 3), ("A", 4))]
    assert_same_audio(speech.audio, joined(alone))
    assert len(speech.latents) == speech.frames


def test_a_failed_part_fails_the_request_and_is_named(checkpoint, poisoned):
    tts = npu_tts.load(poisoned(checkpoint(frames=CLOCK)), device="cpu", batch_size=1, max_length=256)
    with pytest.raises(SynthesisError, match=r"Part 3 of 4: The model produced NaN"):
        tts.speak(TEXT.replace("cost", "c~st"))
    assert tts.engine.jobs == 0


@pytest.mark.heavy
def test_a_first_part_that_leaves_no_room_for_the_next_is_an_error(model):
    with pytest.raises(SynthesisError, match=r"Part 2 of \d+: The first part left no room"):
        model("voicedesign", 228).speak(STORY, instruct="Low", max_frames=999, seed=1)


def test_limits(model, monkeypatch):
    with pytest.raises(InputError, match=r"a slot holds 256.*instruction"):
        model("voicedesign").speak(STORY, instruct="Low " * 50)
    monkeypatch.setattr(parts, "MAX_PARTS", 3)
    with pytest.raises(InputError, match="over 3 passes"):
        model("customvoice").speak(TEXT)
