import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.processes import ROOT

EXAMPLES = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / "docs/batches.md").read_text("utf-8"), re.DOTALL)
RUNNERS = {"python": [sys.executable, "-c"], "sh": ["sh", "-eu", "-c"]}
PRINTS = [["q0 ", "q1 ", "q2 "], ['"custom_id":"q2"', "nothing_to_retry"], ["job completed"]]


def test_the_examples_of_the_batches_page_run_in_order(api, tmp_path):
    env = {"OPENAI_BASE_URL": f"{api.url}/v1", "OPENAI_API_KEY": "none", "TOKENSPOOL_URL": api.url}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for (language, code), printed in zip(EXAMPLES, PRINTS, strict=True):
        done = subprocess.run([*RUNNERS[language], code], capture_output=True, text=True, env=env, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert all(words in done.stdout for words in printed), done.stdout
