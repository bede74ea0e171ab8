"""Times the passes: their shapes, Strata's own share of the time, and the speed of prefill."""

import time

from strata.engine.state.memory import Memory

# A request's progress is shown, and its disconnect obeyed, only between batches.
BATCH_SECONDS = 8.0
_LEAST_BATCH_TOKENS = 32
# Until a prefill has been timed: how many weights a CPU thread gets through in a second.
_WEIGHTS_PER_THREAD_SECOND = 5e10


class PassClock:
    def __init__(self, memory: Memory) -> None:
        self._memory, context = memory, memory.context
        self.passes = self.reused_passes = self.decode_passes = 0
        # Between decode passes, outside llama.cpp.
        self.own_seconds = 0.0
        # How many passes just before the last had its shape.
        self.repeats = 0
        self._shape = 0, 0, 0
        self._decoding: list[int] = []
        self._outside_seconds = 0.0
        self._graphs_reused = context.graphs_reused()
        self.batch_tokens = context.options.batch_tokens
        if memory.is_on_host:
            speed = _WEIGHTS_PER_THREAD_SECOND * context.options.threads
            self._bound(speed / context.parameter_count())
        # For a request with a seed, whose batches must not depend on timing.
        self.untimed_batch_tokens = self.batch_tokens

    def note(self, arrivals: list[int], tokens: int, rows: int, *, is_decode: bool) -> None:
        """Just after a pass for the jobs with these places in the order of arrival."""
        context, head = self._memory.context, self._memory.head
        outside = time.perf_counter() - context.busy_seconds
        outside -= head.context.busy_seconds if head else 0
        if is_decode and arrivals == self._decoding:
            self.decode_passes += 1
            self.own_seconds += outside - self._outside_seconds
        elif tokens >= min(2 * _LEAST_BATCH_TOKENS, self.batch_tokens) and not is_decode:
            self._bound(tokens / context.last_seconds)
        self._outside_seconds, self._decoding = outside, arrivals if is_decode else []
        reused = context.graphs_reused()
        self.passes += 1
        self.reused_passes += reused > self._graphs_reused
        self._graphs_reused = reused
        shape = len(arrivals), tokens, rows
        self.repeats = self.repeats + 1 if shape == self._shape else 0
        self._shape = shape

    def _bound(self, tokens_per_second: float) -> None:
        """To a power of two, so that a machine's noise seldom changes the batches."""
        options = self._memory.context.options
        in_time = 1 << max(int(tokens_per_second * BATCH_SECONDS).bit_length() - 1, 0)
        least = max(_LEAST_BATCH_TOKENS, options.sequences)
        self.batch_tokens = min(max(in_time, least), options.batch_tokens)
