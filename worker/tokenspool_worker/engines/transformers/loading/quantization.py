"""Which quantisations exist, and the packages that they need."""

import importlib.util
from dataclasses import dataclass

from tokenspool_shared.errors import StartError
from tokenspool_shared.installation import install_command

LEVELS = {"bitsandbytes": (8, 4), "quanto": (8, 4, 2), "hqq": (8, 4, 3, 2, 1)}
# A method's or a checkpoint format's modules, and our extra that installs them.
_PACKAGES = {
    "bitsandbytes": (("bitsandbytes",), "bitsandbytes"),
    "quanto": (("optimum.quanto",), "quanto"),
    "hqq": (("hqq",), "hqq"),
    "awq": (("gptqmodel",), "gptq"),
    "gptq": (("gptqmodel", "optimum.gptq"), "gptq"),
    "gguf": (("gguf",), "gguf"),
}


@dataclass(frozen=True, slots=True)
class Quantization:
    method: str
    bits: int

    def __str__(self) -> str:
        return f"{self.method}:{self.bits}"


def parse_quantization(text: str) -> Quantization:
    method, _, level = text.strip().lower().partition(":")
    if method not in LEVELS:
        raise StartError(
            f"--quantize {text!r} names no method of the transformers engine. Use METHOD:LEVEL with one of "
            f"{', '.join(LEVELS)}. AWQ, GPTQ and GGUF checkpoints load without --quantize."
        )
    if level not in map(str, LEVELS[method]):
        choices = ", ".join(f"{method}:{bits}" for bits in LEVELS[method])
        raise StartError(f"--quantize {text!r} names no level that {method} has. Use one of {choices}.")
    return Quantization(method, int(level))


def require_packages(method: str) -> None:
    modules, extra = _PACKAGES.get(method, ((), ""))
    for module in modules:
        if not is_installed(module):
            raise StartError(
                f"{method} weights need the package {module}, which is missing. "
                f"Install it with: {install_command(extra)}"
            )


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False
