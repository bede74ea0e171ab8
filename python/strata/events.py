"""What a reply is made of, in no protocol's terms.

Deltas hold whole characters and are never empty. Reasoning comes before everything else. A call's
events are contiguous, and a call without its `CallEnd` was cut off. `Finished` comes last.
"""

from typing import Literal

from msgspec import Struct

from strata.tokens import Tokens

StopReason = Literal["end", "tool_calls", "length", "stop_string", "cancelled"]
Cause = Literal["changed", "old_reasoning", "evicted", "no_checkpoint", "reuse_off"]


class ReasoningDelta(Struct, frozen=True):
    text: str


class TextDelta(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    index: int
    id: str
    name: str


class CallDelta(Struct, frozen=True):
    """The next part of a call's arguments, which add up to a JSON object."""

    index: int
    arguments: str


class CallEnd(Struct, frozen=True):
    index: int


class Logprob(Struct, frozen=True):
    token: int
    piece: bytes
    logprob: float


class TokenLogprobs(Struct, frozen=True):
    """One token of the reply under the raw distribution, with the likeliest alternatives."""

    chosen: Logprob
    top: tuple[Logprob, ...]


class Miss(Struct, frozen=True, omit_defaults=True):
    """One reason for reading more than the floor."""

    cause: Cause
    tokens: int
    detail: str
    # What differs, such as `messages[7]`, `system` or `tools[grep]`.
    where: str | None = None
    # Only under `--explain-text`.
    excerpt: str | None = None


class Report(Struct, frozen=True):
    """How a prompt was served: `prompt_tokens = cached_tokens + new_tokens + reread_tokens`."""

    match: str
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    reread_tokens: int
    # The part of `cached_tokens` that was read while idle, in expectation of this request.
    read_ahead_tokens: int
    misses: tuple[Miss, ...]


class Timings(Struct, frozen=True):
    queue_seconds: float
    read_seconds: float
    reply_seconds: float
    first_token_seconds: float


class Finished(Struct, frozen=True):
    reason: StopReason
    stop_string: str | None
    report: Report
    timings: Timings
    prompt_ids: Tokens
    # Every token of the reply: sampled, appended by Strata, and the end token.
    reply_ids: tuple[int, ...]
    reasoning_tokens: int


Delta = ReasoningDelta | TextDelta | CallStart | CallDelta | CallEnd
Event = Delta | TokenLogprobs | Finished
