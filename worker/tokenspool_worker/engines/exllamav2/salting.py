"""Keeping owners' cached prefixes apart, which ExLlamaV2 has no means for.

It finds a cached prefix by comparing and hashing ids from the first one on. So the salt rides in the unused high bits
of the first id, and the model takes it off again.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from exllamav2 import ExLlamaV2

_ID_BITS = 24


def salted(token_ids: Sequence[int], salt: str) -> torch.Tensor:
    """[1, tokens]"""
    mark = int.from_bytes(hashlib.sha256(salt.encode()).digest()) % 2 ** (63 - _ID_BITS)
    return torch.tensor([[token_ids[0] | mark << _ID_BITS, *token_ids[1:]]], dtype=torch.long)


class UnsaltingModel(ExLlamaV2):  # type: ignore[misc]
    def forward_chunk(self, input_ids: torch.Tensor, *arguments: Any, **named: Any) -> Any:
        return super().forward_chunk(input_ids & (2**_ID_BITS - 1), *arguments, **named)
