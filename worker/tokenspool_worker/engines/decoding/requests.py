"""The rules that engines share for a request's tokens and its updates. They need no torch."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from tokenspool_shared.errors import Refusal
from tokenspool_shared.models import ModelInfo
from tokenspool_worker.engines.interface import SequenceRequest, Update


def check_request(request: SequenceRequest, *, context: int, vocab_size: int) -> None:
    """Refuse a sequence that no engine could run, before it can harm the running batch."""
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


def _check_ids(token_ids: Iterable[int], vocab_size: int, param: str) -> None:
    for token in token_ids:
        if not 0 <= token < vocab_size:
            message = f"`{param}` holds the token id {token}. Use this model's ids, from 0 to {vocab_size - 1}."
            raise Refusal("invalid_value", message, param=param)


def merge_updates(first: Update, second: Update) -> Update:
    """Two updates of one sequence, as one."""
    has_logprobs = first.logprobs is not None or second.logprobs is not None
    return replace(
        second,
        token_ids=[*first.token_ids, *second.token_ids],
        logprobs=[*(first.logprobs or ()), *(second.logprobs or ())] if has_logprobs else None,
        prompt_logprobs=second.prompt_logprobs if first.prompt_logprobs is None else first.prompt_logprobs,
        cached_tokens=first.cached_tokens + second.cached_tokens,
        drafted_tokens=first.drafted_tokens + second.drafted_tokens,
        accepted_tokens=first.accepted_tokens + second.accepted_tokens,
    )


def fit_request(request: SequenceRequest, info: ModelInfo) -> SequenceRequest:
    """The request, cut to the context. Refuses what the engine's library would fail on."""
    for name in request.sampling.engine_sampling.keys() - info.engine_sampling:
        known = ", ".join(sorted(info.engine_sampling)) or "none"
        message = f"The {info.engine} engine has no sampling option `{name}`. Its own options are: {known}."
        raise Refusal("unsupported_parameter", message, param=name)
    if request.prompt_logprobs and "prompt_logprobs" not in info.capabilities:
        message = f"The {info.engine} engine cannot score a prompt's tokens. Leave out `echo` or `logprobs`."
        raise Refusal("unsupported_parameter", message, param="echo")
    check_request(request, context=info.context, vocab_size=info.vocab_size)
    return replace(request, max_tokens=min(request.max_tokens, info.context - len(request.prompt_ids)))


def finish_on_arrival(request: SequenceRequest) -> Literal["stop", "length"] | None:
    """How a sequence ends if nothing is left to do, as when its worker died just after its last token."""
    if not request.output_ids and request.prompt_logprobs:
        return None
    if len(request.output_ids) > request.grammar_from and is_end(request, request.output_ids[-1]):
        return "stop"
    return "length" if len(request.output_ids) >= request.max_tokens else None


def is_end(request: SequenceRequest, token: int) -> bool:
    # Nothing can follow a finished grammar, whatever `ignore_eos` says.
    return token in request.end_ids and (request.grammar is not None or not request.ignore_eos)


def derive_seed(*parts: int) -> int:
    """31 bits that depend on every part. Each library reserves some larger or negative seed to mean "random"."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps. The longer gives way first, and gets the odd token of a tie."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
