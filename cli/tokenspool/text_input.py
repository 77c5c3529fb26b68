"""Reading text from a file or a pipe, as people and their programs save it."""

import codecs
import re
import sys
from pathlib import Path

from tokenspool.terminal import note
from tokenspool_shared.errors import StartError

# UTF-32's mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
}
_SAMPLE_BYTES = 2**16
_MISREAD = re.compile(
    r"[^\x00-\x7f]{4}|[ÃÂ][^\x00-\x7f]|[a-z][À-Þ]|[ƒˆ˜ŽžŠšðýþÐÝÞ¤¦¨¯¸]|[A-Za-z]{2}[³¹]|[A-Za-z][¡-¬®-³µ-¿†‡‰‹›™][a-z]"
)


def read_text(path: Path | None, encoding: str | None = None) -> str:
    """The text of a file, or of standard input for `None`, with every line ended by `\\n`."""
    name = str(path or "Standard input")
    try:
        data = path.read_bytes() if path else sys.stdin.buffer.read()
    except OSError as error:
        raise StartError(f"Cannot read {name}: {error.strerror}.") from None
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise StartError(f"{name} is {kind}. Save it as CSV, JSON Lines or plain text.")
    # Files that were joined end to end keep a byte-order mark at each seam.
    return re.sub(r"\r\n?", "\n", _decode(data, name, encoding).replace("\r\r\n", "\n")).replace("\ufeff", "")


def piped_words() -> list[str]:
    return [] if sys.stdin.isatty() else read_text(None).split()


def _decode(data: bytes, name: str, chosen: str | None) -> str:
    encoding = chosen or _unicode_encoding(data)
    try:
        return data.decode(encoding)
    except LookupError:
        raise StartError(f"There is no encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding, "replace")
    if encoding == "utf-8" and not chosen and before.isascii() and (text := _as_western_windows(data)):
        note(f"{name} is not UTF-8, and reads as Windows-1252. If that is wrong, give --encoding.")
        return text
    raise StartError(
        f"{name}, line {before.count(chr(10)) + 1}, is not valid {encoding.upper()}. "
        "Save it as UTF-8, or name its encoding, as in `tokenspool batch --encoding cp1251`."
    )


def _unicode_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    sample = data[:_SAMPLE_BYTES]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > max(len(sample) / 10, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _as_western_windows(data: bytes) -> str | None:
    """What Excel saves in the West, if the text looks it: a few accents and marks among ASCII letters.

    Other code pages read this way give long runs of accents, or symbols and rare letters inside words.
    """
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        return None
    return None if _MISREAD.search(text) else text
