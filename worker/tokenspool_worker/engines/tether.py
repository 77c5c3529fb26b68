"""Ending a child process when this one dies, even by SIGKILL."""

import subprocess

# `read` fails when the pipe's other end closes, which the kernel does however its owner died.
_WATCH = 'read -r released || kill -s KILL "$1"'


class Tether:
    """Linux's parent-death signal will not do: it follows the thread that started the child, and any thread loads."""

    def __init__(self, pid: int) -> None:
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCH, "tokenspool-tether", str(pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def release(self) -> None:
        """Call this once the child has ended, since its id may be given to another process."""
        if self._watcher.returncode is None:
            self._watcher.communicate(b"\n")
