"""A stretch of one sequence, as a job of ExLlamaV2's generator."""

import logging
from typing import Any

import torch
from exllamav2.generator import ExLlamaV2DynamicJob

from tokenspool_shared.errors import Problem, Refusal
from tokenspool_worker.engines.exllamav2.salting import salted
from tokenspool_worker.engines.interface import Update
from tokenspool_worker.engines.transformers.continuation import Continuation
from tokenspool_worker.engines.transformers.logits import Logits

log = logging.getLogger(__name__)

# A job takes its pages up front. One that could run to the context's end would keep all the others waiting.
STRETCH_TOKENS = 512


class Job(ExLlamaV2DynamicJob):  # type: ignore[misc]
    """It samples as the `transformers` engine does. ExLlamaV2's sampler could restore neither noise nor a grammar."""

    def __init__(self, continuation: Continuation, salt: str, *, draft_tokens: int, vocab_size: int) -> None:
        self.continuation = continuation
        self.salt = salt
        self.ended = False
        self._vocab_size = vocab_size
        self._updates: list[Update] = []
        self._drafts_reported = (0, 0)
        # The generator stops short by the length of a draft.
        most = min(continuation.remaining, STRETCH_TOKENS) + draft_tokens
        super().__init__(salted(continuation.sequence.tokens, salt), max_new_tokens=most)

    def receive_logits(self, logits: torch.Tensor) -> tuple[torch.Tensor, Any, Any, Any, bool]:
        """The token drawn from logits [1, 1, padded vocabulary], three unused outputs, and whether it is the last."""
        sequence = self.continuation.sequence
        sequence.cached = self.cached_pages * self.generator.page_size + self.cached_tokens
        try:
            update = self.continuation.extend(Logits(logits[0, :, : self._vocab_size]), 0, ())
        except Refusal as refusal:
            update = Update(sequence.id, error=refusal.problem)
        except Exception:
            log.exception("Sequence %s failed", sequence.id)
            problem = Problem(code="engine_error", message="Sampling failed. See the worker's log.", status=500)
            update = Update(sequence.id, error=problem)
        self._updates.append(update)
        self.ended = bool(update.finish or update.error)
        return torch.tensor([sequence.tokens[-1:]]), None, None, None, self.ended

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        if not updates:
            return []
        drafted, accepted = self._drafts_reported
        self._drafts_reported = (self.accepted_draft_tokens + self.rejected_draft_tokens, self.accepted_draft_tokens)
        drafts = Update(
            self.continuation.sequence.id,
            drafted_tokens=self._drafts_reported[0] - drafted,
            accepted_tokens=self._drafts_reported[1] - accepted,
        )
        return [drafts, *updates]
