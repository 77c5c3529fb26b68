"""One job's text state: what to ask of the engine, and what its tokens mean."""

from collections.abc import Sequence
from uuid import uuid4

from tokenspool_shared.events import LoggedTokens
from tokenspool_shared.outputs import Choice, Generated
from tokenspool_shared.requests import GenerateRequest
from tokenspool_worker.engines.interface import SequenceRequest, Update
from tokenspool_worker.text.candidate import Candidate
from tokenspool_worker.text.plan import Plan
from tokenspool_worker.text.sampling import engine_params
from tokenspool_worker.text.tokenizer import Tokenizer


class Generation:
    """One attempt at a job. It begins where the `logged` events of earlier attempts end.

    With `best_of`, every candidate has an index of its own in the events, and `output` keeps the best `n`.
    """

    def __init__(
        self, job_id: str, request: GenerateRequest, plan: Plan, tokenizer: Tokenizer, logged: Sequence[LoggedTokens]
    ) -> None:
        self._request = request
        self._plan = plan
        prompts = [prompt for prompt in plan.prompts for _ in range(plan.candidates)]
        candidates = [Candidate(job_id, index, plan, prompt, tokenizer) for index, prompt in enumerate(prompts)]
        for entry in logged:
            candidates[entry.event.index].replay(entry)
        # An engine may still hold sequences of this job's previous attempt, so their ids must differ from these.
        attempt = uuid4().hex[:12]
        self._candidates = {f"{job_id}-{attempt}-{index}": candidate for index, candidate in enumerate(candidates)}
        self._unfinished = sum(not candidate.finished for candidate in candidates)

    @property
    def done(self) -> bool:
        return not self._unfinished

    def is_finished(self, sequence_id: str) -> bool:
        return self._candidates[sequence_id].finished

    def sequences(self, priority: int, cache_salt: str) -> list[SequenceRequest]:
        """What the engine must run to finish the job."""
        plan = self._plan
        sampling = engine_params(plan.sampling, self._request.seed)
        requests = []
        for index, (sequence_id, candidate) in enumerate(self._candidates.items()):
            if candidate.finished:
                continue
            prompt_logprobs = candidate.owes_echo and self._request.logprobs is not None
            # An engine takes a limit of 0 only to score a prompt. Otherwise it makes one token, which is dropped.
            least_tokens = 0 if prompt_logprobs else 1
            request = SequenceRequest(
                id=sequence_id,
                prompt_ids=candidate.prompt.token_ids,
                max_tokens=max(candidate.prompt.max_tokens, least_tokens),
                output_ids=tuple(candidate.token_ids),
                sampling=sampling,
                choice=index % plan.candidates,
                end_ids=frozenset(plan.end_ids),
                ignore_eos=bool(plan.sampling.ignore_eos),
                logprobs=plan.logprobs,
                prompt_logprobs=prompt_logprobs,
                grammar=plan.grammar,
                priority=priority,
                cache_salt=cache_salt,
            )
            requests.append(request)
        return requests

    def feed(self, update: Update) -> LoggedTokens | None:
        """The event that this update gives, if any. Tokens past the end of a choice are dropped."""
        candidate = self._candidates[update.id]
        logged = candidate.feed(update)
        if logged and logged.event.finish_reason:
            self._unfinished -= 1
        return logged

    def output(self) -> Generated:
        """The result, once `done`."""
        candidates, width, n = list(self._candidates.values()), self._plan.candidates, self._request.n
        choices: list[Choice] = []
        for start in range(0, len(candidates), width):
            rivals = candidates[start : start + width]
            if width > n:
                rivals.sort(key=Candidate.mean_logprob, reverse=True)
            for candidate in rivals[:n]:
                choices.append(candidate.choice(len(choices), with_logprobs=self._request.logprobs is not None))
        return Generated(choices=choices, seed=self._request.seed)
