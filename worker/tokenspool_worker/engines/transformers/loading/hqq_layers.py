"""HQQ, applied layer by layer, since transformers 5 no longer does."""

import torch
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear
from transformers import PreTrainedModel

from tokenspool_shared.errors import StartError


def quantize_with_hqq(model: PreTrainedModel, bits: int, group_size: int, device: torch.device) -> None:
    """The model starts on the CPU, and only one layer at a time is on `device` at full size."""
    # The output layer stays as it is, as with the other methods: it is often the embedding table too.
    kept = model.get_output_embeddings()
    sizes = {
        name: layer.weight.numel()
        for name, layer in model.named_modules()
        if type(layer) is torch.nn.Linear and layer is not kept and layer.out_features > 1
    }
    # Packing puts 8 // bits groups side by side, except at 3 bits, where it pads.
    unit = group_size * (1 if bits == 3 else 8 // bits)
    if uneven := [name for name, size in sizes.items() if size % unit]:
        raise StartError(
            f"At {bits} bits, a group_size of {group_size} does not divide the {sizes[uneven[0]]} weights of "
            f"{uneven[0]}. Choose another, such as --engine-option group_size=32."
        )
    config, dtype = BaseQuantizeConfig(nbits=bits, group_size=group_size), model.dtype
    for name in sizes:
        model.set_submodule(name, HQQLinear(model.get_submodule(name), config, compute_dtype=dtype, device=str(device)))
    torch.nn.Module.to(model, device)


def empty_hqq_layer(dtype: torch.dtype, device: torch.device) -> torch.nn.Module:
    layer: torch.nn.Module = HQQLinear(None, None, compute_dtype=dtype, device=str(device), initialize=False)
    return layer
