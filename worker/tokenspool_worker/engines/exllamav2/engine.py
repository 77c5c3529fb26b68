"""ExLlamaV2's dynamic generator behind the engine interface."""

import gc
import secrets
from functools import reduce
from typing import Any

import torch
from exllamav2.generator import ExLlamaV2DynamicGenerator

from tokenspool_shared.models import EngineLoad, ModelInfo
from tokenspool_worker.engines.checks import finish_on_arrival, fitted
from tokenspool_worker.engines.exllamav2.job import Job
from tokenspool_worker.engines.interface import SequenceRequest, Update
from tokenspool_worker.engines.joining import joined
from tokenspool_worker.engines.transformers.continuation import Continuation
from tokenspool_worker.engines.transformers.grammar import GrammarCompiler


class Generator(ExLlamaV2DynamicGenerator):  # type: ignore[misc]
    def iterate_ngram_gen(self, results: list[Any]) -> Any:
        # The library reads past the start of a sequence that is shorter than its n-grams, and fails the whole batch.
        if any(len(job.sequences[0].sequence_ids) < self.max_ngram for job in self.active_jobs):
            return None
        return super().iterate_ngram_gen(results)


class ExLlamaV2Engine:
    def __init__(self, generator: Generator, info: ModelInfo, grammars: GrammarCompiler, *, prefix_cache: bool) -> None:
        self._generator = generator
        self._info = info
        self._grammars = grammars
        self._prefix_cache = prefix_cache
        self._jobs: dict[str, Job] = {}
        self._ended_on_arrival: dict[str, Update] = {}
        self._load = EngineLoad()

    def prepare(self, request: SequenceRequest) -> Continuation:
        request = fitted(request, self._info)
        constraint = self._grammars.compile(request.grammar, request.end_ids) if request.grammar else None
        return Continuation(request, self._info.context, constraint)

    def add(self, prepared: Continuation) -> None:
        request = prepared.request
        self.abort(request.id)
        if finish := finish_on_arrival(request):
            self._ended_on_arrival[request.id] = Update(request.id, finish=finish)
        else:
            self._enqueue(prepared, request.cache_salt if self._prefix_cache else secrets.token_hex())

    def abort(self, sequence_id: str) -> None:
        self._ended_on_arrival.pop(sequence_id, None)
        if (job := self._jobs.pop(sequence_id, None)) is not None:
            self._generator.cancel(job)
            self._measure()

    def step(self) -> list[Update]:
        updates = list(self._ended_on_arrival.values())
        self._ended_on_arrival.clear()
        self._generator.iterate()
        for sequence_id, job in list(self._jobs.items()):
            if news := job.take_updates():
                updates.append(reduce(joined, news))
            if job.ended:
                del self._jobs[sequence_id]
            elif job.is_finished:
                self._enqueue(job.continuation, job.salt)
        self._measure()
        return updates

    def load(self) -> EngineLoad:
        return self._load

    def close(self) -> None:
        generator, self._jobs = vars(self).pop("_generator", None), {}
        if generator is None:
            return
        generator.sampling_pool.shutdown()
        for model in filter(None, (generator.model, generator.draft_model)):
            model.unload()
        # Pages point back at the generator, so its caches go only with a collection.
        del generator
        gc.collect()
        torch.cuda.empty_cache()

    def _enqueue(self, continuation: Continuation, salt: str) -> None:
        generator = self._generator
        job = Job(continuation, salt, draft_tokens=generator.num_draft_tokens, vocab_size=self._info.vocab_size)
        generator.enqueue(job)
        self._jobs[continuation.request.id] = job
        # `_jobs` keeps the order of arrival, so a sequence's next stretch starts while its pages are still cached.
        arrival = {id(each): index for index, each in enumerate(self._jobs.values())}
        generator.pending_jobs.sort(key=lambda each: (each.continuation.request.priority, arrival[id(each)]))

    def _measure(self) -> None:
        generator = self._generator
        self._load = EngineLoad(
            tokens_in_flight=sum(len(job.continuation.sequence.tokens) for job in self._jobs.values()),
            cache_use=len(generator.referenced_pages) / generator.max_pages,
            full=sum(job.current_new_pages_required() for job in generator.pending_jobs)
            > len(generator.unreferenced_pages),
        )
