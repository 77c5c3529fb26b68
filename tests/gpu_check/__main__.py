"""Runs every CUDA check and an in-process benchmark, within ten minutes. It needs no network, Redis or install.

python -m tests.gpu_check                # on the GPU
python -m tests.gpu_check --device cpu   # the same on the CPU; it lists the checks that need CUDA
python -m tests.gpu_check --pack 3.12    # fetch the small dependencies, for a machine with that Python and no network

This file imports only the standard library. Each stage is a process, since a CUDA fault spoils the one that it is in.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHECKS = [
    "tests/worker/gpu",
    "tests/worker/engines/conformance/test_engine.py",
    "tests/worker/engines/conformance/test_speculation.py",
]
# The share of the time limit by which each stage must have ended.
STAGES = {"machine": 0.15, "checks": 0.7, "benchmark": 1}


def packed_folder(python):
    return ROOT / ".tools/gpu-check" / f"python{python}"


def pack(python, architecture):
    folder = packed_folder(python)
    shutil.rmtree(folder, ignore_errors=True)
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-compile",
        "--no-warn-conflicts",
        "--only-binary=:all:",
    ]
    command += [f"--target={folder}", f"--python-version={python}"]
    command += [f"--platform=manylinux_2_{glibc}_{architecture}" for glibc in range(17, 32)]
    command += ["-r", "tests/gpu_check/requirements.txt", "-c", "constraints.txt"]
    if subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(f"pip could not fetch the dependencies for Python {python} on {architecture}.")
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"Packed {size / 2**20:.0f} MiB into {folder.relative_to(ROOT)}. Copy it with the checkout.")


def commands(args, scratch):
    # Above tests/worker, the fixtures start Redis and the API.
    checks = ["pytest", *CHECKS, "--confcutdir=tests/worker", f"--basetemp={scratch}/checks", "-m", "not engines"]
    checks += ["-p", "pytest_timeout", "-p", "tests.gpu_check.recorder", "-p", "no:cacheprovider"]
    checks += ["-q", "--tb=short", "--disable-warnings", "--continue-on-collection-errors"]
    return {
        "machine": ["tests.gpu_check.machine", args.device],
        "checks": checks,
        "benchmark": ["bench.in_process", args.device, args.size],
    }


def environment(args, records):
    folders = [ROOT / name for name in ("", "shared", "worker")]
    folders.append(packed_folder("{}.{}".format(*sys.version_info)))
    # The user's own settings must not change what is checked.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TOKENSPOOL_")}
    return inherited | {
        "PYTHONPATH": os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "CHECK_DEVICE": args.device,
        "CHECK_RECORDS": str(records),
    }


def run_stage(words, env, seconds):
    """Gives what went wrong, or None."""
    try:
        status = subprocess.run([sys.executable, "-m", *words], cwd=ROOT, env=env, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return f"ran out of time after {seconds:.0f} s"
    return f"exited with status {status}" if status else None


def run(args):
    began, failures = time.monotonic(), []
    with tempfile.TemporaryDirectory() as scratch:
        records = Path(scratch, "records.jsonl")
        records.touch()
        for stage, words in commands(args, scratch).items():
            print(f"\n== {stage}", flush=True)
            left = began + STAGES[stage] * args.time_limit - time.monotonic()
            if failure := run_stage(words, environment(args, records) | {"TMPDIR": scratch}, left):
                failures.append(f"The {stage} stage {failure}.")
                if stage == "machine":
                    break
        report = {"machine": [], "checks": [], "figures": []}
        for line in records.read_text().splitlines():
            section, entry = json.loads(line)
            report[section].append(entry)
    failures += [f"{check['name']} {check['outcome']}." for check in report["checks"] if _is_failure(check)]
    machine = {name: value for entry in report["machine"] for name, value in entry.items()}
    return report | {"machine": machine, "seconds": round(time.monotonic() - began), "failures": failures}


def _is_failure(check):
    return check["outcome"] not in ("passed", "not run")


def print_summary(report, path):
    print("\n== summary")
    for check in report["checks"]:
        if check["outcome"] == "not run":
            print(f"NOT RUN {check['name']}: {check['reason']}")
    print("NOT RUN vLLM, ExLlamaV2, llama.cpp and the quantisers: this command checks the transformers engine")
    for failure in report["failures"]:
        print(f"FAILED {failure}")
    counts = Counter(check["outcome"] for check in report["checks"])
    checks = ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "none"
    print(f"Checks: {checks}. Figures: {len(report['figures'])}. Time: {report['seconds']} s. Report: {path}")
    print("FAILED" if report["failures"] else f"PASSED on {report['machine']['device']}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", choices=["full", "small"], help="the benchmark's model; full on a GPU, else small")
    parser.add_argument("--output", type=Path, default=ROOT / "bench/results/gpu_check.json", help="the report's file")
    parser.add_argument("--time-limit", type=float, default=570, help="seconds, after which it fails")
    parser.add_argument("--pack", metavar="PYTHON", help="only fetch the small dependencies, for this Python version")
    parser.add_argument("--architecture", default=platform.machine(), help="with --pack: x86_64 or aarch64")
    args = parser.parse_args()
    if args.pack:
        return pack(args.pack, args.architecture)
    args.size = args.size or ("full" if args.device == "cuda" else "small")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    report = run(args)
    args.output.write_text(json.dumps(report, indent=1))
    print_summary(report, args.output)
    return 1 if report["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
