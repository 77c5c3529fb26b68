"""Lua scripts, each run as the shared library followed by its own file."""

import hashlib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import orjson

_LIBRARY = ("keys", "metrics", "celery", "lifecycle", "dispatch", "records")


@cache
def _read(name: str) -> str:
    return files("tokenspool_shared.store").joinpath(f"scripts/{name}.lua").read_text("utf-8")


class Script:
    def __init__(self, *names: str) -> None:
        """`names` are files under `scripts/`: any that this script alone builds on, and then the script."""
        library = "\n".join(_read(f"library/{name}") for name in _LIBRARY)
        body = "\n".join(map(_read, names))
        self.source = (
            f"{library}\nlocal function main()\n{body}\nend\nlocal reply = main() flush_metrics() return reply"
        )
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


def encode_arguments(arguments: Mapping[str, Any]) -> bytes:
    """None is left out, because Lua takes JSON's null for a true value."""
    return orjson.dumps({name: value for name, value in arguments.items() if value is not None})
