"""Runs Tokenspool in a user's folder, for the script that writes a release's fixture and the tests that open it."""

import json
import os
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import psutil

from tests.support.processes import Process, free_port, tokenspool, wait_until

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("releases/*/surface.json"))
ENGINE = "outside_engine:load"
# A stored webhook names its port, so this one is fixed. It lies below those of `free_port`.
WEBHOOK_PORT = 11_873


def variables(*packages):
    """Puts the outside engine within reach, and any folders of `packages` before the installed product."""
    folders = [*packages, HERE / "outside", os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))), "PYTHONDONTWRITEBYTECODE": "1"}


class Up(Process):
    """`tokenspool up` in a folder that holds `tokenspool.toml` and the data folder."""

    def __init__(self, folder, *flags, packages=()):
        self.folder = folder
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        super().__init__(tokenspool("up", f"--port={port}", *flags), folder / "up.log", variables(*packages))

    def wait_ready(self, workers):
        def ready():
            with suppress(httpx.HTTPError, FileNotFoundError):
                return [each["state"] for each in self.call("admin", "GET", "/v1/workers")["data"]].count("ready")

        self.wait_for(lambda: ready() == workers, f"{workers} workers are ready", timeout=90)

    def request(self, key, method, path, body=None, headers=None, **options):
        """The key `admin` stands for the one in the data folder."""
        key = (self.folder / "data/admin.key").read_text().strip() if key == "admin" else key
        headers = (headers or {}) | ({"Authorization": f"Bearer {key}"} if key else {})
        return self.http.request(method, path, json=body, headers=headers, **options)

    def call(self, key, method, path, body=None, headers=None, **options):
        """The reply to a request that must succeed: a value for JSON, a list for events, and otherwise text."""
        response = self.request(key, method, path, body, headers, **options)
        if not response.is_success:
            raise httpx.HTTPError(f"{method} {path} answered {response.status_code}: {response.text}")
        kind = response.headers["Content-Type"].partition(";")[0]
        if kind == "text/event-stream":
            return list(numbered_events(response.iter_lines()))
        return response.json() if kind == "application/json" else response.text

    def ended(self, key, path):
        """The job, response or batch at `path`, once it has ended."""

        def check():
            reply = self.call(key, "GET", path)
            return reply["status"] in ("completed", "incomplete", "failed", "cancelled", "expired") and reply

        return self.wait_for(check, f"{path} ends", timeout=60)

    def command_line(self, key, *words):
        env = self.env | {"TOKENSPOOL_URL": self.url} | ({"TOKENSPOOL_API_KEY": key} if key else {})
        done = subprocess.run(tokenspool(*words), cwd=self.folder, env=env, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def close(self):
        self.http.close()
        family = psutil.Process(self.pid).children(recursive=True) if self.alive else []
        super().close()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        print(self.log[-6000:])


def numbered_events(lines):
    """A stream's events, without those that have no place in its log, such as `queued`."""
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
            continue
        if "data" in fields:
            data = json.loads(fields["data"])
            if (number := data.get("sequence_number", fields.get("id"))) is not None:
                yield {"id": int(number), "event": fields["event"], "data": data}
        fields = {}


@contextmanager
def webhook_receiver(status):
    """Answers every webhook with `status`, and gives the list of their headers and bodies."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((dict(self.headers), self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    def listen():
        # Another run of these tests may hold the port for a while.
        with suppress(OSError):
            return HTTPServer(("127.0.0.1", WEBHOOK_PORT), Handler)

    with wait_until(listen, timeout=120, what=f"port {WEBHOOK_PORT} to be free") as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield received
        finally:
            server.shutdown()
