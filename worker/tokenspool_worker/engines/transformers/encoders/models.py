"""The embedding model and the reranker behind the engine interface."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import Prompt
from tokenspool_worker.checkpoints.encoders import Layout
from tokenspool_worker.engines.decoding.requests import share_room
from tokenspool_worker.engines.interface import Encoding
from tokenspool_worker.engines.support.checks import check_input_ids
from tokenspool_worker.engines.transformers.encoders.head import Head
from tokenspool_worker.engines.transformers.encoders.inputs import TextSplitter, pad


class TransformersEmbedder:
    def __init__(
        self, model: PreTrainedModel, head: Head, splitter: TextSplitter, layout: Layout, context: int
    ) -> None:
        self._model = model
        self._head = head
        self._splitter = splitter
        self._frame = splitter.frame(1)
        self._layout = layout
        self._context = context
        self._vocab_size: int = model.config.get_text_config().vocab_size
        self.dimensions = len(self.embed([self._frame.fill(*splitter.split(["a"], "input"))])[0]) // 4

    def encode(self, inputs: Sequence[Prompt], *, truncate: bool, dimensions: int | None) -> list[Encoding]:
        if dimensions is not None and not 1 <= dimensions <= self.dimensions:
            message = f"`dimensions` is {dimensions}, but this model's vectors allow 1 to {self.dimensions}."
            raise Refusal("invalid_value", message, param="dimensions")
        texts = iter(self._splitter.split([self._layout.prompt + t for t in inputs if isinstance(t, str)], "input"))
        encodings = []
        for index, given in enumerate(inputs):
            if isinstance(given, str):
                encoding = self._frame.fill(self._fit(index, next(texts), self._frame.special_tokens, truncate))
            else:
                encoding = Encoding(self._fit(index, check_input_ids(index, given, self._vocab_size), 0, truncate))
            if not encoding.token_ids:
                raise Refusal("invalid_value", f"Input {index} has no tokens. Leave it out.", param="input")
            encodings.append(encoding)
        return encodings

    @torch.inference_mode()
    def embed(self, batch: Sequence[Encoding]) -> list[bytes]:
        if not batch:
            return []
        arguments = pad(batch, self._model)
        tokens = self._model(**arguments)[0].to(self._model.device)
        vectors = self._head(tokens, arguments["attention_mask"])[:, : self._layout.dimensions]
        return [vector.tobytes() for vector in vectors.cpu().numpy().astype("<f4", copy=False)]

    def shorten(self, vector: bytes, dimensions: int) -> bytes:
        """The leading values, of unit length again where the model's vectors are."""
        values = np.frombuffer(vector, "<f4")[:dimensions]
        if self._head.normalizes:
            values = values / max(float(np.linalg.norm(values)), 1e-12)
        return values.astype("<f4").tobytes()

    def close(self) -> None:
        vars(self).pop("_model", None)
        torch.cuda.empty_cache()

    def _fit(self, index: int, token_ids: list[int], special_tokens: int, truncate: bool) -> list[int]:
        length = len(token_ids) + special_tokens
        if length > self._context and not truncate:
            raise Refusal(
                "context_length_exceeded",
                f"Input {index} has {length} tokens, but this model takes at most {self._context}. "
                "Shorten it, or set `truncate` to true.",
                param="input",
            )
        return self._splitter.cut(token_ids, self._context - special_tokens)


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
