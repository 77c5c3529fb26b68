import pytest

from tokenspool_worker.engines.decoding.sequence import Sequence
from tokenspool_worker.engines.transformers.speculation.proposers import NgramProposer


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], [3, 4, 5]),
        ([1, 5, 0, 1, 6, 7, 8, 1], [6, 7, 8]),
        ([1, 2, 1, 2], [1, 2, 1]),
        ([0xD800, 250_000, 3, 4, 0xD800], [250_000, 3, 4]),
    ],
)
def test_it_copies_what_followed_the_longest_and_then_latest_match(tokens, expected):
    assert [guess.token for guess in NgramProposer().propose(Sequence("a", tokens, 0), 3)] == expected
