"""Turns texts into a padded batch of token ids, framed by a model's special tokens and cut to its context."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from tokenizers import Tokenizer, normalizers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tokenspool_shared.errors import Refusal
from tokenspool_worker.engines.interface import Encoding


class TextSplitter:
    """A private copy of the tokenizer whose settings never change, so that any thread may use it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, lower_case: bool) -> None:
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        if lower_case:
            own = [self._backend.normalizer] if self._backend.normalizer else []
            self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self._keeps_end = tokenizer.truncation_side == "left"
        self._has_types = "token_type_ids" in tokenizer.model_input_names

    def split(self, texts: Sequence[str], param: str) -> list[list[int]]:
        """Each text's ids, without special tokens."""
        try:
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        except (TypeError, UnicodeError):
            raise Refusal(
                "invalid_value", f"`{param}` is not valid Unicode: it holds a lone surrogate.", param=param
            ) from None

    def cut(self, token_ids: list[int], count: int) -> list[int]:
        return token_ids[max(len(token_ids) - count, 0) :] if self._keeps_end else token_ids[:count]

    def frame(self, texts: int) -> "Frame":
        """Learn from a sample where the special tokens go around one text or a pair."""
        sample = self._backend.encode("a", "a" if texts == 2 else None)
        runs = groupby(zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True), lambda token: token[:2])
        return Frame([(text, type_id, [token[2] for token in run]) for (text, type_id), run in runs], self._has_types)


class Frame:
    """Runs of (text's index, type id, token ids). A run without an index is special tokens."""

    def __init__(self, runs: list[tuple[int | None, int, list[int]]], has_types: bool) -> None:
        self._runs = runs
        self._has_types = has_types
        self.special_tokens = sum(len(token_ids) for text, _, token_ids in runs if text is None)

    def fill(self, *texts: list[int]) -> Encoding:
        token_ids: list[int] = []
        type_ids: list[int] = []
        for text, type_id, special in self._runs:
            run = special if text is None else texts[text]
            token_ids += run
            type_ids += [type_id] * len(run)
        return Encoding(token_ids, type_ids if self._has_types and any(type_ids) else None)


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
