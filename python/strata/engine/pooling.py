"""The engine of an embedding or reranking model. It keeps no state from one batch to the next.

A request hands in one batch at a time, so requests take turns, and small ones share a pass.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from strata.errors import SHUTTING_DOWN, OverloadedError
from strata.llama import Model
from strata.llama.batch import Hidden, Span
from strata.llama.context import Context, ContextOptions
from strata.monitor.stats import EngineStats, StoreStats
from strata.settings import Settings
from strata.system.machine import available_cores
from strata.tokens import Tokens

# Attention spans a whole batch, so on a CPU a larger one costs more than it saves.
_CPU_BATCH_TOKENS = 256
_GPU_BATCH_TOKENS = 2048
_BATCH_INPUTS = 64
_NO_STORE = StoreStats(0, 0, 0, 0, 0, 0, 0, 0)


def _rounded_up(tokens: int) -> int:
    """llama.cpp aborts if it cannot share a full batch evenly among the sequences."""
    return -(-tokens // _BATCH_INPUTS) * _BATCH_INPUTS


class PoolingEngine:
    def __init__(self, model: Model, settings: Settings, pooling: str) -> None:
        weights, longest = model.weights, _rounded_up(model.context_tokens)
        on_gpu = settings.ubatch_size or _GPU_BATCH_TOKENS
        self._batch_tokens = _rounded_up(on_gpu if weights.gpu_layers else _CPU_BATCH_TOKENS)
        # A recurrent state is large, and such a model computes one sequence at a time anyway.
        self._batch_inputs = 1 if weights.is_recurrent or weights.is_hybrid else _BATCH_INPUTS
        options = ContextOptions(
            cells=max(longest, self._batch_tokens),
            sequences=self._batch_inputs,
            batch_tokens=self._batch_tokens,
            extra_rows=max(longest, self._batch_tokens),
            threads=settings.threads or available_cores(),
            batch_threads=settings.threads_batch,
            flash_attention=settings.flash_attn,
            cache_type_k=settings.cache_type_k,
            cache_type_v=settings.cache_type_v,
            kv_offload=settings.kv_offload,
            rope=settings.rope,
            pooling=pooling,
        )
        self.context = Context(weights, options)
        if longest > options.batch_tokens and not self.context.pools_in_pieces:
            self.context.close()
            self.context = Context(weights, replace(options, batch_tokens=longest))
        self._thread = ThreadPoolExecutor(1, "strata-engine")
        self._waiting = deque[tuple[Sequence[Tokens], Future[list[Hidden]]]]()
        self._running = self._passes = 0
        self._is_closed = False

    @property
    def has_died(self) -> bool:
        return self.context.fault is not None

    def stats(self) -> EngineStats:
        return EngineStats(len(self._waiting), self._running, _NO_STORE, self._passes)

    def batches(self, inputs: Sequence[Tokens]) -> Iterator[list[Tokens]]:
        batch: list[Tokens] = []
        for tokens in inputs:
            if batch and not self._fits([*batch, tokens]):
                yield batch
                batch = []
            batch.append(tokens)
        yield batch

    def submit(self, batch: Sequence[Tokens]) -> Future[list[Hidden]]:
        """One of `batches`. Cancelling the future takes it out of the queue."""
        self._waiting.append((batch, result := Future[list[Hidden]]()))
        try:
            self._thread.submit(self._pass)
        except RuntimeError:
            raise OverloadedError(SHUTTING_DOWN) from None
        return result

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown()
        self.context.close()

    def _fits(self, inputs: Sequence[Tokens]) -> bool:
        return len(inputs) <= self._batch_inputs and sum(map(len, inputs)) <= self._batch_tokens

    def _pass(self) -> None:
        inputs: list[Tokens] = []
        taken = []
        while self._waiting and (not inputs or self._fits([*inputs, *self._waiting[0][0]])):
            batch, result = self._waiting.popleft()
            if result.set_running_or_notify_cancel():
                taken.append((result, slice(len(inputs), len(inputs) + len(batch))))
                inputs += batch
        self._running = len(taken)
        try:
            rows = self._evaluate(inputs) if inputs else []
        except Exception as error:
            for result, _ in taken:
                result.set_exception(error)
        else:
            for result, part in taken:
                result.set_result(rows[part])
        self._running = 0

    def _evaluate(self, inputs: Sequence[Tokens]) -> list[Hidden]:
        step = self.context.options.batch_tokens
        # Only an input that is alone in its batch can need several steps.
        for start in range(0, len(inputs[0]), step):
            if self._is_closed:
                raise OverloadedError(SHUTTING_DOWN)
            pieces = enumerate(tokens[start : start + step] for tokens in inputs)
            rows = self.context.pool([Span(n, start, p, len(p)) for n, p in pieces])
            self._passes += 1
        return rows
