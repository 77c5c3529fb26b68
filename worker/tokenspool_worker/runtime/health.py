"""A worker's `/health` and `/ready`, for probes."""

import json
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tokenspool_shared.errors import StartError


def serve_health(host: str, port: int, is_ready: Callable[[], bool]) -> int:
    """Answer in the background, and give the port."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/health" or (path == "/ready" and is_ready()):
                code, status = 200, "ok"
            else:
                code, status = (503, "not ready") if path == "/ready" else (404, "not found")
            body = json.dumps({"status": status}).encode()
            self.send_response(code)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes are too frequent to log."""

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except OSError as error:
        raise StartError(f"Cannot serve /health on {host}:{port}: {error.strerror}. Set --health-port.") from error
    threading.Thread(target=server.serve_forever, args=(60,), name="health", daemon=True).start()
    return server.server_port
