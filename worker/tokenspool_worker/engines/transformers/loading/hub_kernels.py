"""Keeps bitsandbytes from running code from the Hub."""

import importlib
import sys

from tokenspool_worker.engines.transformers.loading.quantization import is_installed


def import_bitsandbytes_without_hub_kernels() -> None:
    """On some CPUs its import downloads and runs a kernel, unless it finds no `kernels` package."""
    if "bitsandbytes" in sys.modules or not is_installed("bitsandbytes"):
        return
    hidden = sys.modules.get("kernels")
    # None makes an import fail.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if hidden:
            sys.modules["kernels"] = hidden
