"""Whether a model can be split over GPUs as asked. vLLM would find out only after starting its processes."""

from collections.abc import Mapping
from typing import Any

from tokenspool_shared.errors import StartError


def check_parallel_sizes(
    options: Mapping[str, Any], *, heads: int, kv_heads: int, layers: int, gpus: int | None
) -> None:
    """`gpus` is None where the devices are not this machine's GPUs, and so cannot be counted."""
    tensor, pipeline = _size(options, "tensor_parallel_size"), _size(options, "pipeline_parallel_size")
    # Each GPU takes whole query heads, and either whole key-value heads or a copy of one.
    fitting = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if fitting and tensor not in fitting:
        raise StartError(
            f"tensor_parallel_size={tensor} does not divide this model's {heads} attention heads and {kv_heads} "
            f"key-value heads. Use one of {', '.join(map(str, fitting))}, or split by pipeline_parallel_size."
        )
    if layers and pipeline > layers:
        raise StartError(f"pipeline_parallel_size={pipeline} is more than this model's {layers} layers. Lower it.")
    if gpus is not None and tensor * pipeline > gpus:
        raise StartError(
            f"tensor_parallel_size={tensor} and pipeline_parallel_size={pipeline} need {tensor * pipeline} GPUs, "
            f"but this worker sees {gpus}. Lower them, or check --device and CUDA_VISIBLE_DEVICES."
        )


def _size(options: Mapping[str, Any], name: str) -> int:
    size = options.get(name, 1)
    if type(size) is not int or size < 1:
        raise StartError(f"{name}={size!r} is not a size. Give a whole number from 1.")
    return size
