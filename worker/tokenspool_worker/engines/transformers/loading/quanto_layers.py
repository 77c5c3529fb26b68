"""What quanto needs beyond transformers' support for it."""

import logging
import os
import shutil
import sysconfig

import torch
from optimum.quanto import QLinear

from tokenspool_shared.errors import StartError

log = logging.getLogger(__name__)


def build_kernels(bits: int, device: torch.device) -> None:
    """quanto compiles at first use. That belongs before the load, not in the first job, which would count as hung."""
    if bits == 8:
        return
    # pip puts ninja beside this Python, which is not on PATH unless its environment was activated.
    if shutil.which("ninja") is None:
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    log.info("Preparing quanto's %d-bit kernels. The first time, they are compiled, which takes minutes.", bits)
    try:
        torch.ops.quanto.unpack(torch.zeros(8, 8, dtype=torch.uint8, device=device), bits)
    except (RuntimeError, OSError, ImportError) as error:
        raise StartError(
            f"quanto cannot build its {bits}-bit kernels: {' '.join(str(error).split())[:300]}. "
            "Install ninja and a C++ compiler (and nvcc for a GPU), or use quanto:8, hqq or bitsandbytes."
        ) from error


def allow_inference_mode(model: torch.nn.Module) -> None:
    """quanto's tensors fail under `torch.inference_mode`, so its layers step out of that mode while they run."""
    for layer in model.modules():
        if isinstance(layer, QLinear):
            layer.forward = torch.inference_mode(False)(torch.no_grad()(layer.forward))


def empty_quanto_layer(linear: torch.nn.Linear, bits: int) -> torch.nn.Module:
    shape = linear.in_features, linear.out_features
    layer: torch.nn.Module = QLinear(
        *shape, bias=linear.bias is not None, dtype=linear.weight.dtype, device="meta", weights=f"qint{bits}"
    )
    return layer
