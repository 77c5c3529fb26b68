"""Encodings of unequal length as one padded batch."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from tokenspool_worker.engines.interface import Encoding


def pad(batch: Sequence[Encoding], model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """The model's arguments, each [input, position], padded on the right."""
    shape = len(batch), max(len(encoding.token_ids) for encoding in batch)
    # RoBERTa counts positions, and a decoder's classifier finds the last token, by the config's padding id.
    token_ids = np.full(shape, getattr(model.config, "pad_token_id", None) or 0, np.int64)
    mask, type_ids = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    for row, encoding in enumerate(batch):
        length = len(encoding.token_ids)
        token_ids[row, :length] = encoding.token_ids
        mask[row, :length] = 1
        if encoding.type_ids is not None:
            type_ids[row, :length] = encoding.type_ids
    arrays = {"input_ids": token_ids, "attention_mask": mask} | ({"token_type_ids": type_ids} if type_ids.any() else {})
    return {name: torch.from_numpy(array).to(model.device) for name, array in arrays.items()}
