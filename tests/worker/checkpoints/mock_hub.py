"""The few routes of the Hub that downloads and uploads use, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

TOKEN = "hf_madeUpForTheseTests"


class MockHub:
    def __init__(self):
        self.address = ""
        self.commits = {}  # (repo, revision) -> commit
        self.files = {}  # (repo, commit) -> {name: bytes}
        self.gated = set()
        self.private = {}
        self.downloads = []
        self.requests = 0
        self.down = False

    def publish(self, repo, files, revision="main"):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[repo, revision] = self.commits[repo, commit] = commit
        self.files[repo, commit] = dict(files)
        return commit

    def answer(self, method, path, authorized, body):
        """Status, headers and body."""
        self.requests += 1
        if self.down:
            return 503, {}, b""
        if method == "POST":
            return self._write(path, body) if authorized else (401, {}, b"")
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        route = info or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if not route or not any(repo == route[1] for repo, _ in self.commits):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        repo, commit = route[1], self.commits.get((route[1], route[2] or "main"))
        if commit is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.files[repo, commit]
        if info:
            return 200, {}, {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if repo in self.gated and not authorized:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if method == "GET":
            self.downloads.append(route[3])
        content = files[route[3]]
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content

    def _write(self, path, body):
        if path == "/api/repos/create":
            wish = json.loads(body)
            repo = f"{wish['organization']}/{wish['name']}"
            self.private[repo] = wish.get("private", wish.get("visibility") == "private")
            return 200, {}, {"url": f"{self.address}/{repo}"}
        repo, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/main", path).groups()
        if action == "preupload":
            modes = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
            return 200, {}, {"files": modes}
        lines = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        commit = self.publish(repo, {line["path"]: base64.b64decode(line["content"]) for line in lines})
        return 200, {}, {"commitUrl": f"{self.address}/{repo}/commit/{commit}", "commitOid": commit}


@contextmanager
def serve_hub(monkeypatch, home):
    """A running mock, with the Hub's client pointed at it and away from the user's cache and token."""
    hub = MockHub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            authorized = self.headers.get("Authorization") == f"Bearer {TOKEN}"
            status, headers, content = hub.answer(self.command, unquote(urlsplit(self.path).path), authorized, body)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(content))}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_GET = do_HEAD = do_POST = respond

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        for name, value in {
            "ENDPOINT": hub.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
