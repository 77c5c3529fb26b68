"""Embedding and reranking on llama-server, with its own tokenizer."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenspool_shared.errors import Refusal
from tokenspool_shared.models import ModelInfo
from tokenspool_shared.requests import Prompt
from tokenspool_worker.engines.decoding.requests import share_room
from tokenspool_worker.engines.interface import Encoding
from tokenspool_worker.engines.llama_server.supervisor import Supervisor
from tokenspool_worker.engines.support.checks import check_input_ids


class LlamaServerEmbedder:
    def __init__(self, server: Supervisor, info: ModelInfo) -> None:
        self._server = server
        self._info = info
        word, framed = _tokenize(server, "a", "input"), _tokenize(server, "a", "input", framed=True)
        self._closing_tokens = len(framed) - framed.index(word[0]) - len(word)
        self._dimensions = len(self.embed([Encoding(framed)])[0]) // 4

    def encode(self, inputs: Sequence[Prompt], *, truncate: bool, dimensions: int | None) -> list[Encoding]:
        if dimensions is not None and not 1 <= dimensions <= self._dimensions:
            message = f"`dimensions` must be from 1 to {self._dimensions} for this model, not {dimensions}."
            raise Refusal("invalid_value", message, param="dimensions")
        return [Encoding(self._token_ids(index, given, truncate)) for index, given in enumerate(inputs)]

    def embed(self, batch: Sequence[Encoding]) -> list[bytes]:
        if not batch:
            return []
        answer = self._server.call("/v1/embeddings", {"input": [list(each.token_ids) for each in batch]})
        rows = sorted(answer["data"], key=lambda row: row["index"])
        return [np.array(row["embedding"], "<f4").tobytes() for row in rows]

    def shorten(self, vector: bytes, dimensions: int) -> bytes:
        leading = np.frombuffer(vector, "<f4", count=dimensions)
        return bytes((leading / (np.linalg.norm(leading) or 1)).astype("<f4").tobytes())

    def close(self) -> None:
        self._server.close()

    def _token_ids(self, index: int, given: Prompt, truncate: bool) -> list[int]:
        context, vocab_size = self._info.context, self._info.vocab_size
        ids = _tokenize(self._server, given, "input", framed=True) if isinstance(given, str) else given
        if not check_input_ids(index, ids, vocab_size):
            raise Refusal("invalid_value", f"Input {index} has no tokens. Leave it out.", param="input")
        if len(ids) <= context:
            return ids
        if not truncate:
            message = (
                f"Input {index} has {len(ids)} tokens, past this model's {context}. Shorten it, or set `truncate`."
            )
            raise Refusal("context_length_exceeded", message, param="input")
        closing = self._closing_tokens if isinstance(given, str) else 0
        return ids[: context - closing] + ids[len(ids) - closing :]


@dataclass(frozen=True, slots=True)
class _Pair(Encoding):
    """llama-server frames a pair by the model's own rule, so it takes text. The ids are only for counting."""

    query: str = ""
    document: str = ""


class LlamaServerReranker:
    def __init__(self, server: Supervisor, info: ModelInfo) -> None:
        self._server = server
        # Qwen3 rerankers end in a softmax. The others give a logit.
        self._gives_probabilities = (info.architecture or "").startswith("qwen3")
        probe = server.call("/rerank", {"query": "a", "documents": ["a"]})
        self._framing_tokens: int = probe["usage"]["prompt_tokens"] - 2 * len(_tokenize(server, "a", "query"))
        self._room = info.context - self._framing_tokens

    def encode(self, query: str, documents: Sequence[str]) -> list[Encoding]:
        query_ids = _tokenize(self._server, query, "query")
        pairs: list[Encoding] = []
        for document in documents:
            document_ids = _tokenize(self._server, document, "documents")
            for_query, for_document = share_room(len(query_ids), len(document_ids), self._room)
            (first, first_ids), (second, second_ids) = (
                self._cut(query, query_ids, for_query),
                self._cut(document, document_ids, for_document),
            )
            pairs.append(_Pair([*first_ids, *second_ids, *[0] * self._framing_tokens], query=first, document=second))
        return pairs

    def score(self, batch: Sequence[Encoding]) -> list[float]:
        scores = []
        for query, pairs in itertools.groupby((p for p in batch if isinstance(p, _Pair)), lambda pair: pair.query):
            answer = self._server.call("/rerank", {"query": query, "documents": [pair.document for pair in pairs]})
            rows = sorted(answer["results"], key=lambda row: row["index"])
            scores += [self._probability(row["relevance_score"]) for row in rows]
        return scores

    def close(self) -> None:
        self._server.close()

    def _probability(self, score: float) -> float:
        return score if self._gives_probabilities else (1 + math.tanh(score / 2)) / 2

    def _cut(self, text: str, ids: list[int], most: int) -> tuple[str, list[int]]:
        # Text that was cut may split into other tokens than it came from, so it is counted again.
        kept = most
        original = ids
        while len(ids) > most:
            text = self._server.call("/detokenize", {"tokens": original[:kept]})["content"]
            ids = _tokenize(self._server, text, "documents")
            kept = max(0, kept - max(1, len(ids) - most))
        return text, ids


def _tokenize(server: Supervisor, text: str, param: str, *, framed: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Refusal("invalid_value", f"`{param}` holds a lone surrogate, which is not text.", param=param) from None
    tokens: list[int] = server.call("/tokenize", {"content": text, "add_special": framed})["tokens"]
    return tokens
