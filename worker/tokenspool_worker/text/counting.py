"""Counts tokens for clients: a prompt's, from the plan that its job would get, and a running job's."""

from collections.abc import Callable, Sequence

from tokenspool_shared.events import LoggedTokens
from tokenspool_shared.jobs import Usage
from tokenspool_shared.models import ModelInfo
from tokenspool_shared.requests import GenerateRequest
from tokenspool_shared.tokenizing import Detokenize, Question, Tokenize, Tokenized
from tokenspool_worker.text.plan import Plan
from tokenspool_worker.text.sampling import check_token_ids
from tokenspool_worker.text.tokenizer import Tokenizer

Planner = Callable[[GenerateRequest, ModelInfo], Plan]

_NO_LIMIT = 2**40


def answer_question(question: Question, plan: Planner, tokenizer: Tokenizer, info: ModelInfo) -> Tokenized:
    if isinstance(question, Detokenize):
        check_token_ids(question.token_ids, info, "tokens")
        return Tokenized(text=tokenizer.decode(question.token_ids), context=info.context)
    token_ids, pieces = _prompt_ids(question, plan, tokenizer, info), None
    if question.with_pieces:
        pieces = [tokenizer.token_bytes(token_id).decode(errors="replace") for token_id in token_ids]
    return Tokenized(token_ids=token_ids, pieces=pieces, context=info.context)


def _prompt_ids(question: Tokenize, plan: Planner, tokenizer: Tokenizer, info: ModelInfo) -> list[int]:
    request = question.request
    match request.prompts:
        # No job could have these prompts.
        case [str(text)] if not text or not question.add_special_tokens:
            return tokenizer.encode(text, add_special_tokens=question.add_special_tokens)
    if request.truncate_keep is None:
        info = info.model_copy(update={"context": _NO_LIMIT})
    return plan(request, info).prompts[0].token_ids


class RunningUsage:
    """Adds to each event how many tokens its choice has used so far, those of earlier attempts included."""

    def __init__(self, plan: Plan, logged: Sequence[LoggedTokens]) -> None:
        self._prompts = [len(prompt.token_ids) for prompt in plan.prompts for _ in range(plan.candidates)]
        self._generated = [0] * len(self._prompts)
        for entry in logged:
            self._generated[entry.event.index] += len(entry.token_ids)

    def added_to(self, entry: LoggedTokens) -> LoggedTokens:
        index = entry.event.index
        self._generated[index] += len(entry.token_ids)
        prompt, generated = self._prompts[index], self._generated[index]
        usage = Usage(prompt_tokens=prompt, completion_tokens=generated, total_tokens=prompt + generated)
        return LoggedTokens(entry.event.model_copy(update={"usage": usage}), entry.token_ids)
