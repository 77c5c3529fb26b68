"""What a job's first attempt decides, and every later attempt keeps to."""

from functools import partial
from typing import Any, Literal

from tokenspool_shared.errors import Refusal
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.models import ModelInfo
from tokenspool_shared.requests import GenerateRequest, Grammar, Prompt, Sampling, check_conflicts
from tokenspool_worker.text.format1 import ToolUse, reads_alike, tool_use
from tokenspool_worker.text.output.detokenizer import Detokenizer
from tokenspool_worker.text.output.format import OutputFormat
from tokenspool_worker.text.prompt.conversation import ChatFormat, render_conversation
from tokenspool_worker.text.prompt.infill import Infill
from tokenspool_worker.text.prompt.window import Tokens, Window
from tokenspool_worker.text.reader import Expectation
from tokenspool_worker.text.sampling import check_token_ids, require_capability, resolve_sampling
from tokenspool_worker.text.tokenizer import Tokenizer
from tokenspool_worker.text.tools.enforcement import CallGrammars
from tokenspool_worker.text.tools.rules import CallRules, plan_calls
from tokenspool_worker.text.tools.schemas import closed

# Ends the fingerprint of a plan that a worker of format 1 would misread, which then takes it for another model's.
_NOT_FOR_FORMAT_1 = "+format"
_LONGEST_PREAMBLE = 200


class PlannedPrompt(Frozen):
    token_ids: list[int]
    max_tokens: int
    # The answer goes on from the prompt's last word, so a space at its start is real.
    continues_text: bool = False
    echo: str | None = None


