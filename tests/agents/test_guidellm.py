"""The load tool guidellm runs on a real model with its default requests, and no request fails."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest

pytestmark = pytest.mark.agents

REQUESTS, OUTPUT_TOKENS = 4, 8


@pytest.fixture(scope="module")
def guidellm(tmp_path_factory):
    """The command, in a throwaway environment that borrows torch and transformers from this one."""
    folder = tmp_path_factory.mktemp("guidellm")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "base.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", "guidellm==0.8.1"], check=True)
    return folder / "bin/guidellm"


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "route",
    ["", ",request_format=/v1/completions", ",request_format=/v1/responses"],
    ids=["default", "text", "responses"],
)
def test_a_run_has_no_errors_and_counts_every_token(guidellm, real, tmp_path, route):
    command = [guidellm, "run", "--backend", f"kind=openai_http,target={real.url}{route}"]
    command += ["--data", f"kind=synthetic_text,prompt_tokens=32,output_tokens={OUTPUT_TOKENS}"]
    command += ["--constraint", f"kind=max_requests,count={REQUESTS}"]
    command += ["--profile", "kind=synchronous" if route else "kind=sweep,sweep_size=3"]
    # The worker has fetched the tokenizer already. Each step of a sweep would start ten processes that import torch.
    env = os.environ | {"HF_HUB_OFFLINE": "1", "GUIDELLM__MAX_WORKER_PROCESSES": "1"}
    subprocess.run(command, cwd=tmp_path, env=env, timeout=600, check=True)
    benchmarks = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    assert benchmarks
    for benchmark in benchmarks:
        requests = benchmark["requests"]
        assert requests["errored"] == []
        assert [request["output_tokens"] for request in requests["successful"]] == [OUTPUT_TOKENS] * REQUESTS
        assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])
