import math

import pytest

from tokenspool_worker.engines.transformers.speculation.estimates import StepCost


@pytest.mark.parametrize("free_tokens", [2, 8, 100])
def test_it_learns_a_machine_despite_a_bad_first_guess_and_stalls(free_tokens):
    cost = StepCost(8)
    for step in range(300):
        tokens = (1, 3, 256)[step % 3]
        cost.observe(tokens, 0.01 * math.hypot(1, tokens / free_tokens) * (100 if step % 50 == 0 else 1))
    for tokens in (1, 16, 256):
        assert cost.seconds(tokens) == pytest.approx(0.01 * math.hypot(1, tokens / free_tokens), rel=0.1)
