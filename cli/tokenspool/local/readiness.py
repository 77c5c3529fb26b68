"""Follows the services from their start until they are all ready."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import httpx

from tokenspool.local.child import Child
from tokenspool.local.worker_plan import PlannedWorker

_ASK_EVERY_S = 0.25
_REMIND_EVERY_S = 10


class Readiness:
    """`api` holds the admin key. Download bars and the stages of a load come from the workers' own output."""

    def __init__(
        self,
        api: httpx.Client,
        ready_with_api: list[Child],
        workers: Mapping[str, tuple[PlannedWorker, Child]],
        say: Callable[[str], None],
    ) -> None:
        self._api = api
        self._ready_with_api = ready_with_api
        self._loading = dict(workers)
        self._say = say
        self._began = self._asked = self._reminded = time.monotonic()

    def all_ready(self) -> bool:
        now = time.monotonic()
        if now - self._asked < _ASK_EVERY_S:
            return False
        self._asked = now
        reports = self.listing("/v1/workers")
        if reports is not None:
            self._note(reports, now - self._began)
            if not self._loading:
                return True
        if now - self._reminded > _REMIND_EVERY_S:
            self._reminded = now
            models = sorted({worker.model.given for worker, _ in self._loading.values()})
            doing = "waiting for the API and Redis" if reports is None else f"loading {', '.join(models)}"
            self._say(f"Still {doing} ({now - self._began:.0f} s).")
        return False

    def listing(self, route: str) -> list[dict[str, Any]] | None:
        try:
            return list(self._api.get(route).raise_for_status().json()["data"])
        except httpx.HTTPError:
            return None

    def _note(self, reports: list[dict[str, Any]], elapsed: float) -> None:
        if self._ready_with_api:
            for child in self._ready_with_api:
                child.has_been_ready = True
            self._ready_with_api = []
            if self._loading:
                self._say(
                    f"The API is up at {str(self._api.base_url).rstrip('/')}. Jobs queue until a worker is ready."
                )
        for report in reports:
            if report["state"] == "ready" and report["name"] in self._loading:
                _, child = self._loading.pop(report["name"])
                child.has_been_ready = True
                self._say(f"Worker {report['name']} serves {report['model']} ({elapsed:.0f} s).")
