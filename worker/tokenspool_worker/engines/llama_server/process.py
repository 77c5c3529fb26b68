"""One run of llama-server, on a private port."""

import logging
import os
import re
import secrets
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Sequence

import httpx

from tokenspool_shared.watchdog import Watchdog

log = logging.getLogger("tokenspool_worker.llama_server")

_LEVEL = re.compile(r"[\d.]+ ([DIWE]) ")


class ServerProcess:
    """It listens on loopback only, behind a key that never leaves this process and the child's environment."""

    def __init__(self, command: Sequence[str]) -> None:
        key, port = secrets.token_urlsafe(), _free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.headers = {"Authorization": f"Bearer {key}"}
        self._healthy = False
        self._tail: deque[str] = deque(maxlen=8)
        self._child = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | {"LLAMA_API_KEY": key},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # Ctrl-C is for the worker, which needs the server while it drains.
            start_new_session=True,
        )
        self._watchdog = Watchdog([[self._child.pid]])
        self._relay = threading.Thread(target=self._relay_log, name="llama-server-log", daemon=True)
        self._relay.start()

    def wait_until_healthy(self) -> bool:
        """False if it exited first. A large model on a slow disk may take any time."""
        with httpx.Client(headers=self.headers, trust_env=False, verify=False) as client:
            while not self.has_exited(within=0.05):
                try:
                    if client.get(f"{self.url}/health").is_success:
                        self._healthy = True
                        return True
                except httpx.TransportError:
                    continue
        return False

    def has_exited(self, *, within: float = 0) -> bool:
        try:
            self._child.wait(within)
        except subprocess.TimeoutExpired:
            return False
        return True

    def wait(self) -> None:
        self._child.wait()

    def kill(self) -> None:
        # It holds nothing worth saving, and on SIGTERM it would wait for its open streams.
        self._child.kill()

    def stop(self) -> str:
        """End it, if it still runs, and say how it ended."""
        self.kill()
        self.wait()
        self._watchdog.close()
        self._relay.join(5)
        return f"It ended with status {self._child.returncode}, and its log with:\n" + "\n".join(self._tail)

    def _relay_log(self) -> None:
        assert self._child.stdout is not None
        with self._child.stdout as lines:
            for line in filter(None, map(str.rstrip, lines)):
                self._tail.append(line)
                marked = _LEVEL.match(line)
                if marked and marked[1] == "E":
                    log.error("%s", line)
                else:
                    # Once it serves, it writes a dozen lines for every request.
                    log.log(logging.DEBUG if self._healthy else logging.INFO, "%s", line)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port
