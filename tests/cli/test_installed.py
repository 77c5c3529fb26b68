"""Installs outside the checkout, into environments that borrow this one's other packages and so download nothing."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.cli.running import Up
from tests.support.processes import ROOT
from tests.support.scripted_engine import expected_text
from tokenspool_shared.installation import requirement

SOURCES = ("cli", "api", "worker", "shared")
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PYTHONPATH": ""}


def call(*words, cwd=None, status=0):
    # pip reads "PIP_NO_BUILD_ISOLATION=0" as: no isolation.
    env = os.environ | OFFLINE | {"PIP_NO_BUILD_ISOLATION": "0"}
    done = subprocess.run([str(word) for word in words], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python, self.command = folder / "bin/python", folder / "bin/tokenspool"
        self.borrowed = folder / "borrowed"
        self.borrowed.mkdir()
        for package in Path(sysconfig.get_path("purelib")).iterdir():
            if "tokenspool" not in package.name:
                (self.borrowed / package.name).symlink_to(package)
        [self.site] = folder.glob("lib/python*/site-packages")
        (self.site / "borrowed.pth").write_text(str(self.borrowed))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's sources, committed to a new repository."""
    folder = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [ROOT / "pyproject.toml", ROOT / "README.md", ROOT / ".gitignore", *ROOT.glob("LICENSE*")]:
        shutil.copy(path, folder)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Sources"]):
        call("git", *words, cwd=folder)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_up_and_names_a_fix_that_works(origin, repository, tmp_path):
    environment = Environment(tmp_path / "an environment")
    source = f"git+{repository.as_uri()}"
    if origin == "wheel":
        call(environment.python, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist", cwd=repository)
        [source] = (tmp_path / "dist").glob("*.whl")
    call(environment.python, "-m", "pip", "install", "--no-compile", source)
    location = call(environment.python, "-c", "import tokenspool; print(tokenspool.__file__)")
    assert location.startswith(str(tmp_path))
    for name in SOURCES:
        wanted = [path.relative_to(repository / name) for path in (repository / name).glob("tokenspool*/**/*.*")]
        assert [path for path in wanted if not (environment.site / path).exists()] == []

    up = Up(tmp_path, command=[environment.command])
    try:
        job = up.wait_ready().client.submit("Hi", seed=1, max_tokens=5)
        assert up.client.wait(job).text == expected_text(1, 5)
        assert up.terminate() == 0
    finally:
        up.close()

    (environment.borrowed / "torch").unlink()
    complaint, fix = call(environment.command, "up", "--data-dir", tmp_path / "data", status=2).splitlines()
    assert "needs the `worker` extra (torch not found)" in complaint
    assert "[worker]" in fix
    call(*shlex.split(fix), "--dry-run")


def test_the_mend_follows_a_checkout_and_outlives_a_deleted_wheel(tmp_path):
    checkout = {"url": tmp_path.as_uri(), "dir_info": {"editable": True}}
    assert requirement("vllm", checkout) == ["-e", f"{tmp_path}[vllm]"]
    assert requirement("vllm", {"url": (tmp_path / "gone.whl").as_uri(), "archive_info": {}}) == ["tokenspool[vllm]"]
