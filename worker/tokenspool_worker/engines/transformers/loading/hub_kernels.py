"""Keeps a checkpoint from making transformers fetch and run kernels from the Hub without `--trust-remote-code`."""

import logging

from transformers import PreTrainedConfig

from tokenspool_shared.errors import StartError
from tokenspool_worker.checkpoints.sources import Source

log = logging.getLogger(__name__)

# Weight formats whose kernels are on the Hub. transformers can unpack the first kind instead.
_UNPACKABLE = ("mxfp4", "fp8", "mxfp8")
_HUB_ONLY = ("eetq", "fbgemm_fp8", "metal", "nvfp4")
_OWN_EXPERTS = (None, "auto", "eager", "batched_mm", "grouped_mm")


def avoid_hub_kernels(config: PreTrainedConfig, source: Source) -> None:
    """Changes the config so that its model needs no kernel from the Hub, or raises `StartError`."""
    for part in (config, config.get_text_config()):
        # Where the flash-attn package is missing, transformers takes the Hub's.
        if any(mark in str(part._attn_implementation) for mark in ("/", "flash")):
            part._attn_implementation = None
        if part._experts_implementation not in _OWN_EXPERTS:
            part._experts_implementation = None
        quantization = getattr(part, "quantization_config", None) or {}
        method = str(quantization.get("quant_method")).lower()
        if method in _HUB_ONLY:
            raise StartError(
                f"The {method} weights of {source.name!r} need kernels from the Hub. "
                "Allow those with --trust-remote-code, or choose other weights."
            )
        if method in _UNPACKABLE and not quantization.get("dequantize"):
            quantization["dequantize"] = True
            log.warning(
                "The %s weights of %r are unpacked to 16 bits, which takes up to %d times their memory. "
                "--trust-remote-code keeps them packed, with kernels from the Hub; vLLM has kernels of its own.",
                method,
                source.name,
                4 if method == "mxfp4" else 2,
            )


def check_experts(implementation: str | None) -> None:
    if implementation not in _OWN_EXPERTS:
        raise StartError(
            f"experts_implementation={implementation} is not one of transformers' own "
            f"({', '.join(filter(None, _OWN_EXPERTS))}). Allow kernels from the Hub with --trust-remote-code."
        )
