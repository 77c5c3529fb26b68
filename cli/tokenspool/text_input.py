"""Reading text from a file or a pipe, as people and their programs save it."""

import re
import sys
from pathlib import Path

from tokenspool.terminal import note
from tokenspool_shared.errors import StartError
from tokenspool_shared.text_files import binary_kind, unicode_encoding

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
    if kind := binary_kind(data):
        raise StartError(f"{name} is {kind}. Save it as CSV, JSON Lines or plain text.")
    # Each of several files that were joined keeps its byte-order mark, and DOS ends the result with Ctrl-Z.
    text = _decode(data, name, encoding).replace("\ufeff", "").removesuffix("\x1a")
    return re.sub(r"\r\r\n|\r\n?", "\n", text)


def piped_words() -> list[str]:
    return [] if sys.stdin.isatty() else read_text(None).split()


def _decode(data: bytes, name: str, chosen: str | None) -> str:
    encoding = chosen or unicode_encoding(data)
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


def _as_western_windows(data: bytes) -> str | None:
    """What Excel saves in the West, if the text looks it: a few accents and marks among ASCII letters.

    Other code pages read this way give long runs of accents, or symbols and rare letters inside words.
    """
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        return None
    return None if _MISREAD.search(text) else text
