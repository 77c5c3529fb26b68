"""What a job's first attempt decides, and every later attempt keeps to."""

from functools import partial

from tokenspool_shared.errors import Refusal
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.models import ModelInfo
from tokenspool_shared.requests import GenerateRequest, Grammar, Prompt, Sampling, check_conflicts
from tokenspool_worker.text.output.detokenizer import Detokenizer
from tokenspool_worker.text.output.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from tokenspool_worker.text.prompt.conversation import render_conversation
from tokenspool_worker.text.prompt.infill import Infill
from tokenspool_worker.text.prompt.window import Tokens, Window
from tokenspool_worker.text.sampling import check_token_ids, require_capability, resolve_sampling
from tokenspool_worker.text.tokenizer import Tokenizer
from tokenspool_worker.text.tools.formats import StrictCalls, ToolUse
from tokenspool_worker.text.tools.offer import plan_tools
from tokenspool_worker.text.tools.schemas import closed


class PlannedPrompt(Frozen):
    token_ids: list[int]
    max_tokens: int
    # The answer goes on from the prompt's last word, so a space at its start is real.
    continues_text: bool = False
    echo: str | None = None


class Plan(Frozen):
    """Stored with the job. It holds everything that gives the job's token ids their meaning."""

    fingerprint: str
    prompts: list[PlannedPrompt]
    # Sequences for each prompt: `best_of`, or else `n`.
    candidates: int = 1
    sampling: Sampling = Sampling()
    end_ids: list[int] = []
    stop: list[str] = []
    # Set also where only `best_of` needs them.
    logprobs: int | None = None
    grammar: Grammar | None = None
    tools: ToolUse | None = None
    thinking: Thinking | None = None

    @property
    def strict_calls(self) -> StrictCalls | None:
        return self.tools.strict if self.tools else None

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.prompts)


def plan_job(request: GenerateRequest, defaults: Sampling, tokenizer: Tokenizer, info: ModelInfo) -> Plan:
    """Resolve and tokenize a request, or raise `Refusal`."""
    check_conflicts(request)
    sampling = resolve_sampling(request.sampling, defaults, info)
    candidates = _count_candidates(request, info)
    tools, grammar = plan_tools(request, tokenizer.chat_template, info)
    if grammar and grammar.json_schema:
        grammar = Grammar(json_schema=closed(grammar.json_schema))
    _check_capabilities(request, grammar, info)
    if grammar:
        sampling = sampling.model_copy(update={"ignore_eos": None})
    window = Window(
        context=info.context,
        param="prompt" if request.messages is None else "messages",
        max_tokens=request.sampling.max_tokens,
        default_max_tokens=defaults.max_tokens,
        keep=request.truncate_keep,
        limit=request.prompt_limit,
    )
    end_ids, stop, thinking = tokenizer.end_ids, request.stop, None
    if request.messages is None:
        if not request.prompts:
            raise Refusal("invalid_value", "`prompt` is empty. Send at least one prompt.", param="prompt")
        infill = Infill.of(tokenizer, _start_ids(tokenizer)) if request.suffix else None
        prompts = [_plan_prompt(prompt, request, infill, window, tokenizer, info) for prompt in request.prompts]
        end_ids |= infill.end_ids if infill else frozenset()
    else:
        prompt, thinking = _plan_chat(request, grammar, window, tokenizer, info)
        prompts = [prompt]
        stop = stop if sampling.ignore_eos or grammar else [*stop, *tokenizer.turn_ends]
    return Plan(
        fingerprint=info.fingerprint,
        prompts=prompts,
        candidates=candidates,
        sampling=sampling,
        end_ids=sorted(end_ids),
        stop=stop,
        logprobs=(request.logprobs or 0) if candidates > request.n else request.logprobs,
        grammar=grammar,
        tools=tools,
        thinking=thinking,
    )


