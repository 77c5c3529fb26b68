"""A real Redis, API processes and workers, started as users start them."""

import itertools
import json
import sys
from contextlib import suppress
from dataclasses import dataclass

import httpx

from tests.support.processes import Process, RedisServer, flags, free_port, tokenspool, wait_until

SCRIPTED = "tests.support.scripted_engine:load"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The smallest that makes correct tool calls.
TOOL_MODEL = "ibm-granite/granite-4.0-350m"


@dataclass
class Event:
    id: int | None
    type: str
    data: dict | str


def parse_events(lines):
    fields = {}
    for line in lines:
        if line and not line.startswith(":"):
            name, _, value = line.partition(":")
            fields[name] = value.removeprefix(" ")
        elif not line:
            if "data" in fields:
                data = fields["data"] if fields["data"] == "[DONE]" else json.loads(fields["data"])
                yield Event(int(fields["id"]) if "id" in fields else None, fields.get("event", "message"), data)
            fields = {}


def text_of(events, index=0):
    return "".join(event.data["text"] for event in events if event.type == "token" and event.data["index"] == index)


class Api(Process):
    """`http` is a client for this process. The other methods are short ways to call the job routes."""

    def __init__(self, log_path, settings, env, key):
        self.port = settings.setdefault("port", free_port())
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(base_url=self.url, timeout=120, headers=headers, limits=limits, trust_env=False)
        super().__init__(tokenspool("api", *flags(**settings)), log_path, env)

    def wait_ready(self):
        def ready():
            with suppress(httpx.TransportError):
                return self.http.get("/ready").status_code == 200

        self.wait_for(ready, "the API is ready")
        return self

    def submit(self, prompt="go", **body):
        body = body if {"messages", "input", "query"} & body.keys() else {"prompt": prompt, "max_tokens": 20} | body
        response = self.http.post("/v1/jobs", json=body)
        assert response.status_code == 202, response.text
        return response.json()

    def get(self, job):
        return self.http.get(f"/v1/jobs/{job['id']}").raise_for_status().json()

    def wait_job(self, job, seconds=110):
        job = self.http.get(f"/v1/jobs/{job['id']}", headers={"Prefer": f"wait={seconds}"}).raise_for_status().json()
        assert job["status"] not in ("queued", "running"), job
        return job

    def run(self, prompt="go", **body):
        return self.wait_job(self.submit(prompt, **body))

    def until(self, job, condition):
        """The job, once the condition holds for it."""
        return wait_until(lambda: condition(now := self.get(job)) and now, what=f"a state of {job['id']}")

    def cancel(self, job):
        return self.http.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status().json()

    def events(self, job, **options):
        with self.http.stream("GET", job["stream_url"], **options) as response:
            assert response.status_code == 200, response.read()
            yield from parse_events(response.iter_lines())

    def close(self):
        self.http.close()
        super().close()


class Worker(Process):
    def __init__(self, log_path, settings, env, python):
        self.name = settings["name"]
        self.health_url = f"http://127.0.0.1:{settings.setdefault('health_port', free_port())}"
        super().__init__(tokenspool("worker", *flags(**settings), python=python), log_path, env)

    def wait_ready(self, timeout=300):
        def ready():
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.health_url}/ready", verify=False, trust_env=False).status_code == 200

        self.wait_for(ready, "the worker is ready", timeout)
        return self


class Stack:
    """Keywords are settings, given as flags. Those given here go to every process."""

    def __init__(self, folder, *redis_options, **settings):
        self.folder = folder
        self.redis = RedisServer(folder / "redis", *redis_options)
        self.settings = {"redis_url": self.redis.url} | settings
        self.processes = [self.redis]
        self._numbers = itertools.count()

    def api(self, *, wait=True, env=None, key=None, **settings):
        """`key` is the one that the returned API's `http` client sends."""
        api = self.adopt(Api(self.folder / f"api-{next(self._numbers)}.log", self.settings | settings, env, key))
        return api.wait_ready() if wait else api

    def worker(self, model="scripted", *, engine=SCRIPTED, wait=True, env=None, python=sys.executable, **settings):
        """For a real model, give `engine="auto"` or an engine's name."""
        number = next(self._numbers)
        settings = self.settings | {"model": model, "engine": engine, "name": f"worker-{number}"} | settings
        worker = self.adopt(Worker(self.folder / f"worker-{number}.log", settings, env, python))
        return worker.wait_ready() if wait else worker

    def adopt(self, process):
        self.processes.append(process)
        return process

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            process.close()
            print(f"--- {process.log_path.name}\n{process.log[-3000:]}" if process is not self.redis else "")
