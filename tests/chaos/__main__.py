"""`python -m tests.chaos`: run jobs through real processes under a seeded schedule of faults, and check the outcome."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.run import run_chaos


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if not 0 <= options.faults < options.jobs:
        parser.error("--faults must be at least 0 and less than --jobs")
    folder = Path(tempfile.mkdtemp(prefix="tokenspool-chaos-"))
    report = run_chaos(folder, options.jobs, options.faults, options.seed)
    print(report.summary())
    if report.violations:
        print(f"The logs and Redis's files are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
