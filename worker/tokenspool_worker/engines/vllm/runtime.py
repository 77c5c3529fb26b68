"""Starting and stopping vLLM's processes."""

import multiprocessing
from concurrent.futures import wait
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.executor import Executor
from vllm.v1.metrics.loggers import StatLoggerBase

from tokenspool_shared.errors import StartError
from tokenspool_shared.watchdog import Watchdog
from tokenspool_worker.engines.streamed_batch import StreamedBatch


class Runtime:
    """A started `AsyncLLM`, and the event loop that it lives on."""

    def __init__(self, config: Any) -> None:
        self.batch = StreamedBatch("vllm")
        self.cache_use = 0.0
        self.llm: Any = None
        self._watchdogs: dict[int, Watchdog] = {}
        try:
            self._start(config)
        except Exception as error:
            self.close()
            raise StartError(
                f"vLLM did not start: {error} Its log, above, has the cause. If memory ran out, lower --context or "
                "--slots, or set --engine-option gpu_memory_utilization."
            ) from error

    def close(self) -> None:
        try:
            self.batch.close(self._shut_down())
        finally:
            for watchdog in self._watchdogs.values():
                watchdog.close()

    def _start(self, config: Any) -> None:
        # vLLM's engine process outlives a killed parent and keeps the GPU, so it is watched as soon as it exists.
        others = set(multiprocessing.active_children())
        starting = self.batch.submit(self._create(config))
        done = False
        while not done:
            done = bool(wait([starting], timeout=0.1).done)
            for child in set(multiprocessing.active_children()) - others:
                if child.pid and child.pid not in self._watchdogs:
                    self._watchdogs[child.pid] = Watchdog([[child.pid]])
        self.llm = starting.result()

    async def _create(self, config: Any) -> Any:
        runtime = self

        class StepListener(StatLoggerBase):  # type: ignore[misc]
            """Hears of every step, even one that only prefills."""

            def __init__(self, vllm_config: Any, engine_index: int = 0) -> None: ...

            def log_engine_initialized(self) -> None: ...

            def record(self, scheduler_stats: Any, *others: Any, **named: Any) -> None:
                if scheduler_stats is not None:
                    runtime.cache_use = scheduler_stats.kv_cache_usage
                runtime.batch.note_progress()

        return AsyncLLM(
            config, Executor.get_class(config), log_stats=False, log_requests=False, stat_loggers=[StepListener]
        )

    async def _shut_down(self) -> None:
        if self.llm is not None:
            self.llm.shutdown()
