import random
import time

import pytest

from npu_tts.engine.sentences import Cutter


def pieces(text, size):
    cutter, found = Cutter(text, len), []
    while cutter:
        found.append(cutter.take(size))
    return found


@pytest.mark.parametrize(
    "marked",
    [
        "It rained. |We stayed in.",
        "Is it so?! |Yes, it is.",
        "Wait... |Now we go on.",
        "I met Dr. Li and Mrs. Wu. |They waved, and then they left us.",
        "J. K. Rowling left the U.S. Navy. |That, as it happens, is not true at all.",
        "Pi is 3.14, e.g. here. |See Fig. 2 or No. 5 on a.b.com for it.",
        "It costs $3.50. |I said no. |So it stayed there.",
        'He said "Go. Now." |She went, as she was told.',
        '"Stop!" he said. |She did, at once.',
        "We left. |“Go. Be quick,” he said.",
        "We left. |(It was late. Very.) |Nobody saw us going.",
        "Do this.\n|1. Boil the water.\n|2. Add all the tea.",
        "A title\r\n\r\n|A line, hard\r\nwrapped.",
        "今天下雨。|我们在家，看书。",
        "真的吗？！|是的，没有错。",
        "圆周率是3.14。|温度是36。5度，正常。",
        "他说：“走吧。快点。”|她就走了，没有再回头看。",
        '他笑了。|"走吧。快。"',
        "他想了想……|然后，他就走了。",
        "你好!|今天好吗?|很好.|谢谢你了",
        "用iPhone拍。|iPad也行，真的。",
    ],
)
def test_cuts_fall_on_sentence_ends(marked):
    """With any room from its longest sentence up, and so with every other place within reach."""
    sentences, text = marked.split("|"), marked.replace("|", "")
    ends = {len("".join(sentences[: number + 1])) for number in range(len(sentences))}
    for size in range(max(len(sentence.strip()) for sentence in sentences), len(text)):
        found = pieces(text, size)
        assert len(found) > 1
        assert {len("".join(found[: number + 1])) for number in range(len(found))} <= ends, found


@pytest.mark.parametrize(
    ("marked", "size"),
    [
        ("One. Two. |Three. Four.", 12),
        ("“It is a long speech. |It goes on and on.”", 25),
        ("First this, |then 1,000 at 10:30 |and more", 20),
        ("没有句号，|只有逗号、|还有别的", 7),
        ("no end and |no comma at |all", 11),
        ("一二三四|五六七八|九", 4),
        ("abc|e\u0301fg", 4),
        ("Yes. |No. * * *", 9),
    ],
)
def test_a_sentence_that_does_not_fit_is_cut_at_the_next_best_place(marked, size):
    assert pieces(marked.replace("|", ""), size) == marked.split("|")


@pytest.mark.parametrize(
    "unit",
    [
        *("13800138000", "１３８００１３８０００", "138 0013 8000", "+86 138-0013-8000", "(010) 6552-9988"),
        *("3.14159", "1,234,567.89", "1，234，567", "1\u202f000\u202f000", "-12.5%", "$3.50", "¥ 1200", "10:30:59"),
        *("1990–1995", "36。5℃", "25 km", "3 million", "10:30 pm", "2024年3月5日", "一万三千五百元", "百分之三十点五"),
        *("第128号", "120公里", "iPhone15", "v2.10.0", "don't", "a.b@c.example", "https://c.example/a?b=1", "Dr. Li"),
        *("Fig. 12", "🇨🇳", "👍🏽"),
    ],
)
@pytest.mark.parametrize(("before", "after"), [("请在今天拨打", "联系我们的客服"), ("so we ask for ", " and go on")])
def test_what_is_read_as_one_is_never_cut(unit, before, after):
    text = before + unit + after
    for size in range(len(unit) + 2, len(text)):
        found = pieces(text, size)
        assert any(unit in piece for piece in found), found


def test_what_is_too_long_to_keep_whole_is_cut_between_its_numbers():
    assert pieces("1380 0138 0001 3800", 12) == ["1380 0138 ", "0001 3800"]
    assert pieces("a.example/12345/67890", 13) == ["a.example/", "12345/67890"]


def test_no_character_is_lost_and_every_piece_fits():
    chance = random.Random(0)
    bits = [*'..!?。！，,"“”() \n\t…3a你\u0301\u200d', "Mr", " The ", "word", "世界", "\r\n", " " * 30, "👩\u200d👧"]
    for _ in range(500):
        text, size = "".join(chance.choices(bits, k=chance.randint(1, 80))) + "x", chance.randint(1, 40)
        found = pieces(text, size)
        assert "".join(found) == text
        assert all(0 < len(piece.strip()) <= size for piece in found), (text, size)


@pytest.mark.parametrize("unit", [".", "“", "\n", "(\n ", ", ", "a", "1", "1 ", "一点", "$ ", "Dr. "])
def test_the_longest_text_of_one_kind_is_cut_quickly(unit):
    text, started = "a" + unit * (20_000 // len(unit)) + "a", time.process_time()
    assert "".join(pieces(text, 300)) == text
    assert time.process_time() - started < 5
