"""Each GPU's utilisation and memory, through NVML."""

import os
from collections.abc import Callable
from typing import Any

import pynvml

from tokenspool_shared.workers import Gpu


def _optional(read: Callable[[Any], Any], handle: Any) -> Any:
    """Some cards and MIG slices do not report every figure."""
    try:
        return read(handle)
    except pynvml.NVMLError:
        return None


def _is_among(visible: str, index: int, uuid: str) -> bool:
    """CUDA takes an index, or the beginning of a UUID."""
    names = visible.replace(" ", "").split(",")
    return str(index) in names or any(name.startswith("GPU-") and uuid.startswith(name) for name in names)


class Gpus:
    """The cards that this process may use. Without a driver there are none."""

    def __init__(self) -> None:
        self._handles: dict[int, Any] = {}
        try:
            pynvml.nvmlInit()
            handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError:
            return
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        for index, handle in enumerate(handles):
            if visible is None or _is_among(visible, index, _optional(pynvml.nvmlDeviceGetUUID, handle) or ""):
                self._handles[index] = handle

    def read(self) -> list[Gpu]:
        gpus = []
        for index, handle in self._handles.items():
            rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
            memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
            gpus.append(
                Gpu(
                    index=index,
                    name=_optional(pynvml.nvmlDeviceGetName, handle) or "GPU",
                    utilization=rates.gpu / 100 if rates else None,
                    memory_used_bytes=memory.used if memory else None,
                    memory_total_bytes=memory.total if memory else None,
                )
            )
        return gpus
