"""`tokenspool up` with a real model, beside a card whose driver is too old for torch."""

import os

from tests.cli.running import Up, run
from tests.support.processes import ROOT
from tests.worker.engines.conformance.tiny_model import write_tiny_model

# Every Python process imports this at its start. Only those that may ask torch for a GPU pay for importing it.
OLD_DRIVER = """
import sys
if "worker" in sys.orig_argv or "usable_gpus" in sys.orig_argv[-1]:
    from pytest import MonkeyPatch
    from tests.support.fake_gpu import plug_in
    plug_in(MonkeyPatch(), driver="550.54.15")
"""


def test_the_cause_and_the_fix_show_at_the_start_in_the_api_and_in_status(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OLD_DRIVER)
    (tmp_path / "nvidia-smi").touch(0o755)
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    model = write_tiny_model(tmp_path / "tiny")
    up = Up(tmp_path, env=env, model=model, engine="auto", kernels="plain", kv_cache_mb=16)
    try:
        up.wait_ready().wait_says("\nWARNING: ")
        [worker] = up.get("/v1/workers").json()["data"]
        [warning] = worker["warnings"]
        assert (worker["name"], worker["details"]["device"]) == ("cpu-0", "cpu")
        assert all(part in warning for part in ("runs on the CPU", "550.54.15", "Upgrade the NVIDIA driver"))
        assert "Using the transformers engine, because there is no GPU that torch can use" in up.log
        assert "with transformers on cpu" in up.log
        assert f"WARNING: {warning}" in up.log.partition("Tokenspool is ready")[2]
        status = run("status", "--url", up.url).out
        assert f"cpu\n\nWARNING from cpu-0: {warning}" in status
    finally:
        up.close()
