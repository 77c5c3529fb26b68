"""A webhook receiver on loopback."""

import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.processes import wait_until

Received = namedtuple("Received", "path headers body")
HANG = object()


class Receiver(ThreadingHTTPServer):
    """Answers with each of `statuses` in turn, and then with 204."""

    def __init__(self, *statuses, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        self.statuses = list(statuses)
        self.received = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def wait(self, count):
        wait_until(lambda: len(self.received) >= count, what=f"{count} deliveries")
        return self.received

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.statuses.pop(0) if self.server.statuses else 204
        self.server.received.append(Received(self.path, dict(self.headers), body))
        if status is HANG:
            self.server.closing.wait()
            return
        self.send_response(status)
        self.send_header("Location", f"{self.server.url}/moved")
        self.end_headers()

    def log_message(self, *_):
        pass
