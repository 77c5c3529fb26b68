"""One sequence of a job, and the events that account for it."""

from collections.abc import Sequence

from tokenspool_shared.events import LoggedTokens, TokenEvent
from tokenspool_shared.outputs import Choice, TokenLogprob
from tokenspool_worker.engines.interface import Logprob, Update
from tokenspool_worker.text.answer import Answer
from tokenspool_worker.text.output.context import Segment
from tokenspool_worker.text.output.detokenizer import report_logprob
from tokenspool_worker.text.output.transcript import Transcript
from tokenspool_worker.text.plan import Plan, PlannedPrompt
from tokenspool_worker.text.reader import Expectation
from tokenspool_worker.text.tokenizer import Tokenizer

# Bounds what a failover must generate again when tokens give no text.
_MOST_PENDING_IDS = 16


class Candidate:
    """Each event carries its token ids, so replaying the events restores the state that the last one left."""

    def __init__(
        self,
        job_id: str,
        index: int,
        plan: Plan,
        prompt: PlannedPrompt,
        expected: Expectation | None,
        tokenizer: Tokenizer,
    ) -> None:
        self.prompt = prompt
        self._index = index
        self._tokenizer = tokenizer
        self._alternatives = plan.logprobs
        self._transcript = Transcript(f"{job_id}/{index}")
        self._answer = Answer(plan, prompt, expected, tokenizer, self._transcript)
        self._logprobs: list[TokenLogprob] = []
        self._logged_ids = 0
        self._logged_logprobs = 0
        self._owes_echo = prompt.echo is not None
        self._transcript.text.add(prompt.echo or "")

    @property
    def finished(self) -> bool:
        return self._answer.finish_reason is not None

    @property
    def context_ids(self) -> Sequence[int]:
        return self._answer.context_ids

    @property
    def segment(self) -> Segment:
        return self._answer.segment

    @property
    def owes_echo(self) -> bool:
        return self._owes_echo

    def replay(self, logged: LoggedTokens) -> None:
        for token_id in logged.token_ids:
            self._answer.push(token_id)
        if logged.event.finish_reason and not self.finished:
            self._answer.finish(logged.event.finish_reason)
        self._logprobs += logged.event.logprobs or ()
        self._transcript.count_as_sent(logged.event)
        self._logged_ids, self._logged_logprobs = len(self._answer.token_ids), len(self._logprobs)
        self._owes_echo = False

    def feed(self, update: Update) -> LoggedTokens | None:
        answer = self._answer
        if answer.finish_reason or not (update.token_ids or update.finish or update.prompt_logprobs is not None):
            return None
        before, segment = len(answer.token_ids), answer.segment
        for token_id in update.token_ids:
            answer.push(token_id)
            if answer.finish_reason or answer.segment is not segment:
                break
        goes_on = not answer.finish_reason and answer.segment is segment
        if self._alternatives is not None:
            self._record_logprobs(update, answer.token_ids[before:])
        if goes_on and update.finish:
            answer.finish(update.finish)
        return self._take_event() if answer.can_be_logged else None

    def _take_event(self) -> LoggedTokens | None:
        answer = self._answer
        logprobs = None if self._alternatives is None else self._logprobs[self._logged_logprobs :]
        text = self._transcript.text.take()
        reasoning = self._transcript.reasoning.take() or None
        calls = self._transcript.take_calls()
        has_news = text or reasoning or calls or logprobs or answer.finish_reason or self._owes_echo
        if not has_news and len(answer.token_ids) - self._logged_ids < _MOST_PENDING_IDS:
            return None
        token_ids = tuple(answer.token_ids[self._logged_ids :])
        self._logged_ids, self._logged_logprobs = len(answer.token_ids), len(self._logprobs)
        self._owes_echo = False
        event = TokenEvent(
            index=self._index,
            text=text,
            reasoning=reasoning,
            tool_calls=calls,
            call_offsets=self._transcript.call_offsets(text, sum(bool(call.id) for call in calls)) if calls else None,
            logprobs=logprobs,
            finish_reason=answer.finish_reason,
        )
        return LoggedTokens(event, token_ids)

    def mean_logprob(self) -> float:
        """Of the generated tokens, without an echoed prompt's."""
        count = len(self._answer.token_ids)
        return sum(token.logprob or 0 for token in self._logprobs[-count:]) / count if count else 0

    def choice(self, index: int, *, with_logprobs: bool) -> Choice:
        if self._answer.finish_reason is None:
            raise RuntimeError(f"Choice {self._index} has not finished, so it has no output yet.")
        text, calls = self._transcript.text.whole(), self._transcript.calls()
        return Choice(
            index=index,
            text=text,
            reasoning=self._transcript.reasoning.whole() or None,
            tool_calls=calls,
            call_offsets=self._transcript.call_offsets(text, len(calls)),
            logprobs=self._logprobs if with_logprobs else None,
            finish_reason=self._answer.finish_reason,
            stop_string=self._answer.stop_string,
            tokens=len(self._answer.token_ids),
            reasoning_tokens=self._answer.reasoning_tokens,
            echoed=len(self.prompt.echo or ""),
        )

    def _record_logprobs(self, update: Update, token_ids: Sequence[int]) -> None:
        scored: list[tuple[int, Logprob | None]] = []
        if self._owes_echo and update.prompt_logprobs is not None:
            scored += zip(self.prompt.token_ids, [None, *update.prompt_logprobs], strict=False)
        scored += zip(token_ids, update.logprobs or (), strict=False)
        alternatives = self._alternatives or 0
        self._logprobs += [report_logprob(self._tokenizer, token, logprob, alternatives) for token, logprob in scored]