class Plan(Frozen):
    """Stored with the job. With the request, it holds everything that gives the job's token ids their meaning."""

    fingerprint: str
    prompts: list[PlannedPrompt]
    # Sequences for each prompt: `best_of`, or else `n`.
    candidates: int = 1
    sampling: Sampling = Sampling()
    end_ids: list[int] = []
    stop: list[str] = []
    # Set also where only `best_of` needs them.
    logprobs: int | None = None
    # Binds from the first token.
    grammar: Grammar | None = None
    # Binds the answer, where a thought or calls may come first.
    answer_grammar: Grammar | None = None
    # "possible": the model may open its answer with a thought. "open": the prompt has opened it already.
    thinking: Literal["possible", "open"] | None = None
    format: OutputFormat | None = None
    calls: CallRules | None = None
    tools: ToolUse | None = None

    @property
    def model_fingerprint(self) -> str:
        return self.fingerprint.removesuffix(_NOT_FOR_FORMAT_1)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.prompts)

    def reading(self) -> tuple[OutputFormat, CallRules | None]:
        """The format of the output and the rules for its calls, whichever release made the plan."""
        return self.tools.upgraded() if self.tools and not self.calls else (self.format or OutputFormat(), self.calls)

    def expectation(self, request: GenerateRequest) -> Expectation | None:
        """What the reader looks for. None where the output is all text."""
        output, rules = self.reading()
        if not (self.thinking or rules):
            return None
        tools = request.tools if rules else []
        return Expectation(
            output,
            may_think=self.thinking is not None,
            thinking=self.thinking == "open",
            rules=rules,
            schemas={tool.name: tool.parameters or {} for tool in tools},
            grammars=CallGrammars(rules, tools, output) if rules and rules.enforces else None,
            answer=self.answer_grammar,
            # A model that was never taught to call tools has no call at the end of its prose.
            preamble=min(_LONGEST_PREAMBLE, self.prompts[0].max_tokens // 2) if rules and output.calls else 0,
            turn_ends=frozenset(self.stop) - frozenset(request.stop),
        )


def plan_job(request: GenerateRequest, defaults: Sampling, chat: ChatFormat, info: ModelInfo) -> Plan:
    """Resolve and tokenize a request, or raise `Refusal`."""
    check_conflicts(request)
    tokenizer = chat.renderer.tokenizer
    sampling = resolve_sampling(request.sampling, defaults, info)
    candidates = _count_candidates(request, info)
    rules = plan_calls(request, info)
    grammar = None if rules and rules.required else request.grammar
    if grammar and grammar.json_schema:
        grammar = Grammar(json_schema=closed(grammar.json_schema))
    _check_capabilities(request, grammar, info)
    if grammar or (rules and rules.required):
        sampling = sampling.model_copy(update={"ignore_eos": None})
    window = Window(
        context=info.context,
        param="prompt" if request.messages is None else "messages",
        max_tokens=request.sampling.max_tokens,
        default_max_tokens=defaults.max_tokens,
        keep=request.truncate_keep,
        limit=request.prompt_limit,
    )
    plan = Plan(
        fingerprint=info.fingerprint,
        prompts=[],
        candidates=candidates,
        sampling=sampling,
        stop=request.stop,
        logprobs=(request.logprobs or 0) if candidates > request.n else request.logprobs,
        grammar=grammar,
        calls=rules,
    )
    if request.messages is not None:
        return _for_format_1(_plan_chat(plan, request, window, chat, info))
    if not request.prompts:
        raise Refusal("invalid_value", "`prompt` is empty. Send at least one prompt.", param="prompt")
    infill = Infill.of(tokenizer, _start_ids(tokenizer)) if request.suffix else None
    prompts = [_plan_prompt(prompt, request, infill, window, tokenizer, info) for prompt in request.prompts]
    end_ids = tokenizer.end_ids | (infill.end_ids if infill else frozenset())
    return plan.model_copy(update={"prompts": prompts, "end_ids": sorted(end_ids)})


def can_resume(plan: Plan, info: ModelInfo) -> bool:
    """Whether this model can go on from the tokens that an earlier attempt logged."""
    needs = set()
    if plan.grammar or plan.answer_grammar:
        needs.add("resume_grammar")
    if (rules := plan.reading()[1]) and rules.enforces:
        needs |= {"lark" if rules.lark else "json_schema", *(["resume_grammar"] if rules.streamed else [])}
    # The repetition penalty counts prompt and output alike, so it survives an engine that replays output as prompt.
    if plan.sampling.presence_penalty or plan.sampling.frequency_penalty:
        needs.add("resume_penalties")
    fits = all(len(prompt.token_ids) + prompt.max_tokens <= info.context for prompt in plan.prompts)
    return plan.model_fingerprint == info.fingerprint and needs <= info.capabilities and fits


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
        require_capability(info, "json_schema", "response_format")
    else:
        kind = "choice" if grammar.regex is None else "regex"
        require_capability(info, kind, kind)


def _plan_chat(plan: Plan, request: GenerateRequest, window: Window, chat: ChatFormat, info: ModelInfo) -> Plan:
    tokenizer, output = chat.renderer.tokenizer, chat.output
    text = render_conversation(request, chat)
    cue = text[-128:].rstrip()
    opened = cue.endswith(output.thought_open.strip())
    fields: dict[str, Any] = {"thinking": "open" if opened else "possible"}
    may_think = opened or (chat.thinks and not cue.endswith(output.thought_close.strip()))
    if plan.grammar and (plan.calls or (may_think and request.template_kwargs.get("enable_thinking") is not False)):
        fields |= {"grammar": None, "answer_grammar": plan.grammar}
    elif plan.grammar:
        fields["thinking"] = None
        text += (f"\n{output.thought_close.strip()}\n\n" if opened else "") + output.answer_open
    if plan.calls or "answer_grammar" in fields or not reads_alike(output):
        fields["format"] = output

    # The template writes the start token itself.
    token_ids, max_tokens = window.fit(window.tokenize(text, partial(tokenizer.encode, add_special_tokens=False)))
    check_token_ids(token_ids, info, "messages")
    echo = _text_of(token_ids, tokenizer) if request.echo else None
    fields["prompts"] = [PlannedPrompt(token_ids=token_ids, max_tokens=max_tokens, echo=echo)]

    ends = {end: tokenizer.token_id(end) for end in chat.ends}
    fields["end_ids"] = sorted(tokenizer.end_ids.union(each for each in ends.values() if each is not None))
    if not (plan.sampling.ignore_eos or plan.grammar):
        written = (end for end, token_id in ends.items() if token_id is None)
        fields["stop"] = [*plan.stop, *dict.fromkeys((*tokenizer.turn_ends, *written))]
    return plan.model_copy(update=fields)


def _for_format_1(plan: Plan) -> Plan:
    """A worker of format 1 ignores what it does not know, so it is either told how to read the plan or kept from it."""
    output, rules = plan.reading()
    tools = rules and tool_use(output, rules)
    if (reads_alike(output) or not plan.thinking) and not plan.answer_grammar and bool(tools) == bool(rules):
        return plan.model_copy(update={"tools": tools})
    return plan.model_copy(update={"fingerprint": plan.fingerprint + _NOT_FOR_FORMAT_1})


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
