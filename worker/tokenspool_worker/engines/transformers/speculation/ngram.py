"""Drafts by finding the end of a sequence earlier in it, and copying what followed."""

from tokenspool_worker.engines.transformers.sequence import Sequence
from tokenspool_worker.engines.transformers.speculation.guess import Guess, HitRate

# A match's length, and the first estimate of how often the token after such a match repeats.
_PRIORS = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.55, 6: 0.65, 8: 0.75, 12: 0.85, 20: 0.9}
_LONGEST = max(_PRIORS)


class NgramProposer:
    def __init__(self) -> None:
        rates = {length: (HitRate(prior),) for length, prior in _PRIORS.items()}
        self._rates = {n: rates[max(length for length in rates if length <= n)] for n in range(1, _LONGEST + 1)}
        # A character for each token, so that `str.rfind` does the search and no index is needed.
        self._texts: dict[str, str] = {}

    def propose(self, sequence: Sequence, count: int) -> list[Guess]:
        text = self._texts.get(sequence.id, "")
        text = self._texts[sequence.id] = text + "".join(map(chr, sequence.tokens[len(text) :]))
        matched, after = 0, len(text) - 1
        for length in _PRIORS:
            found = text.rfind(text[-length:], 0, after)
            if found < 0:
                break
            matched, after = length, found + length
        if not matched:
            return []
        # A match that runs into the end is a loop, which is expected to go round again.
        following = text[after : after + count]
        return [
            Guess(ord(following[index % len(following)]), self._rates[min(matched + index, _LONGEST)])
            for index in range(count)
        ]

    def forget(self, sequence_id: str) -> None:
        self._texts.pop(sequence_id, None)
