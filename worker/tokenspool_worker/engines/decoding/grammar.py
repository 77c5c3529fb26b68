"""Holds an output to a grammar, with llguidance."""

import threading
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
import numpy.typing as npt

from tokenspool_shared.errors import Refusal
from tokenspool_shared.grammars import llguidance_grammar
from tokenspool_shared.requests import Grammar


class Constraint:
    """Where one sequence stands in its grammar."""

    def __init__(
        self,
        matcher: llguidance.LLMatcher,
        vocabulary: llguidance.LLTokenizer,
        vocab_size: int,
        end_ids: frozenset[int],
    ) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._end_ids = end_ids

    def allowed(self) -> npt.NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.check()
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def record(self, token: int) -> None:
        if token in self._end_ids:
            return
        tokens = [token]
        if self._vocabulary.is_special_token(token) and not self._matcher.validate_tokens(tokens):
            # Text that was written before the grammar began may hold an added token, such as `<b>`, inside a string.
            tokens = [
                each
                for letter in self._vocabulary.decode_str(tokens)
                for each in self._vocabulary.greedy_tokenize(letter)
            ]
        self._matcher.consume_tokens(tokens)
        self.check()

    def check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            message = f"The output's grammar cannot be followed: {cause}. Simplify the schema or pattern."
            raise Refusal("invalid_grammar", message, param="response_format")


class GrammarCompiler:
    """May be called from any thread. llguidance releases the GIL while it compiles."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._vocabularies: dict[frozenset[int], llguidance.LLTokenizer] = {}

    def compile(self, grammar: Grammar, end_ids: frozenset[int]) -> Constraint:
        if not end_ids:
            message = "Structured output needs a model that has an end token. Leave the format out."
            raise Refusal("unsupported_parameter", message, param="response_format")
        # Verbose errors would quote the output.
        limits = llguidance.LLParserLimits(verbose_errors=False)
        vocabulary = self._vocabulary(end_ids)
        matcher = llguidance.LLMatcher(vocabulary, llguidance_grammar(grammar), log_level=0, limits=limits)
        constraint = Constraint(matcher, vocabulary, self._vocab_size, end_ids)
        constraint.check()
        return constraint

    def _vocabulary(self, end_ids: frozenset[int]) -> llguidance.LLTokenizer:
        with self._lock:
            if end_ids not in self._vocabularies:
                size = max(self._vocab_size, len(self._tokenizer))
                self._vocabularies[end_ids] = llguidance.hf.from_tokenizer(self._tokenizer, size, sorted(end_ids))
            return self._vocabularies[end_ids]
