"""llm-comply's suites, on a real model."""

import json
import subprocess
import sys

import pytest
from llm_comply.tests import get_tests

from tests.support.stack import TOOL_MODEL

# llm-comply skips its tests of reasoning unless it knows the model's name.
ALIAS = "gpt-5-or-claude-4"
# Each suite's own flags, and the tests of it that are left out. docs/api.md says why.
SUITES = {
    "anthropic": ([], {"anth-image-input"}),
    "openai-chat": ([], {"chat-image-input", "chat-error-handling"}),
    "open-responses": ([], {"image-input", "compact-response", "compact-missing-model", "error-handling"}),
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_passes(tool_model, suite):
    tool_model.http.put(f"/admin/aliases/{ALIAS}", json={"models": {TOOL_MODEL: 1}}).raise_for_status()
    flags, left_out = SUITES[suite]
    wanted = [test.id for test in get_tests(suite) if test.id not in left_out]
    command = [sys.executable, "-m", "llm_comply.cli", "--format", suite, "--filter", ",".join(wanted), "--json"]
    target = ["--base-url", f"{tool_model.url}/v1", "--api-key", "unused", "--model", ALIAS, "--timeout", "200"]
    run = subprocess.run([*command, *target, *flags], capture_output=True, text=True, check=False)
    results = json.loads(run.stdout)["results"]
    assert {each["id"]: each.get("errors") for each in results if each["status"] != "passed"} == {}
    assert [each["id"] for each in results] == wanted
