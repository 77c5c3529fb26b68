"""Holds tool calls to their schemas without changing a call that is valid.

The model writes freely, and each token of a call's arguments is checked before it is read. Only the first token that
breaks the schema is withdrawn, and only then does the engine get a grammar.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from tokenspool_shared.requests import Grammar, Tool
from tokenspool_worker.text.output.context import Context
from tokenspool_worker.text.output.cursor import END, Cursor
from tokenspool_worker.text.output.format import DESCRIBED_CALLS, CallFormat, OutputFormat
from tokenspool_worker.text.tools.grammar import arguments_grammar, call_grammar
from tokenspool_worker.text.tools.rules import CallRules, EagerGrammars
from tokenspool_worker.text.tools.schemas import envelope_schema


@dataclass
class WrongCall(Exception):
    """The call that is being read must be written again: whole, or from `position` on under `grammar`."""

    position: int | None = None
    grammar: Grammar | None = None


class CallGrammars:
    """One job's grammars, shared by its choices."""

    def __init__(self, rules: CallRules, tools: list[Tool], output: OutputFormat) -> None:
        self._rules = rules
        self._schemas = rules.schemas(tools) if rules.enforced else {}
        self._output = output
        self._matchers: dict[tuple[str, CallFormat], LLMatcher] = {}

    def whole_call(self, *, first: bool) -> tuple[Grammar, str]:
        """The grammar of a call of any tool, and the markup to put before it."""
        call = self._output.calls or DESCRIBED_CALLS
        if self._rules.eager:
            return self._rules.eager.call, ""
        if self._rules.lark:
            return Grammar(lark=call_grammar(call, self._schemas, self._output.markers, first=first)), ""
        markup = (call.section_open if first else "") + call.open if call.name_key else ""
        return Grammar(json_schema=envelope_schema(self._schemas, call.arguments_key or "arguments")), markup

    def arguments(self, name: str, call: CallFormat) -> Callable[[str], Grammar]:
        schema, markers = self._schemas[name], self._output.markers
        return lambda written: Grammar(lark=arguments_grammar(call, schema, markers, written))

    def matcher(self, name: str, call: CallFormat) -> LLMatcher:
        """A fresh check of a tool's arguments, which takes bytes."""
        if (name, call) not in self._matchers:
            grammar = LLMatcher.grammar_from_lark(arguments_grammar(call, self._schemas[name], {}))
            self._matchers[name, call] = LLMatcher(_bytes(), grammar, log_level=0)
        return self._matchers[name, call].deep_copy()


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def _consumes(matcher: LLMatcher, text: str) -> bool:
    data = list(text.removesuffix(END).encode())
    return matcher.try_consume_tokens(data) == len(data) and (not text.endswith(END) or matcher.is_accepting())


class Enforcer:
    """Follows the calls of one choice. While the engine has a grammar, there is nothing to check."""

    def __init__(self, rules: CallRules, grammars: CallGrammars, cursor: Cursor, context: Context) -> None:
        self._rules = rules
        self._grammars = grammars
        self._cursor = cursor
        self._context = context
        self._matcher: LLMatcher | None = None
        self._bind: Callable[[], None] = lambda: None
        self._rewriting = False

    @property
    def bound(self) -> bool:
        return self._context.bound

    @property
    def active(self) -> bool:
        """A call is being checked, or written under its grammar."""
        return self._matcher is not None or self._rewriting

    def begin_envelope(self, position: int) -> None:
        """A JSON object begins where markup has announced a call."""

    def begin_arguments(self, name: str, call: CallFormat, position: int, whole: str | None = None) -> None:
        """Check the name, and the arguments: `whole`, or else those that begin at the cursor. Raises `WrongCall`.

        `position` is where the name or its envelope began.
        """
        if self.bound or not self._rules.enforced:
            return
        if name not in self._rules.names:
            raise WrongCall
        if name not in self._rules.enforced:
            return
        matcher, start = self._grammars.matcher(name, call), self._cursor.position
        if not _consumes(matcher, self._cursor.slice(start) if whole is None else whole + END):
            raise WrongCall
        self._matcher = matcher
        self._bind = lambda: self._context.bind(start, self._grammars.arguments(name, call))

    def unreadable_call(self) -> None:
        """The model has plainly begun a call, which cannot be read. Raises `WrongCall` where calls are enforced."""
        if self._rules.enforced and not self.bound and not self._cursor.cut_short:
            raise WrongCall

    def admits(self, text: str) -> bool:
        """Whether the cursor may be given this text. If not, it has been withdrawn, or else `WrongCall` is raised."""
        if self._matcher is None or _consumes(self._matcher, text):
            return True
        if not self._rules.streamed:
            raise WrongCall
        self._matcher = None
        self._bind()
        return False

    def rewrite(self, position: int, wrong: WrongCall, *, first: bool, markup: str = "") -> None:
        """Have the call that began at `position` written again, after `markup`."""
        grammar, opener = (wrong.grammar, "") if wrong.grammar else self._grammars.whole_call(first=first)
        self._matcher, self._rewriting = None, True
        self._context.rewrite(position if wrong.position is None else wrong.position, grammar, markup + opener)

    def end_call(self) -> None:
        self._matcher, self._rewriting = None, False
        self._context.release()


class EagerEnforcer(Enforcer):
    """Withdraws the start of every call, at the very token where a worker of format 1 did."""

    @property
    def _eager(self) -> EagerGrammars:
        assert self._rules.eager
        return self._rules.eager

    def begin_envelope(self, position: int) -> None:
        if not self.bound:
            raise WrongCall(position)

    def begin_arguments(self, name: str, call: CallFormat, position: int, whole: str | None = None) -> None:
        if self.bound:
            return
        if call.name_key or name not in self._rules.names:
            raise WrongCall(position)
        if name in self._eager.arguments:
            raise WrongCall(self._cursor.position, self._eager.arguments[name])
