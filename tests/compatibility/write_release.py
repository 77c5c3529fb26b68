"""Has a release write its fixture: `python -m tests.compatibility.write_release CHECKOUT NAME`.

CHECKOUT is a folder with that release's source, and its dependencies must be installed. `releases/NAME/` gets:

    surface.json    the release's routes, commands, settings and Python names
    stored/         a user's folder after a crash: tokenspool.toml, the data folder, and a `tokenspool batch` run
    source.tar.xz   the release's packages, which the tests run beside the present ones
    expected.json   what the release answered about those, and how the unfinished work must end

Add a fixture for each release, and never write an old one again. Its keys open nothing but itself, and its Redis files
need Redis 7 or newer, or Valkey.

The fixture must open in any year, so it is kept for a century. A batch's window cannot be asked to last that long, so
the end of each unfinished batch's window is moved in Redis. That is the only value that the release does not write.
"""

import argparse
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import psutil
import redis

from tests.compatibility.running import HERE, Up, variables, webhook_receiver
from tests.compatibility.scenario import CENTURY_S, CONFIG, SLOTS, Scenario
from tests.compatibility.surface import as_json
from tests.support.processes import wait_until

# The kinds of Redis keys that hold nothing of a user's, and may expire.
BRIEF_KEYS = {"worker", "queue", "affinity", "rate", "http-lot"}


def crash(up, batch_ids):
    """Kills every process with no warning, and Redis last."""
    config = dict(line.split(" ", 1) for line in (up.folder / "data/redis/redis.conf").read_text().splitlines())
    with redis.Redis("127.0.0.1", int(config["port"]), password=config["requirepass"], protocol=2) as store:
        # Redis compacts its log by itself once it is large. Uncompressed, it can be searched for this machine's names.
        store.config_set("rdbcompression", "no")
        store.bgrewriteaof()
        wait_until(lambda: store.info("persistence")["aof_rewrites"] and not store.info()["aof_rewrite_in_progress"])
        server = psutil.Process(store.info("server")["process_id"])
        up.signal(signal.SIGSTOP)
        for process in psutil.Process(up.pid).children():
            if process != server:
                process.kill()
        for batch_id in batch_ids:
            assert store.hset(f"tokenspool:batch:{batch_id}", "expires_at", int(time.time()) + CENTURY_S) == 0
        brief = {name.decode().split(":")[1] for name in store.scan_iter() if 0 <= store.ttl(name) < CENTURY_S / 2}
        assert brief <= BRIEF_KEYS, f"{brief - BRIEF_KEYS} will have expired when the fixture is opened"
    server.kill()


def check_anonymous(folder, *paths):
    host = rb"(?<![\w-])" + re.escape(socket.gethostname().encode()) + rb"(?![\w-])"
    names = re.compile(b"|".join([host, *(re.escape(bytes(path)) for path in paths)]))
    for file in folder.rglob("*"):
        found = file.is_file() and names.search(file.read_bytes())
        assert not found, f"{file} names this machine: {found[0]}"


def pack_source(packages, target):
    def kept(entry):
        entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "", "", 0
        return None if "__pycache__" in entry.name else entry

    with tarfile.open(target, "w:xz") as archive:
        for folder in packages:
            for module in folder.glob("*/__init__.py"):
                archive.add(module.parent, module.parent.name, filter=kept)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    parser.add_argument("name")
    args = parser.parse_args()
    target = HERE / "releases" / args.name
    if target.exists():
        parser.error(f"{target} exists, and a release's fixture is written only once.")
    packages = [args.checkout / name for name in ("cli", "api", "worker", "shared")]

    with tempfile.TemporaryDirectory() as temporary, webhook_receiver(503):
        draft = Path(temporary, args.name)
        (stored := draft / "stored").mkdir(parents=True)

        def python(*words):
            return subprocess.check_output([sys.executable, "-P", *words], cwd=draft, env=variables(*packages))

        for package in ("tokenspool", "tokenspool_api", "tokenspool_worker", "tokenspool_shared"):
            origin = Path(python("-c", f"import {package}; print({package}.__file__)").decode().strip())
            assert origin.is_relative_to(args.checkout), f"{package} comes from {origin}, and not from the checkout"
        (draft / "surface.json").write_bytes(python(HERE / "surface.py"))

        pack_source(packages, draft / "source.tar.xz")

        (stored / "tokenspool.toml").write_text(CONFIG)
        up = Up(stored, "--engine-option=interrupted=true", packages=packages)
        try:
            up.wait_ready(len(SLOTS))
            expected = Scenario(up).write()
            batches = up.call(expected["keys"]["search"], "GET", "/v1/batches")["data"]
            crash(up, [batch["id"] for batch in batches if batch["status"] == "in_progress"])
        finally:
            up.close()
        for log in stored.rglob("*.log"):
            log.unlink()
        (draft / "expected.json").write_text(as_json(expected, room=400) + "\n", "utf-8")
        check_anonymous(draft, Path(temporary), args.checkout, HERE.parents[1], Path(sys.prefix), Path.home())
        shutil.copytree(draft, target)
    print(f"Wrote {target}.")


if __name__ == "__main__":
    main()
