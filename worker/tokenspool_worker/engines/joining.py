"""Two updates of one sequence, as one."""

from dataclasses import replace

from tokenspool_worker.engines.interface import Update


def joined(first: Update, second: Update) -> Update:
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
