"""Text files as people and their programs save them."""

import codecs
from collections.abc import Iterator

# UTF-32's mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BINARY = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
}
_SAMPLE_BYTES = 2**16
# DOS's `copy` ends a file with Ctrl-Z.
_PADDING = b" \t\r\n\f\v\x1a"


def binary_kind(start: bytes) -> str | None:
    """What a file that begins so is, where it is plainly not text."""
    return next((kind for magic, kind in _BINARY.items() if start.startswith(magic)), None)


def unicode_encoding(start: bytes) -> str:
    """The encoding that a byte-order mark names, or that the zero bytes of mostly ASCII text give away."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    sample = start[:_SAMPLE_BYTES]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > max(len(sample) / 10, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


class UnreadableText(Exception):
    """Reading cannot go on past `line`, or with None cannot begin."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class LineSplitter:
    """Turns a file's pieces into its numbered lines in UTF-8, without the blank ones. It holds one line at most.

    A line of a UTF-8 file is passed on unchecked, so that one bad line need not stop the reading.
    """

    def __init__(self, start: bytes, longest: int) -> None:
        """`start` is the file's first piece, which must be fed too."""
        if kind := binary_kind(start):
            raise UnreadableText(f"The file is {kind}. Save it as plain text.")
        self._encoding = unicode_encoding(start)
        self._decoder = codecs.getincrementaldecoder(self._encoding)("surrogatepass")
        self._longest = longest
        self._partial = bytearray()
        self._number = 1
        self._after_return = False

    def feed(self, piece: bytes, *, last: bool = False) -> Iterator[tuple[int, bytes]]:
        if data := self._as_utf8(piece, last):
            cut_in_crlf, self._after_return = self._after_return, data.endswith(b"\r")
            data = data.removeprefix(b"\n") if cut_in_crlf else data
        for part in data.splitlines(keepends=True):
            self._partial += part
            if len(self._partial) > self._longest + len(b"\r\n"):
                raise UnreadableText(f"The line is longer than the limit of {self._longest} bytes.", self._number)
            if part.endswith((b"\n", b"\r")):
                yield from self._end_line()
        if last:
            yield from self._end_line()

    def _end_line(self) -> Iterator[tuple[int, bytes]]:
        # Files that were joined end to end keep a byte-order mark at each seam.
        line = bytes(self._partial).removeprefix(codecs.BOM_UTF8).strip(_PADDING)
        self._partial.clear()
        self._number += 1
        if line:
            yield self._number - 1, line

    def _as_utf8(self, piece: bytes, last: bool) -> bytes:
        if self._encoding == "utf-8":
            return piece
        try:
            return self._decoder.decode(piece, last).encode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            message = f"The file begins as {self._encoding.upper()}, but does not go on so. Save all of it as UTF-8."
            raise UnreadableText(message) from None
