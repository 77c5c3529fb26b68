"""The attempts that this worker holds."""

import threading
from collections.abc import Mapping

from tokenspool_shared.errors import Problem
from tokenspool_shared.store.jobs.claims import Claim


class Attempt:
    """One run of one job on this worker. It is over when the store says that its claim no longer stands."""

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        # The last event handed to the store.
        self.seq = claim.seq
        # False where the engine could not continue this job from its log.
        self.portable = True
        # When each preparation that is under way began. A prompt or a grammar can hang as a step can.
        self.preparing_since: list[float] = []
        self.problem: Problem | None = None
        self.status = "running"
        self.over = threading.Event()


class Attempts:
    def __init__(self) -> None:
        self._by_token: dict[str, Attempt] = {}

    def add(self, attempt: Attempt) -> None:
        self._by_token[attempt.claim.token] = attempt

    def all(self) -> list[Attempt]:
        return list(self._by_token.values())

    def end(self, statuses: Mapping[str, str]) -> None:
        for token, status in statuses.items():
            if attempt := self._by_token.pop(token, None):
                attempt.status = status
                attempt.over.set()
