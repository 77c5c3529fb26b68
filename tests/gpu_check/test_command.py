"""The GPU check's own command, on the CPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

# Every stage imports this at its start. It takes away what the GPU check must do without.
BARE_MACHINE = """
import sys
sys.modules.update(dict.fromkeys(["redis", "celery", "kombu", "fastapi", "chardet", "uvloop", "gguf", "vllm"]))
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("this machine has no network")
sys.addaudithook(refuse)
"""
SPOILER = """
import pytest
def pytest_runtest_call(item):
    pytest.skip() if "embeddings" in item.name else pytest.fail("spoiled")
"""


def check(folder, *words, **variables):
    (folder / "sitecustomize.py").write_text(BARE_MACHINE)
    command = [sys.executable, "-m", "tests.gpu_check", "--output", folder / "report.json", *words]
    env = os.environ | {"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""} | variables
    done = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout)
    return done.returncode, done.stdout, json.loads((folder / "report.json").read_text())


@pytest.mark.timeout(600)
def test_it_passes_on_the_cpu_and_names_what_it_left_out(tmp_path):
    status, out, report = check(tmp_path, "--device", "cpu")
    assert (status, report["failures"], out.splitlines()[-1]) == (0, [], "PASSED on the CPU")
    assert sum(each["outcome"] == "passed" for each in report["checks"]) > 50
    left_out = [each for each in report["checks"] if each["outcome"] != "passed"]
    assert left_out
    assert all(f"NOT RUN {each['name']}: it needs CUDA" in out for each in left_out)
    assert {figure["unit"] for figure in report["figures"]} >= {"tokens/s", "ms"}
    assert all(figure["name"] in out for figure in report["figures"])


def test_a_failed_or_skipped_check_fails_it_and_the_figures_still_come(tmp_path):
    (tmp_path / "spoiler.py").write_text(SPOILER)
    status, out, report = check(tmp_path, "--device", "cpu", PYTEST_ADDOPTS="-p spoiler -k plain_kernels_on_a_cpu")
    assert (status, out.splitlines()[-1]) == (1, "FAILED")
    assert sorted(failure.split()[-1] for failure in report["failures"] if "::" in failure) == ["failed.", "skipped."]
    assert report["figures"]


def test_without_a_gpu_it_fails_and_does_not_take_the_cpu(tmp_path):
    status, out, report = check(tmp_path)
    assert (status, report["checks"]) == (1, [])
    assert "This check needs" in out


def test_it_fails_at_its_time_limit(tmp_path):
    status, _, report = check(tmp_path, "--time-limit", "0.01")
    assert status == 1
    assert "ran out of time" in report["failures"][0]
