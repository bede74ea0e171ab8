"""The one path that every protocol takes: request, prompt, engine, events."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

from strata.decoding import DecoderFactory, Sampled
from strata.engine import Engine, Job, Reuse, fitted
from strata.engine.setup.startup import reuses_state
from strata.engine.setup.summary import advice, device_summary
from strata.engine.vision.cache import ImageCache, RequestImages
from strata.errors import ContextOverflowError, StrataError
from strata.events import Report
from strata.llama import Model
from strata.monitor import Monitor
from strata.prompt import Prompt, PromptBuilder, PromptInputs, answer_note, new_turn_id
from strata.request import Conversation, RawPrompt, Request
from strata.service.defaults import with_defaults
from strata.service.escaped_text import escaped_text
from strata.service.explain import Expectation, Explainer
from strata.service.generation import Generation, Plan
from strata.service.preparer import Preparer
from strata.service.read_ahead import ReadAhead
from strata.service.stream import EventStream
from strata.settings import Settings
from strata.store import RecordStore
from strata.store.folders import FolderLock
from strata.template import load_format
from strata.tokens import Tokens

log = logging.getLogger(__name__)

T = TypeVar("T")


class Service:
    def __init__(
        self, settings: Settings, monitor: Monitor, folder: FolderLock | None = None
    ) -> None:
        self.settings, self.monitor = settings, monitor
        self.model_name = settings.alias or settings.model.stem
        self._reuse_off = not reuses_state(settings)
        with ExitStack() as opened:
            self.records = RecordStore(settings, folder)
            opened.callback(self.records.close)
            placed = fitted(settings)
            self.model = Model(placed)
            opened.callback(self.model.close)
            self.context_tokens = self.model.context_tokens
            vocabulary = self.model.vocabulary
            chat_format = load_format(vocabulary, self.model.chat_template, settings)
            self._dialect, self.chat_template = chat_format.dialect, chat_format.source
            log.info("dialect: %s", chat_format.dialect.name)
            if chat_format.warning:
                log.warning(chat_format.warning)
            self._recorder = opened.enter_context(ThreadPoolExecutor(1, "strata-records"))
            self.engine = Engine(self.model, placed)
            opened.callback(self.engine.close)
            self.settings = self.engine.settings
            self._image_cache = self.engine.projector and ImageCache(
                self.engine.projector, vocabulary
            )
            self.sees_images = self._image_cache is not None
            self._log_placement(settings)
            inputs = PromptInputs(
                vocabulary,
                chat_format,
                self.records,
                keep_old_reasoning=settings.old_reasoning == "keep",
                max_prompt_tokens=self.context_tokens - 1,
            )
            self._builder = PromptBuilder(inputs, settings.frontiers)
            self._explainer = Explainer(inputs, settings.explain_text)
            self._decoders = DecoderFactory(vocabulary, chat_format.dialect, settings)
            self._read_ahead = ReadAhead(self._builder, self.engine, monitor)
            opened.callback(self._read_ahead.close)
            self._preparer = Preparer(self.engine.room)
            opened.callback(self._preparer.close)
            self._opened = opened.pop_all()

    async def start(self, request: Request) -> EventStream:
        """Queue a request. Whatever is wrong with it is raised here, before any stream starts."""
        loop, request = asyncio.get_running_loop(), with_defaults(request, self.settings)
        reply, job, prompt = await self._preparer.run(partial(self._prepare, request, loop))
        reply.cancel = partial(self.engine.cancel, job)
        self.monitor.queued(reply.id, request.scope, request.route, reply.prompt_tokens)
        try:
            self.engine.submit(job)
        except StrataError as error:
            self.monitor.failed(reply.id, str(error))
            raise
        if prompt is not None:
            # Only now, since a refused request must leave nothing. Unless the server is stopping.
            with suppress(RuntimeError):
                self._recorder.submit(self._builder.keep_tools, prompt)
        return reply

    async def count_tokens(self, request: Request) -> int:
        return await self.aside(partial(self._count, request))

    async def prompt_text(self, request: Request) -> str:
        return await self.aside(lambda: self.model.vocabulary.source_of(self._tokens(request)))

    async def aside(self, work: Callable[[], T]) -> T:
        """Run work off the event loop, in turn with the preparing of requests."""
        return await self._preparer.run(work)

    def wait_idle(self) -> None:
        """Block until every request and read-ahead has ended, and its state is kept."""
        self.engine.wait_idle()
        self._recorder.submit(lambda: None).result()
        self._read_ahead.wait_submitted()
        self.engine.wait_idle()

    def close(self) -> None:
        """Cancel what is running, and save the state."""
        self._opened.close()

    def _log_placement(self, asked: Settings) -> None:
        memory = self.engine.memory
        for name, text in device_summary(self.model, memory, self.engine.projector).items():
            log.info("%s: %s", name, text)
        if memory.head:
            log.info("draft head: up to %d tokens a pass", memory.head_tokens)
        log.info("cache: %s MiB of RAM", f"{self.settings.cache_ram_mib:,}")
        for line in advice(self.model, asked):
            log.info("%s", line)

    def _count(self, request: Request) -> int:
        try:
            return len(self._tokens(request))
        except ContextOverflowError as error:
            return error.prompt_tokens

    def _tokens(self, request: Request) -> Tokens:
        prompt = with_defaults(request, self.settings).prompt
        if isinstance(prompt, RawPrompt):
            return self._builder.raw(prompt)
        return self._build(request, prompt).ids.tokens

    def _build(self, request: Request, conversation: Conversation) -> Prompt:
        note, image_source = answer_note(request), self._images_of(request)
        return self._builder.build(
            conversation, request.scope.key, note=note, image_source=image_source
        )

    def _images_of(self, request: Request) -> RequestImages | None:
        if self._image_cache and isinstance(request.prompt, Conversation) and request.prompt.images:
            return RequestImages(self._image_cache, request.scope.key, request.prompt.images)
        return None

    def _prepare(
        self, request: Request, loop: asyncio.AbstractEventLoop
    ) -> tuple[EventStream, Job, Prompt | None]:
        self._decoders.check(request)
        turn_id, scope = new_turn_id(), request.scope.key
        prompt = None
        if isinstance(request.prompt, RawPrompt):
            tokens = self._builder.raw(request.prompt)
            expectation = Expectation("raw", len(tokens))
        else:
            prompt = self._build(request, request.prompt)
            tokens, expectation = prompt.ids.tokens, self._explainer.expect(prompt)
        room = self.context_tokens - len(tokens)
        if room < 1:
            raise ContextOverflowError(len(tokens), self._builder.max_prompt_tokens)
        reply = EventStream(turn_id, len(tokens), loop)
        max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        decoder = self._decoders.create(
            request,
            tools=prompt.tools if prompt else (),
            opening=prompt.ids.opening if prompt else "",
            max_tokens=max_tokens,
            sampler=self.model.sampler(request.sampling),
            emit=reply.put,
        )
        reply.may_think = decoder.may_think
        plan = Plan(
            tokens,
            room,
            partial(self._report, prompt, expectation),
            partial(self._remember, request, prompt, turn_id),
        )
        job = Job(scope, tokens, Generation(plan, decoder, reply, self.monitor, self._recorder))
        job.save_state, job.max_reply_tokens = request.save_state, max_tokens
        job.is_seeded = request.sampling.is_seeded
        if self.engine.memory.draft_tokens:
            job.escaped = escaped_text(request, self._dialect, self.model.vocabulary)
        if prompt is not None:
            job.system_end, job.last_user_start = prompt.ids.system_end, prompt.ids.last_user_start
            job.images, job.image_starts = self._images_of(request), prompt.ids.image_starts
        return reply, job, prompt

    def _report(self, prompt: Prompt | None, expectation: Expectation, reuse: Reuse) -> Report:
        ahead = self._read_ahead.tokens_used(prompt, reuse.cached_tokens) if prompt else 0
        return expectation.report(reuse, self._reuse_off, ahead)

    def _remember(self, request: Request, prompt: Prompt | None, id: str, sampled: Sampled) -> None:
        if prompt is None or isinstance(request.prompt, RawPrompt):
            return
        frontier = self._builder.remember(prompt, id, sampled)
        self._explainer.note(prompt, frontier)
        # After a compaction the client starts a new history.
        goes_on = request.save_state and not request.prompt.inherits_tools
        # The user speaks after an answer or a disconnect. A length stop is often retried.
        users_turn = not sampled.calls and sampled.reason != "length"
        if goes_on and users_turn and self.settings.read_ahead and not self._reuse_off:
            self._read_ahead.after(prompt, frontier, request.scope, self._images_of(request))
