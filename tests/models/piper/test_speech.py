"""A trained voice through the Python API and the commands, on the CPU."""

import json

import numpy as np
import pytest

import npu_tts
from npu_tts.bench.work import ENGLISH
from npu_tts.models.piper.phonemes import MAX_IDS
from npu_tts.verify.checks import Checks
from npu_tts.verify.paths import Recorded, plain_beside
from npu_tts.verify.work import Work
from tests.models.commands import command
from tests.support import assert_same_audio, differ, piper_voice, read_wav


@pytest.fixture(scope="module")
def model():
    return npu_tts.load(piper_voice(), device="cpu", batch_size=3)


@pytest.mark.heavy
def test_a_seed_gives_one_speech_alone_streamed_and_among_others(model):
    texts = ["Yes. Yes.", "A longer sentence falls into the second bucket.", "No.", "Maybe so.", "Go on."]
    together = model.speak_many(texts, seed=3)
    for text, speech in zip(texts[:3], together, strict=False):
        assert_same_audio(speech.audio, model.speak(text, seed=3).audio)
    assert_same_audio(np.concatenate(list(model.stream(texts[0], seed=3))), together[0].audio)
    assert differ(model.speak("No.", seed=4).audio, together[2].audio)
    once = model.speak("Yes.", seed=3).audio
    assert_same_audio(together[0].audio[: len(once)], once)
    assert differ(together[0].audio[len(once) :], once), "each sentence has its own noise"


@pytest.mark.heavy
def test_a_request_that_joins_late_changes_nothing_for_either(model):
    texts = "The first one is well under way.", "Here I am."
    first = model.stream(texts[0], seed=1)
    heard = [next(first)]
    second = model.speak(texts[1], seed=2)
    assert_same_audio(np.concatenate([*heard, *first]), model.speak(texts[0], seed=1).audio)
    assert_same_audio(second.audio, model.speak(texts[1], seed=2).audio)


@pytest.mark.heavy
def test_chunks_limits_and_latents(model):
    text = "This one is long enough for several chunks."
    whole = model.speak(text, greedy=True)
    assert [len(chunk) // 2048 for chunk in model.stream(text, greedy=True)][:3] == [2, 4, 8]
    assert len(whole.audio) % 2048 and whole.frames == len(whole.latents) == -(-len(whole.audio) // 2048)
    assert_same_audio(model.decode(whole.latents), whole.audio)
    capped = model.speak(text, noise_scale=0, noise_w=0, max_frames=5)
    assert capped.finish == "max_frames"
    assert_same_audio(capped.audio, whole.audio[: 5 * 2048])


@pytest.mark.heavy
def test_the_vocoder_is_spared_the_flows_silent_start(model, monkeypatch):
    vocode, counts = model.engine._decoder._graphs._vocode, []
    fetch = vocode.start_fetch
    monkeypatch.setattr(vocode, "start_fetch", lambda slots, at: counts.append(at.shape[1]) or fetch(slots, at))
    assert model.speak("Yes.", greedy=True).frames == 6
    assert counts == [4, 4]


def test_a_sentence_that_is_too_long_is_cut_at_a_comma_and_loses_nothing(model):
    marks = model.frontend._settings.phoneme_id_map
    text = "the cat sat on the mat, and the dog did not, " * 30 + "the end."
    passes = [prompt.sentences[0] for prompt in model.plan(text).prompts]
    assert len(passes) == 4 and max(map(len, passes)) <= MAX_IDS
    assert {ids[-3] for ids in passes[:-1]} == set(marks[","])
    (phonemes,) = model.frontend._phonemizer._piper.phonemize(text)
    want = [marks[phoneme][0] for phoneme in phonemes if phoneme != " "]
    assert [each for ids in passes for each in ids[2:-1:2] if [each] != marks[" "]] == want
    assert max(len(prompt.sentences[0]) for prompt in model.plan("x" * 600).prompts) <= MAX_IDS
    assert len(model.plan("Go. " * 2000).prompts) == 2000


def test_control_characters_are_spaces(model):
    assert model.plan("a\x00b\x0150S c", seed=0) == model.plan("a b 50S c", seed=0)


@pytest.mark.parametrize("text", ["...", "?!", "!!!", "— —", "😀", "你好。", "[[]]", "_ * #"])
def test_text_with_no_speakable_word(model, text):
    with pytest.raises(npu_tts.InputError, match="no word that this voice can speak"):
        model.speak(text)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"voice": "ryan"}, "Unknown voice 'ryan'. Use default, ljspeech"),
        ({"language": "Chinese"}, "speaks only English"),
        ({"instruct": "Whisper."}, "no instructions"),
        ({"ref_audio": (np.ones(9000), 8000)}, "cannot clone"),
        ({"temperature": 1}, "no option temperature"),
        *(({"length_scale": bad}, "length_scale must be a number") for bad in (0, float("nan"), "2", True)),
    ],
)
def test_what_it_would_ignore_is_refused(model, settings, message):
    with pytest.raises(npu_tts.InputError, match=message):
        model.speak("Hi.", **settings)
    assert model.plan("Hi.", voice="LJSpeech", language="en_us", seed=0) == model.plan("Hi.", seed=0)


@pytest.mark.heavy
def test_speak_bench_and_profile(model, tmp_path):
    voice = piper_voice(), "--device", "cpu"
    command("speak", *voice, "Hello.", "--seed", 1, "--option", "length_scale=1.2", "-o", tmp_path / "a.wav")
    assert_same_audio(read_wav(tmp_path / "a.wav"), model.speak("Hello.", seed=1, length_scale=1.2).audio)

    result = json.loads(command("bench", *voice, "-c", 1, "--requests", 2, "--warmup", 0, "--max-frames", 3, "--json"))
    assert result["work"]["texts"] == list(ENGLISH)
    assert [row["audio_s"] for row in result["runs"]["engine"]["levels"][0]["requests"]] == [3 * 2048 / 22050] * 2

    command("profile", "record", *voice, "Hello.", "-o", tmp_path / "capture")
    report = json.loads(command("profile", "report", tmp_path / "capture", "--json"))
    assert {"text preparation", "prefill", "chunk", "vocoder"} <= set(report["stages"])


@pytest.mark.heavy
@pytest.mark.slow
def test_verify_passes_it_and_finds_a_fault_in_each_stage(monkeypatch):
    options = {"device": "cpu", "batch_size": 2, "chunk_frames": 4}
    fast = Recorded(piper_voice(), **options)
    checks = Checks(fast, plain_beside(piper_voice(), **options), Work(fast.synthesizer.frontend, {}, 0), 1e-3, 2, 3)
    outcomes = {case.name: case.run() for case in checks.cases()}
    assert [name for name in outcomes if "length" in name] == [f"prompt length {64 << n}" for n in range(5)]
    assert {outcome.status for outcome in outcomes.values()} == {"passed"}, outcomes

    decoder = fast.engine._decoder
    for owner, name, found in (
        (decoder.prompt_stage, "_durations", {"steps", "one_step"}),
        (decoder._chunk_stage._flow, "_last", {"latents", "audio"}),
        (decoder._graphs._vocoder._hifigan, "_wave", {"audio"}),
    ):
        with monkeypatch.context() as patch:
            right = getattr(owner, name)
            patch.setattr(owner, name, lambda *args, right=right: right(*args) * 1.01)
            assert {name for name, measure in checks.batch(1).measures.items() if not measure.holds} == found
