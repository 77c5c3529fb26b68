import codecs

import pytest

from tokenspool_shared.text_files import LineSplitter, UnreadableText

# U+010A and U+0D0A hold the bytes of line ends in UTF-16.
LINES = [(1, "première 😀"), (3, "\u010a \u0d0a \u2028 \x85"), (4, "last")]


def split(data, size, longest=100):
    splitter = LineSplitter(data, longest)
    found = [line for at in range(0, len(data), size) for line in splitter.feed(data[at : at + size])]
    return [(number, line.decode()) for number, line in (*found, *splitter.feed(b"", last=True))]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
    ],
)
def test_lines_and_numbers_are_the_same_wherever_the_pieces_are_cut(mark, encoding, newline):
    text = newline.join([LINES[0][1], " \t", LINES[1][1], LINES[2][1]])
    for ending in ("", newline, newline * 3):
        for size in (1, 2, 3, 5, 1000):
            assert split(mark + (text + ending).encode(encoding), size) == LINES


def test_a_long_line_is_refused_by_its_number():
    with pytest.raises(UnreadableText, match="limit of 10 bytes") as caught:
        split(b"short\n\n" + b"x" * 50, 4, longest=10)
    assert caught.value.line == 3
