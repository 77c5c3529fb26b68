"""Refuses a sequence that the engine could not run, before it can harm a batch."""

import math
from collections.abc import Iterable

from tokenspool_shared.errors import Refusal
from tokenspool_worker.engines.interface import SequenceRequest


def check_request(request: SequenceRequest, *, context: int, vocab_size: int) -> None:
    if not request.prompt_ids:
        raise Refusal("invalid_value", "The prompt has no tokens. Send at least one.", param="prompt")
    length = len(request.prompt_ids) + len(request.output_ids)
    if length > context:
        message = f"The sequence has {length} tokens, and the model's context is {context}. Shorten the prompt."
        raise Refusal("context_length_exceeded", message, param="prompt")
    _check_ids([*request.prompt_ids, *request.output_ids], vocab_size, "prompt")
    _check_ids(request.sampling.logit_bias, vocab_size, "logit_bias")
    if any(math.isnan(bias) for bias in request.sampling.logit_bias.values()):
        raise Refusal("invalid_value", "`logit_bias` holds NaN. Give a number for each token.", param="logit_bias")
    for name in request.sampling.engine_sampling:
        message = f"The transformers engine has no sampling option `{name}`. Leave it out, or use another engine."
        raise Refusal("unsupported_parameter", message, param=name)


def _check_ids(token_ids: Iterable[int], vocab_size: int, param: str) -> None:
    for token in token_ids:
        if not 0 <= token < vocab_size:
            message = f"`{param}` holds the token id {token}. Use this model's ids, from 0 to {vocab_size - 1}."
            raise Refusal("invalid_value", message, param=param)
