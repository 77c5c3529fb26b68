"""Finding the `llama-server` program, or installing it."""

import fcntl
import logging
import shutil
import subprocess
from pathlib import Path

from platformdirs import user_data_path

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings

log = logging.getLogger(__name__)

_INSTALLERS = ("micromamba", "mamba", "conda")


def find_program(settings: ModelSettings) -> Path:
    """The one named, or else the one on PATH, or else the one that an earlier start installed."""
    if settings.llama_server:
        named = shutil.which(settings.llama_server.expanduser())
        if named is None:
            raise StartError(f"--llama-server {settings.llama_server} is not a program. Check the path and its mode.")
        return Path(named).absolute()
    if on_path := shutil.which("llama-server"):
        return Path(on_path)
    prefix = user_data_path("tokenspool") / "llama.cpp"
    if not _is_installed(prefix):
        if not settings.install_llama_server:
            raise StartError(
                "llama-server is not on PATH. Name it with --llama-server, let the worker install conda-forge's build "
                "with --install-llama-server, or use --engine transformers."
            )
        _install(prefix, "llama.cpp=*=cpu*" if settings.device == "cpu" else "llama.cpp")
    return prefix / "bin" / "llama-server"


def _is_installed(prefix: Path) -> bool:
    return (prefix / ".complete").exists()


def _install(prefix: Path, package: str) -> None:
    installer = next(filter(None, map(shutil.which, _INSTALLERS)), None)
    if installer is None:
        raise StartError(
            f"--install-llama-server needs one of {', '.join(_INSTALLERS)} on PATH. "
            "Install one, or build llama.cpp and name its server with --llama-server."
        )
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_name("llama.cpp.lock").open("w") as lock:
        # Workers that start together install once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _is_installed(prefix):
            return
        shutil.rmtree(prefix, ignore_errors=True)
        log.info("Installing conda-forge's llama.cpp into %s", prefix)
        command = [installer, "create", "-y", "-q", "-p", str(prefix), "--override-channels", "-c", "conda-forge"]
        run = subprocess.run([*command, package], capture_output=True, text=True, errors="replace", check=False)
        if run.returncode:
            raise StartError(f"{installer} could not install llama.cpp:\n{(run.stdout + run.stderr)[-1000:]}")
        (prefix / ".complete").touch()
