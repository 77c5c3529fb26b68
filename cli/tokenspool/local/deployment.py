"""Starts every service of one machine, in order, and keeps them running."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from tokenspool.addresses import accepts_connections, available_port, http_url
from tokenspool.local import private_redis
from tokenspool.local.child import Child
from tokenspool.local.data_folder import DataFolder, data_path, locked_folder
from tokenspool.local.readiness import Readiness
from tokenspool.local.services import Services
from tokenspool.local.supervisor import Supervisor
from tokenspool.local.welcome import curl_line, welcome
from tokenspool.local.worker_plan import Model, PlannedWorker
from tokenspool_shared.settings.api import ApiSettings
from tokenspool_shared.settings.flower import FlowerSettings
from tokenspool_shared.settings.local import LocalSettings

_BEYOND_GRACE_S = 5


@dataclass(frozen=True)
class Deployment:
    """`flags` are the settings given on the command line, which the services cannot read for themselves."""

    local: LocalSettings
    api: ApiSettings
    flower: FlowerSettings
    models: list[Model]
    workers: list[PlannedWorker]
    flags: Mapping[str, object] = field(repr=False)
    config_file: Path | None

    def run(self) -> None:
        """Returns once a signal has stopped everything."""
        program = None if "redis_url" in self.api.model_fields_set else private_redis.find_redis()
        with locked_folder(data_path(self.local.data_dir)) as folder:
            port = available_port(self.api.host, self.api.port)
            with Supervisor(self.api.grace_period + _BEYOND_GRACE_S, folder.lock_fd, _say) as supervisor:
                if self._start(supervisor, folder, program, port):
                    supervisor.run_until(lambda: False)
                _say("Stopping. Unfinished jobs go on at the next start.")

    def _start(self, supervisor: Supervisor, folder: DataFolder, redis_program: str | None, port: int) -> bool:
        flower_port = self._flower_port()
        admin_key = self.api.admin_key.get_secret_value() if self.api.admin_key else folder.admin_key()
        overrides = {**self.flags, "admin_key": admin_key}
        ready_with_api: list[Child] = []
        if redis_program:
            on_cpu = any(worker.on_cpu for worker in self.workers)
            redis = private_redis.prepare_redis(redis_program, folder, self.local, model_on_cpu=on_cpu)
            overrides |= {"redis_url": redis.url, "redis_password": redis.password}
            _say(f"Starting Redis in {folder.path} (appendfsync {redis.fsync}).")
            ready_with_api.append(supervisor.start(redis.service))
            if not supervisor.run_until(lambda: accepts_connections(private_redis.HOST, redis.port)):
                return False
        else:
            _say("Using the Redis that redis_url names.")

        services = Services(overrides, self.config_file, self.api.log_file)
        flower_url = http_url(self.flower.flower_host, flower_port) if flower_port else None
        names = [model.settings.public_name for model in self.models]
        ready_with_api.append(supervisor.start(services.api(self.api, port, names, flower_url)))
        workers = {}
        for index, worker in enumerate(self.workers):
            _say(f"Worker {worker.name} is loading {worker.model.given}. A model is downloaded on first use.")
            workers[worker.name] = worker, supervisor.start(services.worker(worker, index))
        flower = supervisor.start(services.flower(flower_port)) if flower_port else None

        url = http_url(self.api.host, port)
        headers = {b"Authorization": f"Bearer {admin_key}".encode()}
        with httpx.Client(base_url=url, headers=headers, timeout=2, trust_env=False) as api:
            readiness = Readiness(api, ready_with_api, workers, _say)
            if not supervisor.run_until(readiness.all_ready):
                return False
            kinds = {model["id"]: model.get("kind") for model in readiness.listing("/v1/models") or []}
        if flower and flower_port:
            address = httpx.URL(http_url(self.flower.flower_host, flower_port)).host
            if not supervisor.run_until(lambda: flower.given_up or accepts_connections(address, flower_port)):
                return False
            flower.has_been_ready = True
            flower_url = None if flower.given_up else flower_url

        key_file = None if self.api.admin_key else folder.admin_key_file
        example = curl_line(url, names[0], kinds.get(names[0]), needs_key=_needs_key(url), key_file=key_file)
        places = {"Flower": flower_url, "Data": folder.path, "Admin key": key_file and f"in {key_file}"}
        print(welcome(url, places, example), flush=True)
        return True

    def _flower_port(self) -> int | None:
        if not self.local.flower:
            return None
        wanted = self.flower.flower_port if "flower_port" in self.flower.model_fields_set else 0
        return available_port(self.flower.flower_host, wanted, "--flower-port")


def _needs_key(url: str) -> bool:
    """Keys may be in the settings or stored in Redis, so the API is asked."""
    try:
        return httpx.get(f"{url}/v1/models", trust_env=False).status_code == httpx.codes.UNAUTHORIZED
    except httpx.HTTPError:
        return False


def _say(message: str) -> None:
    # A closed terminal must not keep the services from stopping in order.
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)
