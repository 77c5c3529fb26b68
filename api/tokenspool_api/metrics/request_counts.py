"""This process's HTTP requests, counted in memory and added to the fleet's totals from time to time."""

import asyncio
import logging
import secrets
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from starlette.routing import BaseRoute, Match, Route
from starlette.types import Scope

from tokenspool_api.http.gate import NOBODY
from tokenspool_shared.store.constants import BUCKETS
from tokenspool_shared.store.fleet.totals import Field, TotalsStore

logger = logging.getLogger(__name__)

_LABELS = (*map(str, BUCKETS), "+Inf")
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})


class RequestCounts:
    """Counts by route and status. No label comes from a request, so no client can add a series."""

    def __init__(self, store: TotalsStore) -> None:
        self._store = store
        self._process = secrets.token_hex(8)
        self._routes: list[Route] = []
        self._counts: dict[Field, float] = defaultdict(float)
        self._sequence = 0
        self._unconfirmed: dict[Field, float] = {}
        self._flushing = asyncio.Lock()

    def learn(self, routes: Iterable[BaseRoute]) -> None:
        """Routes by which to name the requests that are refused before they reach one."""
        self._routes += [route for route in routes if isinstance(route, Route)]

    def add(self, scope: Scope, status: int, seconds: float) -> None:
        route = scope.get("route") or next((r for r in self._routes if r.matches(scope)[0] == Match.FULL), None)
        method = scope["method"] if scope["method"] in _METHODS else "OTHER"
        subject = f"{method} {getattr(route, 'path_format', 'unmatched')}"
        self._counts["http_requests", str(status), subject] += 1
        self._counts["http_seconds", _LABELS[bisect_left(BUCKETS, seconds)], subject] += 1
        self._counts["http_seconds", "sum", subject] += seconds
        if logger.isEnabledFor(logging.DEBUG):
            job_id = scope.get("tokenspool.job_id") or scope.get("path_params", {}).get("job_id")
            owner = scope.get("tokenspool.caller", NOBODY).owner
            fields = {"route": subject, "status": status, "seconds": round(seconds, 4), "owner": owner}
            logger.debug("Request answered", extra=fields | ({"job_id": job_id} if job_id else {}))

    async def flush(self) -> bool:
        """Add the counts to the totals. Any that may not have arrived are first sent again, under their old number."""
        async with self._flushing:
            await self._send()
            if self._counts:
                self._sequence, self._unconfirmed, self._counts = self._sequence + 1, self._counts, defaultdict(float)
                await self._send()
        return False

    async def _send(self) -> None:
        if self._unconfirmed:
            await self._store.add_requests(self._process, self._sequence, self._unconfirmed)
            self._unconfirmed = {}
