"""What is kept of a finished reply: its frontier, its outline for explanations, a read-ahead."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from strata.decoding import Sampled
from strata.engine import Reuse
from strata.engine.setup.startup import reuses_state
from strata.engine.vision.cache import RequestImages
from strata.events import Report
from strata.prompt import Prompt, PromptBuilder
from strata.request import Conversation, Request
from strata.service.explain import Expectation, Explainer
from strata.service.read_ahead import ReadAhead
from strata.settings import Settings
from strata.tokens import Tokens


@dataclass(frozen=True, slots=True)
class Prepared:
    """A request with its token ids."""

    request: Request
    tokens: Tokens
    # What the context leaves for the reply.
    room_tokens: int
    expectation: Expectation
    # None for a raw prompt.
    prompt: Prompt | None
    images: RequestImages | None


class Recorder:
    def __init__(
        self,
        builder: PromptBuilder,
        explainer: Explainer,
        read_ahead: ReadAhead,
        thread: ThreadPoolExecutor,
        settings: Settings,
    ) -> None:
        """`thread` is for all that may wait for the disk."""
        self._builder, self._explainer, self._read_ahead = builder, explainer, read_ahead
        self.thread = thread
        self._reuse_off = not reuses_state(settings)
        self._reads_ahead = settings.read_ahead and not self._reuse_off

    def accepted(self, prepared: Prepared) -> None:
        """The engine has queued it. A request that is refused must leave nothing."""
        if prepared.prompt is not None and prepared.request.save_state:
            # The thread refuses work once the server is stopping.
            with suppress(RuntimeError):
                self.thread.submit(self._builder.keep_tools, prepared.prompt)

    def report(self, prepared: Prepared, reuse: Reuse) -> Report:
        prompt = prepared.prompt
        ahead = self._read_ahead.tokens_used(prompt, reuse.cached_tokens) if prompt else 0
        return prepared.expectation.report(reuse, self._reuse_off, ahead)

    def remember(self, prepared: Prepared, turn_id: str, sampled: Sampled) -> None:
        request, prompt = prepared.request, prepared.prompt
        if prompt is None or not request.save_state or not isinstance(request.prompt, Conversation):
            return
        frontier = self._builder.remember(prompt, turn_id, sampled)
        self._explainer.note(prompt, frontier)
        # After a compaction the client starts a new history.
        goes_on = not request.prompt.inherits_tools
        # The user speaks after an answer or a disconnect. A length stop is often retried.
        users_turn = not sampled.calls and sampled.reason != "length"
        if goes_on and users_turn and self._reads_ahead:
            self._read_ahead.after(prompt, frontier, prepared.images)
