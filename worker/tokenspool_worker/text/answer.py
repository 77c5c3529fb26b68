"""One choice's way from token ids to text, reasoning and tool calls."""

from collections.abc import Sequence

from tokenspool_shared.outputs import FinishReason
from tokenspool_worker.text.output.context import Context, Segment
from tokenspool_worker.text.output.cursor import END, Cursor
from tokenspool_worker.text.output.detokenizer import Detokenizer
from tokenspool_worker.text.output.scanner import Scanner
from tokenspool_worker.text.output.transcript import Transcript
from tokenspool_worker.text.plan import Plan, PlannedPrompt
from tokenspool_worker.text.reader import Expectation, Reader
from tokenspool_worker.text.tokenizer import Tokenizer


class Answer:
    """Tokens pass through the detokenizer, the stop strings and, in a chat, the reader, in that order.

    Every stage sees one token at a time, so the state depends on the ids alone and not on how they arrived.
    """

    def __init__(
        self,
        plan: Plan,
        prompt: PlannedPrompt,
        expected: Expectation | None,
        tokenizer: Tokenizer,
        transcript: Transcript,
    ) -> None:
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        # Up to and with the token that closes the thinking.
        self.reasoning_tokens = 0
        self._plan = plan
        self._tokenizer = tokenizer
        self._transcript = transcript
        self._max_tokens = prompt.max_tokens
        self._end_ids = frozenset(() if plan.sampling.ignore_eos else plan.end_ids)
        self._stop_ids = frozenset(plan.stop_ids)
        self._stops = Scanner(plan.stop)
        self._turn_ends = expected.turn_ends if expected else frozenset()
        self._cursor = Cursor()
        self._context = Context(tokenizer, self._cursor, prompt.max_tokens, plan.grammar)
        self._reader = expected and Reader(expected, self._cursor, transcript, self._context)
        self._logs_calls_whole = bool(expected and expected.rules and not expected.rules.streamed)
        # A stop string may name a special token, which it must then get to see.
        markers = [*plan.stop, *(expected.format.tags if expected else ())]
        self._detokenizer = Detokenizer(tokenizer, starts_text=not prompt.continues_text, markers=markers)

    @property
    def context_ids(self) -> Sequence[int]:
        """What the model goes on from: `token_ids`, less what was withdrawn."""
        return self._context.token_ids

    @property
    def segment(self) -> Segment:
        return self._context.segment

    @property
    def stop_string(self) -> str | None:
        return self._stops.found if self.finish_reason == "stop_string" else None

    @property
    def can_be_logged(self) -> bool:
        """Whether any worker that may continue this job could go on from here."""
        reader = self._reader
        if self.finish_reason or not reader:
            return True
        if self._logs_calls_whole and reader.enforcer and reader.enforcer.active:
            return False
        # A worker of format 1 takes all that it would have sent for the logged ids as sent.
        return not (self._plan.tools and reader.holds_text)

    def push(self, token_id: int) -> None:
        """Take the next token of an unfinished answer."""
        if not self._max_tokens:
            self.finish("length")
            return
        self.token_ids.append(token_id)
        reader = self._reader
        if reader and reader.thinking:
            self.reasoning_tokens = len(self.token_ids)
        ending: FinishReason | None = "stop" if token_id in self._end_ids or token_id in self._stop_ids else None
        if ending:
            stands = self._read(self._stops.flush())
        else:
            piece = self._detokenizer.push(token_id)
            self._context.add(token_id, piece)
            if reader and self._tokenizer.is_special(token_id):
                start = self._cursor.length + len(self._stops.held)
                reader.special.update(range(start, start + len(piece)))
            text, after_stop = self._stops.push(piece)
            while after_stop is not None and len(self.token_ids) <= self._plan.min_tokens:
                text += self._stops.found or ""
                more, after_stop = self._stops.push(after_stop)
                text += more
            stands, ending = self._read(text), None if after_stop is None else "stop_string"
        # A model that ends its turn while it owes a call or an answer is made to go on.
        ends_turn = token_id in self._end_ids if ending == "stop" else self._stops.found in self._turn_ends
        if ending and stands and (not ends_turn or self._read(END)):
            self.finish(ending)
        elif reader and reader.over:
            self.finish("stop")
        elif max(len(self.token_ids), len(self.context_ids)) >= self._max_tokens:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        """End the answer, and release whatever the stages held back."""
        held = self._stops.flush()
        # After a call, the start of the template's own ending is markup that a limit cut in two.
        if not (self._transcript.call_count and any(end.startswith(held) for end in self._turn_ends)):
            self._read(held)
        if reader := self._reader:
            self._cursor.cut_short = True
            self._read(END)
            if reader.calls and reader.calls.whole_calls and not reader.calls.cut_off and reason != "length":
                reason = "tool_calls"
        self.finish_reason = reason

    def _read(self, text: str) -> bool:
        """Pass text on, and say whether it stands. If it does not, neither does what the earlier stages hold."""
        withdrawals, reader = self._context.withdrawals, self._reader
        if not reader:
            self._transcript.text.add(text.removesuffix(END))
        elif text and not reader.over:
            reader.push(text)
        if not reader or self._context.withdrawals == withdrawals:
            return True
        self._stops.flush()
        self._detokenizer.drop_unfinished()
        reader.special = {place for place in reader.special if place < self._cursor.length}
        return False
