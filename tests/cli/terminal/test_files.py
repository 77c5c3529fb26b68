from pathlib import Path

import pytest

from tokenspool.terminal.files import read_text
from tokenspool_shared.errors import StartError

WESTERN = ["é", "año\n", "naïve\n", "£5\n", "It’s “fine”\n", "à la carte\n", "All is well.\n" * 30_000 + "Müller\n"]


def read(content, encoding=None):
    Path("in.txt").write_bytes(content)
    return read_text(Path("in.txt"), encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_without_a_note(encoding, capsys):
    for text in [*WESTERN, "", "Hi", "1+1 +AGE- ~{ab~}", "你好 😀", '<meta charset="windows-1252"> café']:
        assert read(text.encode(encoding)) == text
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        *((text, "cp1252", "Windows-1252") for text in WESTERN),
        ("review\nとても良い\n", "shift_jis", "CP932"),
        ("review\n这个产品很好\n", "gbk", "GB18030"),
        ("review\n아주 좋아요\n", "cp949", "CP949"),
        ("review\nTrès bon\n", "utf-16-be", "utf-16-be"),
        ("\x1b[31mFailed\x1b[0m\n", "ascii", "UTF-8"),
    ],
    ids=lambda value: value[:12],
)
def test_a_guessed_encoding_is_named_in_a_note(text, encoding, named, capsys):
    assert read(text.encode(encoding)) == text
    assert f"in.txt reads as {named}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "shown"),
    [("review\nОчень хорошо\n".encode("cp1251"), "'Î÷åíü õîðîøî'"), ("café\n".encode() + b"\xe9\n", "'cafÃ©'")],
)
def test_the_note_shows_a_wrong_guess(content, shown, capsys):
    read(content)
    assert f"reads as Windows-1252, as in {shown}. If that is wrong, give --encoding." in capsys.readouterr().err


def test_a_named_encoding_must_exist_and_fit():
    with pytest.raises(StartError, match="no encoding 'latin-99'"):
        read(b"a", "latin-99")
    with pytest.raises(StartError, match="line 3, is not valid UTF-8"):
        read("review\ncafé\n".encode() + b"\xe9\n", "utf-8")
