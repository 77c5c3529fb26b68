"""One layer's keys and values, as tensors."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class LayerShape:
    kv_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device
    window: int | None
    # Whether it caps its scores or has sinks, which fused kernels do not do.
    unusual: bool

    def token_bytes(self, *, int8: bool) -> int:
        numbers = self.key_size + self.value_size
        return self.kv_heads * (numbers + 2 * torch.float32.itemsize if int8 else numbers * self.dtype.itemsize)


class Slots:
    """[slots, kv_heads, size], where slot = page * page_size + offset. In int8, each vector has its own scale."""

    def __init__(self, shape: LayerShape, slots: int, size: int, *, int8: bool) -> None:
        # A CPU takes memory only as it is touched. A GPU's kernels read whole pages, which must not hold NaN.
        make = torch.empty if shape.device.type == "cpu" else torch.zeros
        self._dtype = shape.dtype
        self.data = make(slots, shape.kv_heads, size, dtype=torch.int8 if int8 else shape.dtype, device=shape.device)
        self._scales = make(slots, shape.kv_heads, 1, dtype=torch.float32, device=shape.device) if int8 else None

    def write(self, slots: torch.Tensor, vectors: torch.Tensor) -> None:
        if self._scales is not None:
            scales = vectors.abs().amax(dim=-1, keepdim=True).float().clamp_min(1e-12) / 127
            self._scales.index_copy_(0, slots, scales)
            vectors = (vectors / scales).round()
        self.data.index_copy_(0, slots, vectors.to(self.data.dtype))

    def read(self, slots: torch.Tensor) -> torch.Tensor:
        """[sequences, length] slots give [sequences, kv_heads, length, size]."""
        vectors = self.data.index_select(0, slots.flatten())
        if self._scales is not None:
            vectors = (vectors * self._scales.index_select(0, slots.flatten())).to(self._dtype)
        return vectors.view(*slots.shape, *vectors.shape[1:]).transpose(1, 2)


class LayerCache:
    def __init__(self, shape: LayerShape, slots: int, *, int8: bool) -> None:
        self.keys = Slots(shape, slots, shape.key_size, int8=int8)
        self.values = Slots(shape, slots, shape.value_size, int8=int8)
