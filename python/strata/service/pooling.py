"""The path of a request for embeddings or scores. Nothing of it is cached or recorded."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from msgspec import Struct

from strata.engine.pooling import PoolingEngine
from strata.errors import EngineError, InvalidRequestError, StartupError
from strata.events import Finished, Report, Timings
from strata.llama import Model
from strata.llama.batch import Hidden
from strata.llama.files import CLASSIFIER, SECOND_IDS_KEY, Purpose, tensor_sizes
from strata.llama.usage import usage_by_device
from strata.monitor import Monitor
from strata.request import Omission, Scope, new_turn_id
from strata.service.pairs import PairFormat
from strata.service.preparer import Preparer
from strata.settings import Settings
from strata.system.pacing import pace
from strata.tokens import Tokens

log = logging.getLogger(__name__)

# Unless `-c` asks for more: the buffers for the longest input are set aside at the start.
_USUAL_TOKENS = 8192
MAX_REPLY_VALUES = 2**24

# Texts and token ids, one after the other.
Input = Sequence[str | int]


class PoolingRequest(Struct, frozen=True):
    # By the names that errors call them, such as `input[3]`.
    inputs: dict[str, Input]
    scope: Scope
    route: str
    # What a reranker compares each of them with.
    query: str = ""
    omitted: tuple[Omission, ...] = ()
    client: str = ""
    is_short: bool = False
    waited_seconds: float = 0.0


class PoolingService:
    sees_images, chat_template = False, ""

    def __init__(self, settings: Settings, monitor: Monitor, purpose: Purpose) -> None:
        self.settings, self.monitor = settings, monitor
        self.kind, self.pooling = purpose.kind, purpose.pooling
        self.model_name = settings.alias or settings.model.stem
        # An encoder has no positions beyond those that it was trained on.
        wanted = settings.ctx_size or _USUAL_TOKENS
        self.context_tokens = min(wanted, purpose.trained_tokens or wanted)
        self._active = 0
        with ExitStack() as opened:
            self.model = Model(replace(settings, ctx_size=self.context_tokens))
            opened.callback(self.model.close)
            self._pairs = self._pair_format() if self.kind == "reranking" else None
            self.engine = PoolingEngine(self.model, settings, self.pooling)
            opened.callback(self.engine.close)
            lines = self.model.weights.log_lines + self.engine.context.log_lines
            self.device_usage = usage_by_device(lines, self.model.weights.gpus)
            preparer = Preparer(self._room)
            opened.callback(preparer.close)
            self.aside, self.close = preparer.run, opened.pop_all().close
        line = "%s model: pooling %s, inputs of up to %s tokens"
        log.info(line, self.kind, self.pooling, f"{self.context_tokens:,}")

    async def tokenize(self, request: PoolingRequest) -> list[Tokens]:
        """Whatever is wrong with a request is raised here."""
        # A query takes less time to tokenize than to hand to a thread.
        if request.is_short and self._room() > 0:
            return self._tokenized(request)
        return await self.aside(self._tokenized, request)

    async def pool(
        self, request: PoolingRequest, inputs: Sequence[Tokens]
    ) -> tuple[list[Hidden], Report]:
        """For each input one row, or without pooling one for each token."""
        id, total, monitor = new_turn_id(), sum(map(len, inputs)), self.monitor
        report = Report("raw", total, 0, total, 0, 0, (), omitted=request.omitted)
        monitor.queued(id, request.scope, request.route, total, client=request.client)
        monitor.started(id, report)
        started_at, done, rows = time.perf_counter(), 0, []
        self._active += 1
        try:
            for batch in self.engine.batches(inputs):
                rows += (new := await asyncio.wrap_future(self.engine.submit(batch)))
                if not np.isfinite(np.concatenate(new)).all():
                    raise EngineError("the model gave values that are not finite")
                monitor.progressed(id, done := done + sum(map(len, batch)))
        except asyncio.CancelledError:
            monitor.cancelled(id)
            raise
        except Exception as error:
            monitor.failed(id, str(error))
            raise
        finally:
            self._active -= 1
        waited, seconds = request.waited_seconds, time.perf_counter() - started_at
        timings, no_ids = Timings(waited, seconds, 0, waited + seconds), np.empty(0, np.int32)
        # The reply goes out first, and no further request is read before this has run.
        finished = Finished("end", None, report, timings, no_ids, (), 0)
        asyncio.get_running_loop().call_soon(monitor.finished, id, finished, ())
        return rows, report

    def _room(self) -> int:
        return self.settings.parallel + self.settings.max_queue - self._active

    def _pair_format(self) -> PairFormat:
        metadata = self.model.weights.metadata
        head = tensor_sizes(self.settings.model).keys() & CLASSIFIER
        if not head:
            raise StartupError(f"{self.settings.model} cannot rerank: it has no classifier")
        if self.model.weights.architecture == "bert" and "cls.weight" not in head:
            log.warning("this file lacks BERT's pooler, and ranks badly; serve its safetensors")
        template, offset = metadata("tokenizer.chat_template.rerank"), metadata(SECOND_IDS_KEY)
        return PairFormat(self.model.vocabulary, template, int(offset or 0))

    def _tokenized(self, request: PoolingRequest) -> list[Tokens]:
        inputs, values = [], 0
        width = 1 if self._pairs else self.model.weights.hidden_width
        for name, parts in request.inputs.items():
            pace(len(request.query) + sum(len(part) for part in parts if isinstance(part, str)))
            if self._pairs:
                tokens = self._pairs.tokens(request.query, "".join(map(str, parts)))
            else:
                tokens = self._tokens_of(parts, name)
            if not len(tokens):
                raise InvalidRequestError(f"{name} is empty", name)
            if len(tokens) > self.context_tokens:
                size = f"{len(tokens)} tokens{' with the query' if self._pairs else ''}"
                limit = f"{self.model_name} takes {self.context_tokens}"
                raise InvalidRequestError(f"{name} is too large: it has {size}, and {limit}", name)
            values += width * (len(tokens) if self.pooling == "none" else 1)
            if values > MAX_REPLY_VALUES:
                limit = f"the limit of {MAX_REPLY_VALUES} numbers"
                raise InvalidRequestError(f"with {name} the reply would exceed {limit}", name)
            inputs.append(tokens)
        return inputs

    def _tokens_of(self, parts: Input, name: str) -> Tokens:
        """As in llama-server, only a text at the start gets the tokens that frame an input."""
        vocabulary, ids = self.model.vocabulary, list[int]()
        for index, part in enumerate(parts):
            if isinstance(part, str):
                ids += vocabulary.tokenizer.tokenize(part.encode(), framed=not index).tolist()
            elif part < vocabulary.size:
                ids.append(part)
            else:
                message = f"{name} has the token id {part}, but the model has {vocabulary.size}"
                raise InvalidRequestError(f"{message}; send text, or ids from /tokenize", name)
        return np.array(ids, np.int32)
