"""Checks that an optional part of Tokenspool is installed."""

from importlib.util import find_spec

from tokenspool_shared.errors import StartError
from tokenspool_shared.installation import install_command

_MODULES = {"flower": ("celery", "flower"), "worker": ("celery", "torch", "transformers")}


def require_extra(extra: str) -> None:
    if missing := [module for module in _MODULES[extra] if find_spec(module) is None]:
        raise StartError(
            f"This needs the `{extra}` extra ({', '.join(missing)} not found). Install it with:\n"
            f"  {install_command(extra)}"
        )
