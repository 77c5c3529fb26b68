"""The bytes that each token of a Hub tokenizer stands for."""

import re
from collections.abc import Callable, Mapping

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SPACE_MARK = "▁"


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others, in order, from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


def token_table(
    vocabulary: Mapping[str, int], added: Mapping[int, str], join: Callable[[list[str]], str]
) -> dict[int, bytes]:
    """Each token as it reads in the middle of a text. `join` is the tokenizer's own decoder, which shows its kind."""
    if join(["a", "Ġb"]) == "a b":
        spell = _byte_level
    elif join(["a", f"{_SPACE_MARK}b"]) == "a b":
        spell = _sentencepiece
    else:
        anchor = join(["a"])

        def spell(token: str) -> bytes:
            return join(["a", token]).removeprefix(anchor).encode()

    table = {token_id: spell(token) for token, token_id in vocabulary.items()}
    if spell is _byte_level:
        table |= {token_id: token.encode() for token_id, token in added.items()}
    return table


def _byte_level(token: str) -> bytes:
    try:
        return bytes(map(_ALPHABET.__getitem__, token))
    except KeyError:
        return token.encode()


def _sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace(_SPACE_MARK, " ").encode()
