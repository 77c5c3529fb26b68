"""One choice's way from token ids to text, reasoning and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenspool_shared.outputs import FinishReason
from tokenspool_shared.requests import Grammar
from tokenspool_worker.text.output.detokenizer import Detokenizer
from tokenspool_worker.text.output.reasoning import THINK_CLOSE, THINK_OPEN, ReasoningSplitter
from tokenspool_worker.text.output.scanner import Scanner
from tokenspool_worker.text.output.transcript import Transcript
from tokenspool_worker.text.plan import Plan, PlannedPrompt
from tokenspool_worker.text.tokenizer import Tokenizer
from tokenspool_worker.text.tools.formats import SYNTAXES
from tokenspool_worker.text.tools.parser import ToolParser


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of an answer that the engine runs as one sequence. Only a strict tool call divides an answer."""

    grammar: Grammar | None
    # Where it begins among the answer's context ids.
    start: int = 0


class Context:
    """What the model reads back as its own answer, where some of what it wrote was withdrawn."""

    def __init__(self, tokenizer: Tokenizer, max_tokens: int) -> None:
        self.token_ids: list[int] = []
        self._pieces: list[str] = []
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens

    def add(self, token_id: int, text: str) -> None:
        self.token_ids.append(token_id)
        self._pieces.append(text)

    def withdraw(self, characters: int) -> None:
        """Drop the last characters. Where they begin inside a token, the rest of that token is tokenized again."""
        text = ""
        while len(text) < characters:
            self.token_ids.pop()
            text = self._pieces.pop() + text
        # A model writes a space as part of the token that follows it, and is not used to seeing one alone.
        kept = text[:-characters].rstrip(" ")
        for token_id in self._tokenize(kept)[: self._max_tokens - len(self.token_ids)]:
            self.add(token_id, "")

    def _tokenize(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so there the tokens are taken from after a line break."""
        alone = self._tokenizer.encode(text, add_special_tokens=False) if text else []
        if self._decodes_to(alone, text):
            return alone
        anchored = self._tokenizer.encode("\n" + text, add_special_tokens=False)
        tails = (anchored[start:] for start in range(len(anchored)))
        return next((tail for tail in tails if self._decodes_to(tail, text)), alone)

    def _decodes_to(self, token_ids: list[int], text: str) -> bool:
        return b"".join(map(self._tokenizer.token_bytes, token_ids)) == text.encode()


class Answer:
    """Tokens pass through the detokenizer, the stop strings, the reasoning splitter and the tool parser, in that order.

    Every stage sees one token at a time, so the state depends on the ids alone and not on how they arrived.
    """

    def __init__(self, plan: Plan, prompt: PlannedPrompt, tokenizer: Tokenizer, transcript: Transcript) -> None:
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        # Up to and with the token that closes the thinking.
        self.reasoning_tokens = 0
        self.segment = Segment(plan.grammar)
        self._in_call = False
        self._context = Context(tokenizer, prompt.max_tokens) if plan.strict_calls else None
        self._transcript = transcript
        self._max_tokens = prompt.max_tokens
        self._end_ids = frozenset(() if plan.sampling.ignore_eos else plan.end_ids)
        self._stops = Scanner(plan.stop)
        self._splitter = ReasoningSplitter(plan.thinking, transcript.reasoning) if plan.thinking else None
        self._parser = ToolParser(plan.tools, transcript) if plan.tools else None
        # A stop string may name a special token, which it must then get to see.
        markers = [*plan.stop, THINK_OPEN, THINK_CLOSE] if plan.thinking else [*plan.stop]
        if plan.tools:
            markers += SYNTAXES[plan.tools.format].markers
        self._detokenizer = Detokenizer(tokenizer, starts_text=not prompt.continues_text, markers=markers)

    @property
    def context_ids(self) -> Sequence[int]:
        """What the model goes on from: `token_ids`, less what was withdrawn."""
        return self._context.token_ids if self._context else self.token_ids

    def push(self, token_id: int) -> None:
        """Take the next token of an unfinished answer."""
        if not self._max_tokens:
            self.finish("length")
            return
        self.token_ids.append(token_id)
        if self._splitter and self._splitter.thinking:
            self.reasoning_tokens = len(self.token_ids)
        if token_id in self._end_ids:
            self.finish("stop")
            return
        piece = self._detokenizer.push(token_id)
        text, after_stop = self._stops.push(piece)
        if text:
            self._write(self._splitter.push(text) if self._splitter else text)
        if self._context and self._parser:
            self._context.add(token_id, piece)
            self._follow(self._parser, self._context)
        if after_stop is not None:
            self.finish("stop_string")
        elif self._parser and self._parser.satisfied:
            self.finish("stop")
        elif len(self.token_ids) >= self._max_tokens:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        """End the answer, and release whatever the stages held back."""
        text = self._stops.flush()
        self._write(self._splitter.push(text) + self._splitter.flush() if self._splitter else text)
        if self._parser:
            self._parser.flush()
            if self._parser.ended_whole and reason != "length":
                reason = "tool_calls"
        self.finish_reason = reason

    def _follow(self, parser: ToolParser, context: Context) -> None:
        """Begin a new segment where a strict call has begun or ended."""
        if withdrawn := parser.take_withdrawn():
            context.withdraw(withdrawn + len(self._stops.flush()))
            self._detokenizer.drop_unfinished()
        if withdrawn or (self._in_call and parser.grammar is None):
            self._in_call = parser.grammar is not None
            self.segment = Segment(parser.grammar, len(context.token_ids))

    def _write(self, text: str) -> None:
        if self._parser:
            self._parser.push(text)
        else:
            self._transcript.text.add(text)
