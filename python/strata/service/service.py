"""The one path that every protocol takes: request, prompt, engine, events."""

import asyncio
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from strata.decoding import DecoderFactory
from strata.engine import Engine, Job, fitted
from strata.engine.setup.summary import advice, device_summary, device_usage
from strata.engine.vision.cache import ImageCache, RequestImages
from strata.errors import ContextOverflowError, InvalidRequestError, StrataError
from strata.llama import Model
from strata.monitor import Monitor
from strata.prompt import Prompt, PromptBuilder, PromptInputs, answer_note
from strata.request import Conversation, Gap, RawPrompt, Request, Scope, new_turn_id
from strata.service.defaults import with_defaults
from strata.service.eraser import Eraser
from strata.service.escaped_text import escaped_text
from strata.service.explain import Expectation, Explainer
from strata.service.generation import Generation
from strata.service.infill import infill_prompt
from strata.service.preparer import Preparer
from strata.service.read_ahead import ReadAhead
from strata.service.recorder import Prepared, Recorder
from strata.service.stream import EventStream
from strata.settings import Kind, Settings
from strata.store import Budgets, RecordStore
from strata.store.folders import FolderLock
from strata.template import load_format
from strata.tokens import Tokens

log = logging.getLogger(__name__)

_NO_TEMPLATE = (
    "the model has no chat template, so it serves only /v1/completions and /infill; "
    "--chat-template-file gives it one"
)
# What builds prompts needs a template, even where it is given no conversation.
_UNUSED = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


class SharedCache(NamedTuple):
    """The router's, for all models."""

    records: RecordStore
    budgets: Budgets


