"""Describes the machine, and fails with the cause where it lacks a package or the device."""

import importlib.metadata
import os
import platform
import sys
from pathlib import Path

from tests.gpu_check.records import record

LARGE = ["torch", "transformers", "accelerate"]
SMALL = [line for line in Path(__file__).with_name("requirements.txt").read_text().splitlines() if line[0] != "#"]


def version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        pack = "On a machine with a network, run `python -m tests.gpu_check --pack {}.{}`, and copy .tools/gpu-check."
        fix = "Install it." if package in LARGE else pack.format(*sys.version_info)
        sys.exit(f"The package {package} is missing. {fix}")


def describe_gpu():
    import torch

    from tokenspool_shared.errors import StartError
    from tokenspool_worker.engines.support.devices import require_gpu

    try:
        require_gpu(0, "This check")
    except StartError as error:
        sys.exit(f"{error} (--device cpu runs the checks that need no GPU.)")
    card = torch.cuda.get_device_properties(0)
    return {
        "device": card.name,
        "compute capability": f"{card.major}.{card.minor}",
        "memory in GiB": round(card.total_memory / 2**30),
        "CUDA": torch.version.cuda,
    }


def main(device):
    facts = {"python": platform.python_version(), "cores": os.cpu_count()}
    facts |= {package: version(package) for package in LARGE + SMALL}
    facts |= describe_gpu() if device == "cuda" else {"device": "the CPU"}
    print(", ".join(f"{name} {value}" for name, value in facts.items()))
    record("machine", facts)


if __name__ == "__main__":
    main(sys.argv[1])
