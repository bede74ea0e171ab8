"""Prefill, while the user reads the answer, the history as the next user turn will have it."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from cachetools import LRUCache

from strata.engine import Engine, Job, Reuse
from strata.engine.vision.cache import RequestImages
from strata.errors import SHUTTING_DOWN, OverloadedError, StrataError
from strata.monitor import Monitor
from strata.prompt import Frontier, Prompt, PromptBuilder
from strata.tokens import Logits, Step

log = logging.getLogger(__name__)


class _Prefill:
    """The driver of one read-ahead, which counts its tokens."""

    made_calls = False

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._started_at = 0.0
        self.start = self.position = 0

    def started(self, reuse: Reuse) -> None:
        self.start = self.position = reuse.cached_tokens
        self._started_at = time.monotonic()

    def resumed(self, lost_tokens: int) -> None:
        pass

    def progressed(self, position: int) -> None:
        self.position = max(self.position, position)

    def encoding(self, is_waiting: bool) -> None:
        pass

    def advance(self, logits: Logits) -> Step:
        return Step()

    def forced(self) -> tuple[()]:
        return ()

    def drafted(self, tokens: int, accepted: int) -> None:
        pass

    def ended(self, error: StrataError | None) -> None:
        if error and not isinstance(error, OverloadedError):
            log.warning("a read-ahead failed: %s", error)
        if self.position > self.start:
            seconds = time.monotonic() - self._started_at
            self._monitor.read_ahead(self.position - self.start, seconds)


class ReadAhead:
    def __init__(self, builder: PromptBuilder, engine: Engine, monitor: Monitor) -> None:
        self._builder, self._engine, self._monitor = builder, engine, monitor
        # Rendering a whole history takes too long for the engine's thread.
        self._renderer = ThreadPoolExecutor(1, "strata-read-ahead")
        self._prefills: LRUCache[str, _Prefill] = LRUCache(1024)
        self._lock = threading.Lock()

    def after(self, prompt: Prompt, answer: Frontier, images: RequestImages | None) -> None:
        if self._builder.will_rewrite(prompt):
            # The renderer refuses work once the server is stopping.
            with suppress(RuntimeError):
                self._renderer.submit(self._submit, prompt, answer, images)

    def tokens_used(self, prompt: Prompt, cached_tokens: int) -> int:
        """How many of a request's cached tokens were read ahead for it."""
        base = prompt.history.base()
        with self._lock:
            prefill = self._prefills.pop(base.frontier.id, None) if base else None
        return max(min(prefill.position, cached_tokens) - prefill.start, 0) if prefill else 0

    def forget(self, turn_id: str) -> None:
        with self._lock:
            self._prefills.pop(turn_id, None)

    def wait_submitted(self) -> None:
        try:
            last = self._renderer.submit(lambda: None)
        except RuntimeError:
            raise OverloadedError(SHUTTING_DOWN) from None
        last.result()

    def close(self) -> None:
        self._renderer.shutdown()

    def _submit(self, prompt: Prompt, answer: Frontier, images: RequestImages | None) -> None:
        prefill = _Prefill(self._monitor)
        try:
            tokens, image_starts = self._builder.next_turn(prompt, answer)
            if 0 < len(tokens) < self._builder.max_prompt_tokens:
                self._builder.remember_read_ahead(prompt, answer, tokens)
                with self._lock:
                    self._prefills[answer.id] = prefill
                job = Job(
                    prompt.scope, tokens, prefill, last_user_start=len(tokens), read_ahead=True
                )
                job.images, job.image_starts = images, image_starts
                self._engine.submit(job)
        except StrataError as error:
            log.debug("no read-ahead: %s", error)
        except Exception:
            log.exception("a read-ahead failed")