class Service:
    kind: Kind = "chat"

    def __init__(
        self, settings: Settings, monitor: Monitor, cache: FolderLock | SharedCache | None = None
    ) -> None:
        """`cache` is otherwise the lock on its folder, if that has been taken already."""
        self.settings, self.monitor = settings, monitor
        self.model_name = settings.alias or settings.model.stem
        with ExitStack() as opened:
            if isinstance(cache, SharedCache):
                self.records, budgets = cache
            else:
                self.records, budgets = RecordStore(settings, cache), None
                opened.callback(self.records.close)
            placed = fitted(settings)
            self.model = Model(placed)
            opened.callback(self.model.close)
            self.context_tokens = self.model.context_tokens
            vocabulary = self.model.vocabulary
            chat_format = load_format(vocabulary, self.model.chat_template or _UNUSED, settings)
            self._dialect = chat_format.dialect
            self.chat_template = "" if chat_format.source == _UNUSED else chat_format.source
            if self.chat_template:
                log.info("dialect: %s", chat_format.dialect.name)
            if warning := chat_format.warning if self.chat_template else _NO_TEMPLATE:
                log.warning(warning)
            records_thread = opened.enter_context(ThreadPoolExecutor(1, "strata-records"))
            self.engine = Engine(self.model, placed, budgets)
            opened.callback(self.engine.close)
            self.settings = self.engine.settings
            projector = self.engine.projector
            self._image_cache = (
                ImageCache(projector, vocabulary, self.context_tokens) if projector else None
            )
            self.sees_images = self._image_cache is not None
            self.device_usage = device_usage(self.model, self.engine.memory, projector)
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
            self._recorder = Recorder(
                self._builder, self._explainer, self._read_ahead, records_thread, settings
            )
            self.eraser = Eraser(
                inputs, self.engine, self._explainer, self._read_ahead, self._image_cache, budgets
            )
            try:
                self.eraser.resume()
            except StrataError as error:
                log.warning("cannot yet remove a deleted response's state: %s", error)
            preparer = Preparer(self.engine.room)
            opened.callback(preparer.close)
            # Closing cancels what is running, and saves the state.
            self.aside, self.close = preparer.run, opened.pop_all().close

    async def start(self, request: Request, turn_id: str | None = None) -> EventStream:
        """Queue a request. Whatever is wrong with it is raised here, before any stream starts."""
        request = with_defaults(request, self.settings)
        reply = EventStream(turn_id or new_turn_id(), self.model_name, self.engine)
        job, prepared = await self.aside(self._job_for, request, reply)
        reply.job = job
        self.monitor.queued(
            reply.id,
            request.scope,
            request.route,
            len(job.prompt),
            is_one_off=not job.save_state,
            client=request.client,
        )
        try:
            self.engine.submit(job)
        except StrataError:
            self.monitor.withdrawn(reply.id)
            raise
        self._recorder.accepted(prepared)
        return reply

    async def forget(self, scope: Scope, turn_ids: Iterable[str]) -> None:
        """Remove these turns from RAM and disk, each as soon as no later turn rests on it.

        What is left on the disk of deleted documents goes too.
        """
        await asyncio.to_thread(self.eraser.erase, scope.key, turn_ids)

    async def count_tokens(self, request: Request) -> int:
        try:
            return len(await self.aside(self._tokens, request))
        except ContextOverflowError as error:
            return error.prompt_tokens

    async def prompt_text(self, request: Request) -> str:
        tokens = await self.aside(self._tokens, request)
        return await self.aside(self.model.vocabulary.source_of, tokens)

    async def lay_out(self, gap: Gap) -> tuple[RawPrompt, int]:
        setting = self.model.vocabulary, self.context_tokens, self.settings.spm_infill
        return await self.aside(infill_prompt, gap, *setting)

    def wait_idle(self) -> None:
        """Block until every request and read-ahead has ended, and its state is kept."""
        self.engine.wait_idle()
        self._recorder.thread.submit(lambda: None).result()
        self._read_ahead.wait_submitted()
        self.engine.wait_idle()

    def _log_placement(self, asked: Settings) -> None:
        memory = self.engine.memory
        for name, text in device_summary(self.model, memory, self.engine.projector).items():
            log.info("%s: %s", name, text)
        if memory.head:
            log.info("draft head: up to %d tokens a pass", memory.head_tokens)
        log.info("cache: %s MiB of RAM", f"{self.settings.cache_ram_mib:,}")
        for line in advice(self.model, asked):
            log.info("%s", line)

    def _tokens(self, request: Request) -> Tokens:
        prompt = with_defaults(request, self.settings).prompt
        if isinstance(prompt, RawPrompt):
            return self._builder.raw(prompt)
        return self._build(request, prompt, self._images_of(request)).ids.tokens

    def _build(
        self, request: Request, conversation: Conversation, images: RequestImages | None
    ) -> Prompt:
        if not self.chat_template:
            raise InvalidRequestError(_NO_TEMPLATE, "model")
        return self._builder.build(conversation, request.scope.key, answer_note(request), images)

    def _images_of(self, request: Request) -> RequestImages | None:
        if self._image_cache and isinstance(request.prompt, Conversation) and request.prompt.images:
            return RequestImages(self._image_cache, request.scope.key, request.prompt.images)
        return None

    def _prepare(self, request: Request) -> Prepared:
        self._decoders.check(request)
        prompt, images = None, self._images_of(request)
        if isinstance(request.prompt, RawPrompt):
            tokens = self._builder.raw(request.prompt)
            expectation = Expectation("raw", len(tokens))
        else:
            prompt = self._build(request, request.prompt, images)
            tokens, expectation = prompt.ids.tokens, self._explainer.expect(prompt)
        room = self.context_tokens - len(tokens)
        if room < 1:
            raise ContextOverflowError(len(tokens), self._builder.max_prompt_tokens)
        return Prepared(request, tokens, room, expectation, prompt, images)

    def _job_for(self, request: Request, reply: EventStream) -> tuple[Job, Prepared]:
        prepared = self._prepare(request)
        prompt, room = prepared.prompt, prepared.room_tokens
        max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        decoder = self._decoders.create(
            request,
            tools=prompt.tools if prompt else (),
            opening=prompt.ids.opening if prompt else "",
            max_tokens=max_tokens,
            sampler=self.model.sampler(request.sampling, prepared.tokens),
            emit=reply.put,
        )
        reply.may_think = decoder.may_think
        generation = Generation(prepared, decoder, reply, self.monitor, self._recorder)
        job = Job(request.scope.key, prepared.tokens, generation, images=prepared.images)
        job.save_state, job.max_reply_tokens = request.save_state, max_tokens
        job.is_seeded = request.sampling.is_seeded
        if self.engine.memory.draft_tokens:
            job.escaped = escaped_text(request, self._dialect, self.model.vocabulary)
        if prompt is not None:
            job.system_end, job.last_user_start = prompt.ids.system_end, prompt.ids.last_user_start
            job.image_starts = prompt.ids.image_starts
            job.is_round = prompt.ids.continued_tokens > 0
        elif isinstance(request.prompt, RawPrompt):
            job.system_end, job.last_user_start = request.prompt.marks
        return job, prepared
