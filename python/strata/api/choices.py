"""What chat and raw completions share: one choice in an envelope, with usage and timings."""

from abc import abstractmethod
from typing import ClassVar

from msgspec import Raw, Struct

from strata.api.fields import CommonFields
from strata.api.writer import Json, Writer
from strata.events import Finished, Logprob, TokenLogprobs
from strata.request import Request


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoiceFields(CommonFields, kw_only=True):
    stream_options: StreamOptions | None = None


class ChoiceWriter(Writer):
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    reply_object: ClassVar[str]

    def __init__(self, fields: ChoiceFields, request: Request) -> None:
        super().__init__(fields, request)
        self._include_usage = fields.stream_options and fields.stream_options.include_usage
        self.calls_reason = "tool_calls"
        self.all_logprobs: list[TokenLogprobs] = []
        self._sent_logprobs = 0

    @abstractmethod
    def empty_choice(self) -> Json:
        """The content of a chunk that adds nothing."""

    @abstractmethod
    def whole_choice(self) -> Json:
        """The content of the unstreamed reply."""

    @abstractmethod
    def logprobs_of(self, start: int, stop: int) -> Json:
        """A choice's `logprobs`, for those tokens of `all_logprobs`."""

    def logprobs(self, token: TokenLogprobs) -> None:
        self.all_logprobs.append(token)

    def send_piece(self, content: Json) -> None:
        """Send a part of the reply, with the log-probabilities that came before it."""
        start, self._sent_logprobs = self._sent_logprobs, len(self.all_logprobs)
        if start < self._sent_logprobs:
            content["logprobs"] = self.logprobs_of(start, self._sent_logprobs)
        self.send_choice(content)

    def send_choice(self, content: Json, **extras: object) -> None:
        self.send(self._envelope(self.chunk_object, [_choice(content)]) | extras)

    def heartbeat(self) -> None:
        self.send_choice(self.empty_choice())

    def finish(self, finished: Finished) -> Json:
        count = len(self.all_logprobs)
        if self._sent_logprobs < count:
            self.send_piece(self.empty_choice())
        reason = self.calls_reason if finished.reason == "tool_calls" else "stop"
        ending = {"finish_reason": "length" if self.was_cut(finished) else reason}
        usage = {"usage": _usage(finished)}
        extras = {"timings": timings_of(finished), "strata": finished.report}
        if self._include_usage:
            self.send_choice(self.empty_choice() | ending)
            self.send(self._envelope(self.chunk_object, []) | usage | extras)
        else:
            self.send_choice(self.empty_choice() | ending, **extras)
        self.send(Raw(b"[DONE]"))

        logprobs = {"logprobs": self.logprobs_of(0, count) if count else None}
        choice = _choice(self.whole_choice() | logprobs | ending)
        ids = self.token_ids(finished)
        if ids:
            choice["token_ids"] = ids.pop("token_ids")
        return self._envelope(self.reply_object, [choice]) | usage | extras | ids

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id_prefix + self.turn_id,
            "object": kind,
            "created": self.opening.created,
            "model": self.model,
            "choices": choices,
        }


def token_text(token: Logprob) -> str:
    return token.piece.decode(errors="replace")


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


def timings_of(finished: Finished) -> Json:
    """As llama-server gives them."""
    report, timings = finished.report, finished.timings
    return {
        "cache_n": report.cached_tokens,
        **_rate("prompt", report.prompt_tokens - report.cached_tokens, timings.read_seconds),
        **_rate("predicted", len(finished.reply_ids), timings.reply_seconds),
        "draft_n": finished.drafted_tokens,
        "draft_n_accepted": finished.accepted_tokens,
    }


def _rate(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": seconds * 1000,
        f"{phase}_per_token_ms": seconds * 1000 / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }
