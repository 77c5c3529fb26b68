"""Answers questions for the tokenizer. A prompt's ids come from the plan that its job would get."""

from collections.abc import Callable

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
