"""Running the command: in this process where that is enough, and `tokenspool up` as a process."""

import io
import json
import re
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from unittest import mock

import httpx
import psutil

from tests.support.processes import Process, flags, free_port, tokenspool, wait_until
from tests.support.stack import SCRIPTED
from tokenspool import Client
from tokenspool.main import main


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json_lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


def run(*words, stdin=b"", status=0):
    piped = io.TextIOWrapper(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin), "utf-8")
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err, mock.patch("sys.stdin", piped):
        try:
            code = main([str(word) for word in words])
        except SystemExit as exit_:
            code = exit_.code
    ran = Ran(code, out.getvalue(), err.getvalue())
    assert ran.status == status, ran
    return ran


def running(processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_running(process)]


class Up(Process):
    """`tokenspool up` on the scripted engine, with its data in `folder / "data"`."""

    def __init__(self, folder, *, env=None, command=None, **settings):
        self.port = settings.setdefault("port", free_port())
        self.url = f"http://127.0.0.1:{self.port}"
        self.data = folder / "data"
        self.client = Client(self.url)
        defaults = {"model": "scripted", "engine": SCRIPTED, "data_dir": self.data, "flower": False}
        words = flags(**defaults | settings)
        log_path = folder / f"up-{len(list(folder.glob('up-*.log')))}.log"
        super().__init__([*(command or tokenspool(python=sys.executable)), "up", *words], log_path, env)

    def wait_says(self, text):
        self.wait_for(lambda: text in self.log, f"it says {text!r}")
        return self

    def wait_ready(self):
        return self.wait_says("\n  curl ")

    def shown(self, label):
        return re.search(rf"^  {label} +(.*)$", self.log, re.MULTILINE)[1]

    def family(self):
        return psutil.Process(self.pid).children(recursive=True)

    def child(self, word):
        [found] = [child for child in running(self.family()) if any(word in part for part in child.cmdline()[:5])]
        return found

    def get(self, path, **options):
        return httpx.get(self.url + path, trust_env=False, **options)

    def close(self):
        self.client.close()
        family = self.family() if self.alive else []
        super().close()
        wait_until(lambda: not running(family), what="the services to stop")
        print(self.log[-6000:])
