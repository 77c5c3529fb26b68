"""The running totals behind the metrics. They live in Redis, so every API process reports the same figures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenspool_shared.store.database import AsyncDatabase
from tokenspool_shared.store.script import Script

_TOTALS, _ADD_REQUESTS = map(Script, ("fleet/totals", "fleet/add_requests"))

# As in `scripts/library/metrics.lua`.
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)

# A total's name, its label, and its subject: a model, or a request's method and route.
Field = tuple[str, str, str]
# Amounts by name, subject and label. A histogram's labels are `sum` and the one bucket that each value fell in.
Counts = Mapping[str, Mapping[str, Mapping[str, float]]]


@dataclass(frozen=True, slots=True)
class Totals:
    time: float
    redis_fill: float
    queue_ages: Mapping[str, float]
    counts: Counts

    def of(self, name: str, subject: str) -> Mapping[str, float]:
        return self.counts.get(name, {}).get(subject, {})


class TotalsStore:
    def __init__(self, database: AsyncDatabase) -> None:
        self._database = database

    async def read(self, models: Sequence[str]) -> Totals:
        time, fill, ages, of_jobs, of_requests = await self._database.run(_TOTALS, {"models": models})
        counts: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
        flat = of_jobs + of_requests
        for field, amount in zip(flat[::2], flat[1::2], strict=True):
            name, label, subject = field.decode().split("\t", 2)
            counts[name][subject][label] = float(amount)
        return Totals(float(time), float(fill), dict(zip(models, map(float, ages), strict=True)), counts)

    async def add_requests(self, process: str, lot: int, counts: Mapping[Field, float]) -> None:
        """`lot` rises from 1 within a process. Sending one again changes nothing."""
        fields = {"\t".join(field): amount for field, amount in counts.items()}
        await self._database.run(_ADD_REQUESTS, {"process": process, "lot": lot, "counts": fields})
