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


def test_another_encoding_is_read_when_named_and_never_guessed(tmp_path):
    assert read(tmp_path, TEXT.encode("gb18030"), "gb18030") == LINES
    with pytest.raises(InputError, match=r"Line 3 .* is not utf-8.*--encoding gbk"):
        read(tmp_path, TEXT.encode("gb18030"))


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (b" \r\n\n", None, "holds no text"),
        (b"H\0i\0", None, "NUL"),
        (b"Hi", "nope", "Unknown"),
        (b"a" * 99, None, "larger"),
    ],
)
def test_refusals(tmp_path, monkeypatch, data, encoding, message):
    monkeypatch.setattr(textfile, "MAX_BYTES", 98)
    with pytest.raises(InputError, match=message):
        read(tmp_path, data, encoding)
