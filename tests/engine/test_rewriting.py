"""What reaches a model when people write numbers, brand names, SSML and language codes."""

import random
import re
import sys
from types import SimpleNamespace

import pytest

from npu_tts import InputError, Request
from npu_tts.engine import dictionary, normalization
from npu_tts.engine.dictionary import open_dictionary
from npu_tts.engine.rewriting import rewrite
from npu_tts.engine.synthesizer import Synthesizer


def spoken(text, normalizes=True, count_tokens=len, **settings):
    frontend = SimpleNamespace(normalizes=normalizes, count_tokens=count_tokens)
    request, script = rewrite(frontend, Request(text, **settings))
    assert "".join(sentence.written for sentence in script) == text
    return request.text


@pytest.mark.parametrize(
    ("written", "want"),
    [
        (
            "2026-12-29 气温-3.5℃，120km/h，¥1,234.50",
            "二零二六年十二月二十九日 气温负三点五摄氏度，每小时一百二十公里，一千二百三十四点五零元",
        ),
        ("欠款￥12,345,678，余额-1,200", "欠款一千二百三十四万五千六百七十八元，余额负一千二百"),
        ("请拨打13800138000。验证码是4819。", "请拨打幺三八零零幺三八零零零。验证码是四八幺九。"),
        ("2月2日下午2点，COVID-19", "二月二日下午两点，COVID 十九"),
        ('他说"3个"\\\n4个', '他说"三个"\\\n四个'),
        ("$1,234.50 for 5 kg", "one thousand two hundred and thirty four dollars and fifty cents for five kilograms"),
        ("£0.01, $3.00 or $1.25 million", "one penny, three dollars or one point two five million dollars"),
        (
            "It is -3.5℃. Dr. Li is 21,000th.",
            "It is minus three point five degrees Celsius. doctor Li is twenty one thousandth.",
        ),
        ("Dr. Li  came.\nNo numbers!", "Dr. Li  came.\nNo numbers!"),
        ("[AA1] 1 <|s2|>[h][ào3] {ni3} <v2>2</v2>", "[AA1] one <|s2|>[h][ào3] {ni3} <v2>two</v2>"),
        ("Pay **$5** by 3:30 pm, room_7😀", "Pay **five dollars** by three thirty PM, room_seven😀"),
        ("12時です", "12時です"),
    ],
)
def test_numbers(written, want):
    assert spoken(written) == want


def test_no_mix_of_digits_and_symbols_fails_or_keeps_a_digit():
    chance = random.Random(0)
    for language in ("en", "zh") * 40:
        text = "".join(chance.choices("0123456789 .,-:%$/()]}>'\"#@&*_~+=!?ak中😀é１\t", k=7))
        assert not re.search("[0-9]", normalization.normalize(text, language)), text


def test_who_decides_on_normalisation_and_its_language():
    assert spoken("5", normalizes=False) == spoken("5", normalize=False) == spoken("5", language="de") == "5"
    assert spoken("5", normalizes=False, normalize=True) == "five"
    assert spoken("5", language="zh-CN") == "五"
    with pytest.raises(InputError, match="Chinese and English, and the language is German"):
        spoken("5", language="de", normalize=True)
    request = Request("5", ref_text="有3个", normalize=True)
    assert rewrite(SimpleNamespace(), request)[0].ref_text == "有三个"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wetext", None)
    normalization.normalizer.cache_clear()
    with pytest.raises(InputError, match=r"npu-tts\[normalize\]"):
        spoken("No number yet")


