import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT

EXAMPLES = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / "docs/client.md").read_text("utf-8"), re.DOTALL)
RUNNERS = {"python": [sys.executable, "-W", "error", "-c"], "sh": ["sh", "-eu", "-c"]}
PRINTS = ["completed", "completed: 20 tokens", '"state": "ready"', "id,review,answer,status,error"]


@pytest.mark.parametrize(("example", "printed"), list(zip(EXAMPLES, PRINTS, strict=True)), ids=range(len(PRINTS)))
def test_the_examples_of_the_client_page_run(api, monkeypatch, example, printed):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    language, code = example
    done = subprocess.run([*RUNNERS[language], code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert printed in done.stdout
