"""Runs the script in an empty checkout, on a PATH where Python and the installers only record their calls."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "setup.sh"
PYTHON = """
case "$*" in
    "-m venv"*) mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$0" .venv/bin/pip ;;
    "-m pip"*) [ ! -e pip-fails ] ;;
esac
"""


class Machine:
    def __init__(self, root):
        self.bin, self.checkout = root / "bin", root / "a checkout"
        self.bin.mkdir()
        (self.checkout / "scripts").mkdir(parents=True)
        shutil.copy(SCRIPT, self.checkout / "scripts")
        for name in ("pyproject.toml", "constraints.txt"):
            (self.checkout / name).touch()
        for tool in ("cat", "cksum", "cp", "dirname", "env", "ln", "mkdir"):
            (self.bin / tool).symlink_to(shutil.which(tool))
        self.add("id", "echo 1000", quiet=True)
        self.add("python3", PYTHON)

    def add(self, name, body="", quiet=False):
        record = "" if quiet else f'echo "ran {name} $*" >&2'
        (self.bin / name).write_text(f"#!/bin/sh\n{record}\n{body}\n")
        (self.bin / name).chmod(0o755)

    def set_up(self, *args, status=0):
        script = self.checkout / "scripts" / "setup.sh"
        done = subprocess.run([script, *args], env={"PATH": str(self.bin)}, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_it_installs_once_and_again_only_for_a_change_or_another_extra(machine):
    machine.add("valkey-server")
    assert "-c constraints.txt -e .[worker]" in machine.set_up()
    assert machine.set_up("worker") == ""
    assert "-e .[dev]" in machine.set_up("dev")
    (machine.checkout / "constraints.txt").write_text("torch==9")
    assert "-e .[worker]" in machine.set_up()


def test_only_the_tests_set_up_installs_a_browser(machine):
    for name in ("redis-server", "cc", "apt-get"):
        machine.add(name)
    machine.add("sudo", '"$@"', quiet=True)
    assert "chromium" not in machine.set_up()
    assert "--no-install-recommends chromium" in machine.set_up("dev")


def test_a_failed_install_is_tried_again(machine):
    machine.add("redis-server")
    (machine.checkout / "pip-fails").touch()
    machine.set_up(status=1)
    (machine.checkout / "pip-fails").unlink()
    assert "pip install" in machine.set_up()


def test_an_old_python_is_passed_over_or_refused(machine):
    machine.add("redis-server")
    machine.add("python3", "exit 1")
    assert "Python 3.11 or newer was not found" in machine.set_up(status=1)
    machine.add("python3.12", PYTHON)
    assert "ran python3.12 -m venv" in machine.set_up()


@pytest.mark.parametrize(
    ("tool", "call"),
    [
        ("apt-get", "ran apt-get install"),
        ("brew", "ran brew install redis"),
        ("micromamba", "-c conda-forge redis-server"),
    ],
)
def test_a_missing_redis_is_announced_and_then_installed(machine, tool, call):
    machine.add("sudo", '"$@"', quiet=True)
    machine.add(tool)
    output = machine.set_up()
    assert output.index(f"with {tool.replace('brew', 'Homebrew')}") < output.index(f"ran {tool}")
    assert call in output


def test_without_root_redis_comes_from_conda_forge_into_the_virtual_environment(machine):
    machine.add("apt-get")
    machine.add("conda")
    assert "ran apt-get" not in machine.set_up()
    linked = (machine.checkout / ".venv/bin/redis-server").resolve()
    assert linked == machine.checkout.resolve() / ".tools/redis/bin/redis-server"


def test_with_no_installer_it_says_what_to_install(machine):
    assert "Install redis-server or valkey-server" in machine.set_up(status=1)