def test_a_dictionary_replaces_the_longest_whole_word_once():
    words = {
        "AI": "A I",
        "AI Lab": "lab",
        "I": "eye",
        "行": "xing2",
        "银行": "yin2 hang2",
        "4S": "四S",
        "Yahoo! Mail": "mail",
    }
    text = "AI Lab, AIR, AI. Yahoo! Mail 去银行的4S店2次，行"
    assert spoken(text, dictionary=words) == "lab, AIR, A I. mail 去yin2 hang2的四S店两次，xing2"
    with pytest.raises(InputError, match="words replaced, the text has over 20,000"):
        spoken("a " * 99, dictionary={"a": "b" * 999})


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.txt", "# brands\nACME = Ack, me\n\n重庆=崇庆\n重庆=崇庆", "utf-8"),
        ("a.tsv", "word\treplacement\r\nACME\tAck, me\t\r\n\t\r\n重庆\t崇庆\r\n", "utf-16"),
        ("a.csv", '词,读音\rACME,"Ack, me"\r,\r重庆, 崇庆\r', "utf-8-sig"),
        ("a.csv", "ACME;Ack, me\n重庆;崇庆", "utf-8"),
        ("a.csv", 'Note,Replacement,Word\nnew,"Ack, me",ACME\n,崇庆,重庆', "utf-8"),
        ("a.json", '{\n "ACME": "Ack, me",\n\n "重庆": "崇庆"\n}', "utf-8-sig"),
    ],
)
def test_a_dictionarys_file(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert dict(open_dictionary(tmp_path / name).words) == {"ACME": "Ack, me", "重庆": "崇庆"}
    (tmp_path / name).write_text('{"a": "b"}')
    assert dict(open_dictionary(tmp_path / name).words) == {"a": "b"}, "a changed file is read again"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a=b\n\nc d", "Line 3 of the dictionary .* must be a word, '=' and its replacement"),
        (b"a,b\nc,d,e", "Line 2 .* must be a word"),
        (b"a=b\n=c", "Line 2 .* needs a word"),
        (b"a=b\na=c", "Line 2 .* replaces 'a' again"),
        (b'a,b\nc,"d', "Line 2 .* quotation marks"),
        (b'{\n\n"a": "b"\n"c": "d"}', "Line 4 .* not valid JSON"),
        (b'{"a": "b", "a": "c"}', "The entry 'a' .* again"),
        (b'{"a": ["b"]}', "The entry 'a' .* needs a replacement"),
        (rb'{"a": "b\u0000"}', "The entry 'a' .* control character"),
        (b'{"a":' * 9999, "must be one JSON object"),
        (b"a=b\n" + "重庆=崇庆".encode("gbk"), "Line 2 .* is not utf-8"),
        (b"a=1\nb=2\nc=3\nd=4", "Line 4 .* past the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_dictionary_names_the_place(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(dictionary, "MAX_ENTRIES", 3)
    (tmp_path / "words").write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_dictionary(tmp_path / "words")


@pytest.mark.parametrize(
    "text",
    [
        "<speak>Hi</speak>",
        '<?xml version="1.0"?>Hi',
        'Hi <break time="1s"/>',
        "Hi<BREAK />",
        "<emphasis>Hi</emphasis>",
        "<say-as interpret-as='digits'>1",
        '<mstts:express-as style="sad">Hi',
    ],
)
def test_ssml_is_refused(text):
    with pytest.raises(InputError, match=r"holds SSML \(.* at character \d+"):
        spoken(text)


def test_a_models_own_tags_are_not_ssml():
    text = "<strong>Hi</strong> <laughter>ha</laughter> <laugh> <break> <|zh|> [breath] a < b, <sub"
    assert spoken(text) == text
    assert spoken("<emphasis>Hi</emphasis>", count_tokens=lambda tag: 1) == "<emphasis>Hi</emphasis>"


@pytest.mark.parametrize("name", ["customvoice", "voxcpm-0.5b", "spark-tts"])
@pytest.mark.heavy
def test_each_model_reads_the_rewritten_text(on_cpu, name):
    model = on_cpu(name, batch_size=1, max_length=256)

    def prompt(text, of=model, **settings):
        return repr(of.plan(text, seed=1, **settings).prompts)

    assert prompt("2只") != prompt("两只") == prompt("2只", normalize=True), "no reference normalises by default"
    with_words = Synthesizer(model.frontend, model.engine, {"甲": "一", "乙": "二"})
    assert prompt("甲乙", with_words, dictionary={"乙": "三"}) == prompt("一三")
    for code in ("zh", "zh-CN", "ZH_Hans_CN", "cmn"):
        assert prompt("你好", language=code) == prompt("你好", language="Chinese")
    with pytest.raises(InputError, match="SSML"):
        model.speak("<speak>Hi</speak>")
