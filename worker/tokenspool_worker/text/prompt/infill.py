"""Prompts that ask a code model for the text between a prefix and a suffix."""

from dataclasses import dataclass

from tokenspool_shared.errors import Refusal
from tokenspool_worker.text.prompt.window import Tokens
from tokenspool_worker.text.tokenizer import Tokenizer

# The markers before the prefix, the suffix and the middle, and those that end the middle.
_FAMILIES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>")),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<|endoftext|>", "<file_sep>")),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>", ("<|endoftext|>",)),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", ("<|EOT|>",)),
    ("▁<PRE>", "▁<SUF>", "▁<MID>", ("▁<EOT>",)),
)


@dataclass(frozen=True, slots=True)
class Infill:
    opening: list[int]
    before_suffix: int
    before_middle: int
    end_ids: frozenset[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer, start_ids: list[int]) -> "Infill":
        for *markers, ends in _FAMILIES:
            prefix, suffix, middle = map(tokenizer.token_id, markers)
            if prefix is not None and suffix is not None and middle is not None:
                known_ends = map(tokenizer.token_id, (*ends, "<|file_separator|>"))
                end_ids = frozenset(end for end in known_ends if end is not None)
                return cls([*start_ids, prefix], suffix, middle, end_ids | {prefix, suffix, middle})
        message = "This model has no infill tokens, so it cannot honour `suffix`. Leave it out, or use a code model."
        raise Refusal("unsupported_parameter", message, param="suffix")

    def around(self, prefix: Tokens, suffix: Tokens) -> Tokens:
        ids = [*self.opening, *prefix.ids, self.before_suffix, *suffix.ids, self.before_middle]
        count = len(self.opening) + prefix.count + suffix.count + 2
        return Tokens(ids, count, prefix.exact and suffix.exact)
