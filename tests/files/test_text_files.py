import gzip
import io
import random
import sys
from pathlib import Path

import pytest

from leadout.errors import LeadoutError
from leadout.files import read_text

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture
def read(tmp_path):
    def read(data, limit=10_000):
        (tmp_path / "text").write_bytes(data)
        return read_text(tmp_path / "text", limit=limit)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("text", ["A café 🙂\n  and 日本\n", "Привет, мир\n", ""])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_unicode_encoding_gives_the_same_text(read, encoding, mark, text, line_end):
    assert read((mark + text.replace("\n", line_end)).encode(encoding)) == text


@pytest.mark.parametrize(
    "text",
    ["```\n", "½", "°C", "### Top-nσ Sampling\n", "a\x1b[2Jb", "\x1b[1mé", "# coding: cp1252\né"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_untidy_unicode_is_never_taken_for_another_encoding(read, caplog, text, encoding):
    assert read(text.encode(encoding)) == text
    assert not caplog.text


@pytest.mark.parametrize("text", ["It’s “größer” – a café, 5 €, informação", "Äpfel\n", "“ok”"])
def test_windows_1252_is_read_with_a_warning(read, caplog, text):
    assert read(text.encode("cp1252")) == text
    assert "is read as Windows" in caplog.text


@pytest.mark.parametrize("english_rows", [0, 5000])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Почему небо голубое?", "cp1251"),
        ("Dlaczego niebo jest błękitne?", "cp1250"),
        ("Proč je nebe modré?", "cp1250"),
        ("Warum ist der Himmel schön blau?", "cp1252"),
        ("Γιατί ο ουρανός είναι μπλε;", "cp1253"),
        ("天空为什么是蓝色的？", "gbk"),
        ("日本語で答えてください", "shift-jis"),
        ("하늘은 왜 파란가요?", "cp949"),
    ],
)
def test_the_code_pages_that_excel_saves_in_are_read(read, caplog, text, encoding, english_rows):
    whole = "prompt\n" + "Why is the sky blue, and what makes a sunset red?\n" * english_rows + text
    assert read(whole.encode(encoding), limit=10**6) == whole
    assert text in caplog.text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(b"hello", mtime=0), "gzip"),
        (b"PK\x03\x04rest", "xlsx"),
        (random.Random(0).randbytes(4000), "binary"),
        (bytes(64), "binary"),
        (b"one stray\0 byte here", "binary"),
        ("Привет".encode("utf-16-le"), "unknown encoding"),
        ("hello".encode("utf-16")[:-1], "damaged"),
    ],
)
def test_what_is_not_text_is_refused_by_name(read, data, cause):
    with pytest.raises(LeadoutError, match=cause):
        read(data)


def test_the_limit_is_exact(read):
    assert read(b"12345", limit=5) == "12345"
    with pytest.raises(LeadoutError, match="limit of 5 bytes"):
        read(b"123456", limit=5)


@pytest.mark.parametrize("path", [None, Path("-")])
def test_stdin_is_read_and_never_past_the_limit(monkeypatch, path):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("hé\r\n".encode("utf-16"))))
    assert read_text(path, limit=100) == "hé\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"x" * 10_000)))
    with pytest.raises(LeadoutError, match="standard input is over the limit"):
        read_text(path, limit=100)
    assert sys.stdin.buffer.tell() == 101


def test_a_folder_or_a_missing_file_gives_one_line(tmp_path):
    with pytest.raises(LeadoutError, match="is a folder"):
        read_text(tmp_path, limit=10)
    with pytest.raises(LeadoutError, match="No such file") as caught:
        read_text(tmp_path / "two\nlines\x1b[2J", limit=10)
    assert str(caught.value).isprintable()