def can_resume(plan: Plan, info: ModelInfo) -> bool:
    """Whether this model can go on from the tokens that an earlier attempt logged."""
    needs = set()
    if plan.grammar:
        needs.add("resume_grammar")
    if plan.strict_calls:
        needs.add("resume_grammar" if plan.strict_calls.streamed else "json_schema")
    # The repetition penalty counts prompt and output alike, so it survives an engine that replays output as prompt.
    if plan.sampling.presence_penalty or plan.sampling.frequency_penalty:
        needs.add("resume_penalties")
    fits = all(len(prompt.token_ids) + prompt.max_tokens <= info.context for prompt in plan.prompts)
    return plan.fingerprint == info.fingerprint and needs <= info.capabilities and fits


def _count_candidates(request: GenerateRequest, info: ModelInfo) -> int:
    if request.best_of is None or request.best_of == request.n:
        return request.n
    require_capability(info, "logprobs", "best_of")
    return request.best_of


def _check_capabilities(request: GenerateRequest, grammar: Grammar | None, info: ModelInfo) -> None:
    if request.logprobs is not None:
        require_capability(info, "logprobs", "logprobs")
        if request.echo:
            require_capability(info, "prompt_logprobs", "echo")
    if grammar is None:
        return
    if grammar.json_schema is not None:
        require_capability(
            info, "json_schema", "tool_choice" if request.tool_choice == "required" else "response_format"
        )
    else:
        kind = "choice" if grammar.regex is None else "regex"
        require_capability(info, kind, kind)


def _plan_chat(
    request: GenerateRequest, grammar: Grammar | None, window: Window, tokenizer: Tokenizer, info: ModelInfo
) -> tuple[PlannedPrompt, Thinking | None]:
    text = render_conversation(request, tokenizer)
    opened = text[-64:].rstrip().endswith(THINK_OPEN)
    thinking: Thinking | None = "open" if opened else "possible"
    if grammar:
        # A grammar binds from the first token, which leaves no place to think.
        thinking = None
        text += f"\n{THINK_CLOSE}\n\n" if opened else ""
    # The template writes the start token itself.
    token_ids, max_tokens = window.fit(window.tokenize(text, partial(tokenizer.encode, add_special_tokens=False)))
    check_token_ids(token_ids, info, "messages")
    echo = _text_of(token_ids, tokenizer) if request.echo else None
    return PlannedPrompt(token_ids=token_ids, max_tokens=max_tokens, echo=echo), thinking


def _plan_prompt(
    prompt: Prompt,
    request: GenerateRequest,
    infill: Infill | None,
    window: Window,
    tokenizer: Tokenizer,
    info: ModelInfo,
) -> PlannedPrompt:
    encode = partial(tokenizer.encode, add_special_tokens=False) if infill else partial(_encode_prompt, tokenizer)
    tokens = window.tokenize(prompt, encode) if isinstance(prompt, str) else Tokens.of(prompt)
    if infill:
        tokens = infill.around(tokens, window.tokenize(request.suffix or "", encode))
    token_ids, max_tokens = window.fit(tokens)
    check_token_ids(token_ids, info, "prompt")
    echo = None
    if request.echo:
        echo = prompt if isinstance(prompt, str) and token_ids == tokens.ids else _text_of(token_ids, tokenizer)
    continues_text = not all(map(tokenizer.is_special, token_ids))
    return PlannedPrompt(token_ids=token_ids, max_tokens=max_tokens, continues_text=continues_text, echo=echo)


def _encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """With the tokenizer's start token, unless the text begins with it already."""
    token_ids = tokenizer.encode(text, add_special_tokens=True)
    start = _start_ids(tokenizer)
    return token_ids[1:] if start and token_ids[:2] == start * 2 else token_ids


def _start_ids(tokenizer: Tokenizer) -> list[int]:
    first = tokenizer.encode("a", add_special_tokens=True)[:1]
    return first if all(map(tokenizer.is_special, first)) else []


def _text_of(token_ids: list[int], tokenizer: Tokenizer) -> str:
    return "".join(map(Detokenizer(tokenizer, starts_text=True).push, token_ids))
