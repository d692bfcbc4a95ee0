import pytest

from npu_tts import InputError
from npu_tts.engine import textfile

TEXT = "Hello, there\n\n  你好 [b]世界[/b]\u2028!  \n"
LINES = [(1, "Hello, there"), (3, "你好 [b]世界[/b]\u2028!")]


def read(folder, data, encoding=None):
    (folder / "in.txt").write_bytes(data)
    return textfile.read_lines(folder / "in.txt", encoding)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_marks_and_line_ends(tmp_path, encoding, newline):
    assert read(tmp_path, ("\ufeff" + TEXT.replace("\n", newline)).encode(encoding)) == LINES


@pytest.mark.parametrize(
    "text",
    ["你好", "今天天气很好", "你好，世界。\r\n\r\n第二行：iPhone 15，￥3.5！", "王堃说，明天下午三点在北京见。"],
)
def test_gbk_is_refused_with_the_flag_that_reads_it(tmp_path, text):
    with pytest.raises(InputError, match="--encoding gbk"):
        read(tmp_path, text.encode("gbk"))
    assert read(tmp_path, text.encode("gbk"), "gbk") == read(tmp_path, text.encode())


def test_a_mark_wins_over_the_flag(tmp_path):
    assert read(tmp_path, "你好".encode("utf-8-sig"), "gbk") == [(1, "你好")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("今天天氣很好，我們去公園。", "big5"),
        ("今天天氣很好，我們去公園。", "gbk"),
        ("こんにちは、世界。", "shift_jis"),
        ("今日は天気がいいです。", "euc_jp"),
        ("안녕하세요. 반갑습니다.", "euc_kr"),
        ("It’s a naïve idea", "cp1252"),
        ("Größe, informação", "cp1252"),
        ("привет", "cp1251"),
    ],
)
def test_another_encoding_is_read_when_named_and_never_taken_for_gbk(tmp_path, text, encoding):
    data = f"Hi\n{text}".encode(encoding)
    data.decode("gb18030")  # so a plain fallback would misread it
    assert read(tmp_path, data, encoding) == [(1, "Hi"), (2, text)]
    with pytest.raises(InputError, match=r"Line 2 .* is not utf-8.*--encoding gbk"):
        read(tmp_path, data)


def test_what_editors_leave_behind_is_not_spoken(tmp_path):
    assert read(tmp_path, "Hello\xa0there\u200b\r\n\x1a".encode()) == [(1, "Hello there")]


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (b" \r\n\n", None, "holds no text"),
        (b"H\0i\0", None, "NUL"),
        (b"Hi", "nope", "Unknown"),
        (b"Hi\n\x1b[32mHello", None, "Line 2 .* control character"),
        ("今日".encode("iso2022_jp"), None, "control character"),
        (("今天天气很好。" * 5 + "\n").encode("gbk") + "你好".encode(), None, "Line 1 .* not utf-8"),
        (b"\xef\xbb\xbf" + "a今天天气很好。".encode("gbk"), None, "not utf-8"),
        (b"a" * 99, None, "larger"),
    ],
)
def test_refusals(tmp_path, monkeypatch, data, encoding, message):
    monkeypatch.setattr(textfile, "MAX_BYTES", 98)
    with pytest.raises(InputError, match=message):
        read(tmp_path, data, encoding)
