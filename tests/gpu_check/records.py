"""How a stage hands its results to the command: a line at a time, so that a crash loses none."""

import json
import os
from pathlib import Path


def record(section, entry):
    if path := os.environ.get("CHECK_RECORDS"):
        with Path(path).open("a") as file:
            print(json.dumps([section, entry]), file=file)
