"""The tokens that llama-server leaves out of its stream.

It sends nothing for a token that ends inside a character. The event that completes the character has all the text,
but only the last token's id. The others are needed for usage and to continue elsewhere, so they are found again.
"""

from tokenspool_worker.text.tokenizer import Tokenizer


class UnsentTokens:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        pieces = ((tokenizer.token_bytes(token), token) for token in range(vocab_size))
        self._fragments = {piece: token for piece, token in pieces if not _is_text(piece)}
        self._longest = max(map(len, self._fragments), default=0)

    def before(self, token: int, text: str, count: int) -> list[int]:
        """The tokens that spell `text` together with `token`: `count` of them if that can be, or else the fewest."""
        if text.isascii():
            return []
        piece, data = self._tokenizer.token_bytes(token), text.encode()
        if not data.endswith(piece):
            piece = piece.decode(errors="replace").encode()
        missing = data.removesuffix(piece) if data.endswith(piece) else b""
        # spellings[n] has, for each possible number of tokens, one way to spell the first n bytes.
        spellings: list[dict[int, list[int]]] = [{0: []}]
        for end in range(1, len(missing) + 1):
            spellings.append({})
            for start in range(max(0, end - self._longest), end):
                fragment = self._fragments.get(missing[start:end])
                if fragment is not None:
                    spellings[end] |= {n + 1: [*ids, fragment] for n, ids in spellings[start].items()}
        ways = spellings[-1]
        if not ways:
            # The model broke a character off, and llama-server replaced its bytes.
            return self._tokenizer.encode(missing.decode(errors="replace"), add_special_tokens=False)
        return ways.get(count, ways[min(ways)])


def _is_text(piece: bytes) -> bool:
    return piece.decode(errors="ignore").encode() == piece
