"""Stands in for an NVIDIA card, as NVML and a CUDA build of torch show it."""

import pynvml
import torch

NAME = "NVIDIA Test Card"
ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def plug_in(patch, *, cards=((8, 9),), driver="580.95.05", cuda="13.0", nvml_error=None, cuda_error=None):
    """`patch` is a `MonkeyPatch`, `cards` are compute capabilities, and `cuda` is None for a CPU build of torch."""

    def start_nvml():
        if nvml_error:
            raise pynvml.NVMLError(nvml_error)

    def start_cuda():
        if cuda_error:
            raise RuntimeError(cuda_error)

    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    driver_fits = cuda and int(driver.split(".")[0]) >= {"12": 525, "13": 580}[cuda[:2]]
    works = bool(cards and driver_fits and not nvml_error and not cuda_error)
    patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    patch.setattr(pynvml, "nvmlInit", start_nvml)
    patch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(cards))
    patch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    patch.setattr(pynvml, "nvmlDeviceGetName", lambda _: NAME)
    patch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: driver)
    patch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", unsupported)
    patch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", unsupported)
    patch.setattr(torch.version, "cuda", cuda)
    patch.setattr(torch.backends.cuda, "is_built", lambda: bool(cuda))
    patch.setattr(torch.cuda, "init", start_cuda)
    patch.setattr(torch.cuda, "is_available", lambda: works)
    # As in torch, the count comes from NVML, whether or not CUDA can start.
    patch.setattr(torch.cuda, "device_count", lambda: len(cards) if cuda and not nvml_error else 0)
    patch.setattr(torch.cuda, "get_device_capability", lambda index: cards[index])
    patch.setattr(torch.cuda, "get_device_name", lambda _: NAME)
    patch.setattr(torch.cuda, "get_arch_list", lambda: ARCHITECTURES)
