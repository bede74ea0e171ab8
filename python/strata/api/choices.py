"""What chat and raw completions share: one choice in an envelope, with usage and timings."""

import time
from abc import abstractmethod
from typing import ClassVar, Literal

from msgspec import Raw, Struct

from strata.api.failures import Failure
from strata.api.fields import Budget, CommonFields
from strata.api.writer import Json, Writer
from strata.events import Finished, Logprob

# JSON has no infinity; this is what OpenAI sends for it.
_LOWEST_LOGPROB = -9999.0


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoiceFields(CommonFields, kw_only=True):
    max_tokens: Budget | None = None
    stop: str | list[str] | None = None
    n: Literal[1] | None = None
    stream_options: StreamOptions | None = None


class ChoiceWriter(Writer):
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    reply_object: ClassVar[str]

    def __init__(self, fields: ChoiceFields, turn_id: str, served_model: str) -> None:
        super().__init__(fields, turn_id, served_model)
        self._include_usage = fields.stream_options and fields.stream_options.include_usage
        self._created = int(time.time())

    @abstractmethod
    def empty_choice(self) -> Json:
        """The content of a chunk that adds nothing."""

    @abstractmethod
    def whole_choice(self) -> Json:
        """The content of the unstreamed reply."""

    def send_choice(self, content: Json, **extras: object) -> None:
        self.send(self._envelope(self.chunk_object, [_choice(content)]) | extras)

    def heartbeat(self) -> None:
        self.send_choice(self.empty_choice())

    def fail(self, failure: Failure) -> None:
        self.send(failure.for_openai())

    def finish(self, finished: Finished) -> Json:
        reason = "tool_calls" if finished.reason == "tool_calls" else "stop"
        ending = {"finish_reason": "length" if self.was_cut(finished) else reason}
        usage = {"usage": _usage(finished)}
        extras = {"timings": _timings(finished), "strata": finished.report}
        if self._include_usage:
            self.send_choice(self.empty_choice() | ending)
            self.send(self._envelope(self.chunk_object, []) | usage | extras)
        else:
            self.send_choice(self.empty_choice() | ending, **extras)
        self.send(Raw(b"[DONE]"))

        choice = _choice(self.whole_choice() | ending)
        ids = self.token_ids(finished)
        if ids:
            choice["token_ids"] = ids.pop("token_ids")
        return self._envelope(self.reply_object, [choice]) | usage | extras | ids

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id_prefix + self.turn_id,
            "object": kind,
            "created": self._created,
            "model": self.model,
            "choices": choices,
        }


def token_text(token: Logprob) -> str:
    return token.piece.decode(errors="replace")


def finite_logprob(token: Logprob) -> float:
    return max(token.logprob, _LOWEST_LOGPROB)


def _choice(content: Json) -> Json:
    return {"index": 0, "logprobs": None, "finish_reason": None} | content


def _usage(finished: Finished) -> Json:
    report, reply_tokens = finished.report, len(finished.reply_ids)
    return {
        "prompt_tokens": report.prompt_tokens,
        "completion_tokens": reply_tokens,
        "total_tokens": report.prompt_tokens + reply_tokens,
        "prompt_tokens_details": {"cached_tokens": report.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
    }


def _timings(finished: Finished) -> Json:
    """As llama-server gives them."""
    report, timings = finished.report, finished.timings
    return {
        "cache_n": report.cached_tokens,
        **_rate("prompt", report.prompt_tokens - report.cached_tokens, timings.read_seconds),
        **_rate("predicted", len(finished.reply_ids), timings.reply_seconds),
    }


def _rate(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": seconds * 1000,
        f"{phase}_per_token_ms": seconds * 1000 / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }
