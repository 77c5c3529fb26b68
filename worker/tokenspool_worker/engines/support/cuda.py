"""Finds which GPUs torch can use, and the cause and the fix where it cannot use one that is there."""

import os
import re
from contextlib import suppress
from pathlib import Path

import pynvml
import torch

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
# The oldest driver for each major version of CUDA.
_DRIVERS = {12: 525, 13: 580}
_OTHER_TORCH = "`pip install --force-reinstall torch --index-url INDEX`, with an index from PyTorch's install page"


def usable_gpus() -> list[int]:
    """CUDA's indexes of the GPUs that this torch can run on. Asking takes none of their memory."""
    # `device_count` asks NVML, and so also counts the cards behind a driver that is too old.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [index for index in range(count) if _has_kernels(index)]


def gpu_problem(index: int = 0) -> str | None:
    """Why torch cannot use this GPU, with the fix. None where it can, and where the GPU is absent or hidden."""
    if index in usable_gpus() or _is_hidden():
        return None
    if torch.cuda.is_available():
        return _missing_kernels(index) if index < torch.cuda.device_count() else None
    try:
        pynvml.nvmlInit()
        if not pynvml.nvmlDeviceGetCount():
            return None
        name = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
        driver = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        return _driver_problem(error)
    return _torch_problem(name, driver)


def _is_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().lower() in ("", "-1", "none", "nodevfiles")


def _has_kernels(index: int) -> bool:
    if torch.version.hip:
        return True
    card = torch.cuda.get_device_capability(index)
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list())):
        # Machine code runs on later cards of its major version, and PTX on all later cards.
        if (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0]):
            return True
    return False


def _missing_kernels(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    return (
        f"The {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, and torch "
        f"{torch.__version__} has kernels only for {', '.join(torch.cuda.get_arch_list())}. "
        f"Install a build that has this card's ({_OTHER_TORCH}), or choose another card with CUDA_VISIBLE_DEVICES."
    )


def _torch_problem(name: str, driver: str) -> str | None:
    """The driver answers and shows a card, so the fault lies between it and torch."""
    if not torch.version.cuda:
        return (
            f"This machine has an {name}, but torch {torch.__version__} was built without CUDA. "
            f"Install a CUDA build: {_OTHER_TORCH}."
        )
    needed = _DRIVERS.get(int(torch.version.cuda.partition(".")[0]), 0)
    if int(driver.partition(".")[0]) < needed:
        return (
            f"The driver of the {name} is version {driver}, and torch {torch.__version__} is built for CUDA "
            f"{torch.version.cuda}, which needs {needed} or newer. Upgrade the NVIDIA driver, or install a build of "
            f"torch for an older CUDA: {_OTHER_TORCH}."
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        fix = "Reboot if the driver was just upgraded or the machine was suspended, and check access to /dev/nvidia*."
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            fix = f"Check that CUDA_VISIBLE_DEVICES={visible} names a card in `nvidia-smi -L`. {fix}"
        return f"CUDA does not start on the {name} with driver {driver}: {str(error).strip().rstrip('.')}. {fix}"
    return None


def _driver_problem(error: pynvml.NVMLError) -> str | None:
    """NVML does not answer, which is also how a machine without a GPU looks."""
    if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return "The NVIDIA driver's libraries and its kernel module differ in version, as after an upgrade. Reboot."
    if error.value not in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
        return f"The NVIDIA driver does not answer: {error}. Check `nvidia-smi`, and access to /dev/nvidia*."
    modules = _kernel_modules()
    if modules & {"", "nouveau"}:
        return (
            "This machine has an NVIDIA GPU, but NVIDIA's driver is not loaded. Install version "
            f"{max(_DRIVERS.values())} or newer, and reboot. Under Secure Boot, its module must be signed."
        )
    # Every container sees its host's PCI devices, but only an image that is meant for a GPU sets this variable.
    if "nvidia" in modules and "NVIDIA_DRIVER_CAPABILITIES" in os.environ:
        return (
            "The host has an NVIDIA GPU, but this container was not given it. "
            "Run it with `--gpus` and NVIDIA's Container Toolkit, or request nvidia.com/gpu in Kubernetes."
        )
    return None


def _kernel_modules() -> set[str]:
    """The modules that hold the NVIDIA cards on the PCI bus, with "" for a card that has none."""
    modules = set()
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS):
                modules.add((device / "driver").resolve().name if (device / "driver").exists() else "")
    return modules
