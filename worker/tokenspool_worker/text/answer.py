"""One choice's way from token ids to text, reasoning and tool calls."""

from tokenspool_shared.outputs import FinishReason
from tokenspool_worker.text.detokenizer import Detokenizer
from tokenspool_worker.text.plan import Plan, PlannedPrompt
from tokenspool_worker.text.reasoning import THINK_CLOSE, THINK_OPEN, ReasoningSplitter
from tokenspool_worker.text.scanner import Scanner
from tokenspool_worker.text.tokenizer import Tokenizer
from tokenspool_worker.text.tools.formats import SYNTAXES
from tokenspool_worker.text.tools.parser import ToolParser
from tokenspool_worker.text.transcript import Transcript


class Answer:
    """Tokens pass through the detokenizer, the stop strings, the reasoning splitter and the tool parser, in that order.

    Every stage sees one token at a time, so the state depends on the ids alone and not on how they arrived.
    """

    def __init__(self, plan: Plan, prompt: PlannedPrompt, tokenizer: Tokenizer, transcript: Transcript) -> None:
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        # Up to and with the token that closes the thinking.
        self.reasoning_tokens = 0
        self._transcript = transcript
        self._max_tokens = prompt.max_tokens
        self._end_ids = frozenset(() if plan.sampling.ignore_eos else plan.end_ids)
        self._stops = Scanner(plan.stop)
        self._splitter = ReasoningSplitter(plan.thinking, transcript.reasoning) if plan.thinking else None
        self._parser = ToolParser(plan.tools, transcript) if plan.tools else None
        # A stop string may spell a special token, which it must then get to see.
        markers = [*plan.stop, THINK_OPEN, THINK_CLOSE] if plan.thinking else [*plan.stop]
        if plan.tools:
            markers += SYNTAXES[plan.tools.format].markers
        self._detokenizer = Detokenizer(tokenizer, starts_text=not prompt.continues_text, markers=markers)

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
        text, after_stop = self._stops.push(self._detokenizer.push(token_id))
        if text:
            self._write(self._splitter.push(text) if self._splitter else text)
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

    def _write(self, text: str) -> None:
        if self._parser:
            self._parser.push(text)
        else:
            self._transcript.text.add(text)
