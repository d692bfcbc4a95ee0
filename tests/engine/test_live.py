"""Speaking a text while it is written, and the segments of a speech."""

import functools
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npu_tts
from npu_tts import EncodedClip, InputError, Request, Segment
from npu_tts.engine import subtitles
from npu_tts.engine.dictionary import open_dictionary
from npu_tts.engine.live import PieceCutter, Utterance
from tests.support import assert_same_audio, differ

WORDS = ["Hi", ",", " we", " are", " in", ".", " Go", " on", "!"]
PIECES = ["Hi,", " we are in.", " Go on!"]


@pytest.fixture(scope="module")
def model(checkpoint):
    @functools.cache
    def load(name):
        return npu_tts.load(checkpoint(name, frames=6), device="cpu", batch_size=1, max_length=1280)

    return load


def cut(texts, clauses=True):
    cutter = PieceCutter(open_dictionary({"Yahoo! Mail": "mail"}), clauses)
    return [*(piece for text in texts for piece in cutter.feed(text)), *cutter.finish()]


@pytest.mark.parametrize(
    "marked",
    [
        "Sure,| I can help.| First, open the door,| and wait.| Good!",
        "Yes,| we can do that,| but not, I fear, today.",
        "Dr. Li paid $1,234.50 at 3:30 p.m. today.| See No. 5 now.| I said no. |Then he left.",
        "好的，|一共1，234。5元。|他说：“行！|”然后走了。|”",
        "At 12,| go to http://a.com/b?c=1,2 and Yahoo! Mail now.",
        "<a b,c> [d, e] so:| this\n|1. that\n",
        "... well,| a < b, c",
    ],
)
def test_where_pieces_end_does_not_depend_on_how_the_text_arrives(marked):
    text, chance = marked.replace("|", ""), random.Random(0)
    pieces = cut([text])
    assert "|".join(piece.closing + piece.text for piece in pieces) == marked
    for _ in range(5):
        places = [0, *sorted(chance.choices(range(len(text)), k=9)), None]
        assert cut(text[start:end] for start, end in itertools.pairwise(places)) == pieces


@pytest.mark.parametrize("text", ["Hello,", "你好，", "你好。", "Why?", "It is late. ", "A line\n"])
def test_a_clause_is_released_without_waiting_for_more(text):
    assert [piece.text for piece in PieceCutter(open_dictionary(None)).feed(text)] == [text.rstrip(" ")]


def test_sentences_only_and_a_text_with_no_punctuation():
    assert [piece.text for piece in cut(WORDS, clauses=False)] == ["Hi, we are in.", " Go on!"]
    for text in ("word " * 300, "很长的句子" * 100):
        pieces = [piece.text for piece in cut([text])]
        assert "".join(pieces) == text and max(len(piece.encode()) for piece in pieces) <= 400


def joined(chunks):
    return np.concatenate(list(chunks))


def test_speech_starts_at_the_first_clause_and_a_preset_speaks_each_piece(model):
    tts, words = model("customvoice"), iter(WORDS)
    stream = tts.stream(words, voice="eric", seed=5)
    first = next(stream)
    assert words.__length_hint__() == len(WORDS) - 2
    alone = [tts.speak(text.strip(), voice="eric", seed=5 + n) for n, text in enumerate(PIECES)]
    assert_same_audio(joined([first, *stream]), joined(speech.audio for speech in alone))
    ends = np.cumsum([speech.seconds for speech in alone])
    assert [segment.text for segment in stream.segments] == ["Hi, we are in.", "Go on!"]
    assert [at for segment in stream.segments for at in segment[1:]] == pytest.approx([0, ends[1], ends[1], ends[2]])


@pytest.mark.heavy
def test_a_voice_that_the_model_made_up_is_cloned_from_the_opening(model):
    """The opening grows until it has 24 tokens, which here are letters."""
    tts, texts = model("voxcpm-0.5b"), [*PIECES, " Sit down.", " Bye."]
    speeches = [tts.speak("Hi,", seed=5)]
    for number, text in enumerate(texts[1:], 1):
        opening = min(number, 4)
        clip = EncodedClip({"continuation": np.concatenate([speech.latents for speech in speeches[:opening]])})
        speeches.append(tts.speak(text, seed=5 + number, ref_audio=clip, ref_text="".join(texts[:opening])))
    assert_same_audio(joined(tts.stream(texts, seed=5)), joined(speech.audio for speech in speeches))
    assert differ(speeches[1].audio, tts.speak(texts[1].strip(), seed=6).audio)


def prompts_of(tts, monkeypatch, chunks):
    prompts, join = [], tts.engine._decoder.join
    monkeypatch.setattr(tts.engine._decoder, "join", lambda *args: prompts.append(args[1]) or join(*args))
    list(chunks)
    return prompts


@pytest.mark.heavy
def test_a_long_opening_stops_growing(model, monkeypatch):
    tts, texts = model("voicedesign"), ["Hello there and welcome back,", " sit.", " Now.", " Bye."]
    first, *later = prompts_of(tts, monkeypatch, tts.stream(texts, instruct="Low", seed=1))
    opening = tts.speak(texts[0], instruct="Low", seed=1).latents.tolist()
    assert first.ref_codes == [] and [prompt.ref_codes for prompt in later] == [opening] * 3


