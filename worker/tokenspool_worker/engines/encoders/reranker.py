"""A cross-encoder."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from tokenspool_shared.errors import Refusal
from tokenspool_worker.engines.encoders.batch import pad
from tokenspool_worker.engines.encoders.inputs import TextSplitter, share_room
from tokenspool_worker.engines.interface import Encoding


class TransformersReranker:
    def __init__(self, model: PreTrainedModel, splitter: TextSplitter, prompt: str, context: int) -> None:
        self._model = model
        self._splitter = splitter
        self._frame = splitter.frame(2)
        self._prompt = prompt
        self._room = context - self._frame.special_tokens

    def encode(self, query: str, documents: Sequence[str]) -> list[Encoding]:
        [query_ids] = self._splitter.split([self._prompt + query], "query")
        encodings = []
        for index, document_ids in enumerate(self._splitter.split(documents, "documents")):
            kept = share_room(len(query_ids), len(document_ids), self._room)
            encoding = self._frame.fill(*map(self._splitter.cut, (query_ids, document_ids), kept))
            if not encoding.token_ids:
                raise Refusal("invalid_value", f"The query and document {index} have no tokens.", param="documents")
            encodings.append(encoding)
        return encodings

    @torch.inference_mode()
    def score(self, batch: Sequence[Encoding]) -> list[float]:
        if not batch:
            return []
        logits = self._model(**pad(batch, self._model)).logits[:, 0]
        # In float32, large logits would all tie at 1.
        scores: list[float] = logits.cpu().double().sigmoid().tolist()
        return scores

    def close(self) -> None:
        vars(self).pop("_model", None)
        torch.cuda.empty_cache()
