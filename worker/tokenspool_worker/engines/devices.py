"""The device that a model runs on."""

import re

import torch

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings


def resolve_device(settings: ModelSettings) -> torch.device:
    name = settings.device.strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    named = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", name)
    if named is None:
        raise StartError(f"The device {settings.device!r} is unknown. Use auto, cpu, cuda or cuda:N.")
    index = int(named[1] or 0)
    require_gpu(index, f"The device {settings.device!r}")
    return torch.device("cuda", index)


def require_gpu(index: int, wanted_by: str) -> None:
    if not torch.backends.cuda.is_built():
        raise StartError(
            f"{wanted_by} needs a GPU, but torch {torch.__version__} was built without CUDA. "
            "Install a CUDA build of torch, or run on the CPU."
        )
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        raise StartError(
            f"{wanted_by} needs GPU {index}, but CUDA sees {count} GPUs, counted from 0. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or run on the CPU."
        )