@pytest.mark.parametrize("by_sentence", [False, True])
@pytest.mark.heavy
def test_spark_keeps_its_voice_codes(model, by_sentence):
    tts, utterance = model("spark-tts"), Utterance()

    def plan(text):
        return utterance.plan(tts.frontend, Request(text, voice="male", seed=1, by_sentence=by_sentence), 4096)

    list(tts.engine.stream(job := tts.engine.submit(first := plan("Hi,"), first_chunk=1)))
    utterance.spoken(first, job.voice)
    (later,), latents = plan(" go.").prompts, tts.speak("Hi,", voice="male", seed=1).latents
    assert first.prompts[0].voice == [] and later.voice == latents[-1, 1:].tolist()
    assert later.spoken == ([] if by_sentence else latents[:, 0].tolist())


def test_a_slow_writer_holds_up_no_other_stream(model):
    tts, waiting, go_on = model("customvoice"), threading.Event(), threading.Event()

    def writer():
        yield "Hi, we"
        waiting.set()
        assert go_on.wait(60), "the other stream did not get the only slot"
        yield " are in."

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(joined, tts.stream(writer(), seed=1))
        assert waiting.wait(60) and tts.engine.jobs == 0
        assert len(joined(tts.stream("Hello")))
        go_on.set()
        assert_same_audio(slow.result(), joined(tts.stream(["Hi, we are in."], seed=1)))


def test_an_abandoned_stream_frees_its_slot_at_once(model):
    tts = model("customvoice")
    next(stream := tts.stream(WORDS))
    assert tts.engine.jobs == 1
    del stream
    assert tts.engine.jobs == 0


def test_max_frames_counts_all_the_pieces(model):
    tts = model("customvoice")
    first = tts.speak("Hi,", seed=1).frames
    for cap in (first - 1, first, first + 1):
        assert len(joined(tts.stream(WORDS, seed=1, max_frames=cap))) == cap * 1920


def test_numbers_stay_chinese_in_a_piece_with_no_chinese(model, monkeypatch):
    tts = model("customvoice")
    _, second = prompts_of(tts, monkeypatch, tts.stream(["你好，", "5"], normalize=True, seed=1))
    assert (second,) == tts.plan("五", seed=2).prompts


def test_mistakes(model):
    tts = model("customvoice")
    with pytest.raises(InputError, match="Unknown voice"):
        tts.stream(iter(WORDS), voice="bob")  # before any text is read
    for texts, message in (([], "text is empty"), ([" ", "..."], "text is empty"), (["Hi", b"!"], "not bytes")):
        with pytest.raises(InputError, match=message):
            list(tts.stream(texts))
    with pytest.raises(InputError, match="Only `stream` takes pieces"):
        tts.speak(WORDS)


@pytest.mark.parametrize("name", ["customvoice", "voxcpm-0.5b", "spark-tts"])
@pytest.mark.heavy
def test_by_sentence_gives_each_written_sentence_its_segment(model, name):
    tts, text = model(name), "I am 5. 你好！Bye"
    assert [segment.text for segment in tts.speak(text, seed=1).segments] == [text], "one pass has no joins"
    settings = {"by_sentence": True, "normalize": True, "language": "en", "seed": 1, "speed": 2, "sample_rate": 8000}
    speech = tts.speak(text, **settings)
    texts, starts, ends = zip(*speech.segments, strict=True)
    assert texts == ("I am 5.", "你好！", "Bye") and starts == (0, *ends[:2]) and ends[2] == speech.seconds
    assert ends[0] == tts.speak("I am five.", **settings).seconds


def test_a_model_may_limit_the_tokens_of_a_pass(model, monkeypatch):
    monkeypatch.setattr((tts := model("customvoice")).frontend, "pass_tokens", 16)
    assert tts.plan("One. Two. Three. A much longer sentence.").texts == (
        "One. Two. Three. ",
        "",
        "A much longer sentence.",
    )


def test_subtitles_keep_text_as_text(tmp_path):
    text = "a <b> &\n\n--> {\\an8}"
    segments = [Segment("Hi.", 0, 59.9996), Segment(text, 59.9996, 3723.5)]
    assert subtitles.render(segments, "vtt") == (
        "WEBVTT\n\n1\n00:00:00.000 --> 00:01:00.000\nHi.\n\n"
        "2\n00:01:00.000 --> 01:02:03.500\na &lt;b&gt; &amp; --&gt; {\\an8}\n\n"
    )
    assert subtitles.render(segments, "srt").endswith("01:02:03,500\na <\u2060b> & --\u2060> {\u2060\\an8}\n\n")
    for kind in subtitles.KINDS:
        (path := tmp_path / f"a.{kind}").write_text(subtitles.render(segments, kind))
        assert subtitles.are_of(f"Hi. {text}", path) and not subtitles.are_of("Hi.", path)
