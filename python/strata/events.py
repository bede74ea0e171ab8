"""What a reply is made of, in no protocol's terms.

Deltas hold whole characters and are never empty. Reasoning comes before everything else. A call's
events are contiguous, and a call without its `CallEnd` was cut off. `Finished` comes last.
"""

from typing import Literal

from msgspec import Struct

from strata.request import Omission
from strata.tokens import Tokens

StopReason = Literal["end", "tool_calls", "length", "stop_string", "cancelled"]
Cause = Literal["changed", "old_reasoning", "evicted", "no_checkpoint", "reuse_off", "parked"]
# docs/api.md says what each of these means.
RepairKind = Literal[
    "missing_tag",
    "extra_tag",
    "missing_opener",
    "other_syntax",
    "tool_name",
    "repeated_key",
    "quoted_json",
    "loose_json",
    "stray_marker",
    "extra_thinking",
    "call_in_thinking",
    "early_end",
]
# Markers, calls, the end token and all that the client is not given are "other".
ReplyPart = Literal["text", "reasoning", "other"]
BreakKind = Literal["syntax", "ambiguous", "conflicting_values", "cut_off"]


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
    """One token of the reply under the raw distribution, with the likeliest alternatives.

    It comes just before the delta that it is part of.
    """

    chosen: Logprob
    top: tuple[Logprob, ...]
    part: ReplyPart = "other"


class Miss(Struct, frozen=True, omit_defaults=True):
    """One reason for prefilling more than the floor."""

    cause: Cause
    tokens: int
    detail: str
    # What differs, such as `messages[7]`, `system` or `tools[grep]`.
    where: str | None = None
    # Only under `--explain-text`.
    excerpt: str | None = None


class Repair(Struct, frozen=True):
    """A slip of the model's that had only one reading."""

    kind: RepairKind
    tool: str | None = None


class BrokenCall(Struct, frozen=True):
    """A call that the model began, and that could not be read."""

    kind: BreakKind
    tool: str | None = None


class Unenforced(Struct, frozen=True):
    """A keyword that the reply was not held to."""

    # The name of the tool, or of the answer's format.
    schema: str
    # A JSON pointer into that schema.
    path: str
    reason: str


class Report(Struct, frozen=True, omit_defaults=True):
    """How a request was served: `prompt_tokens = cached_tokens + new_tokens + reread_tokens`.

    What a preempted request had to prefill again comes on top, in `reread_tokens`.
    """

    match: str
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    reread_tokens: int
    # The part of `cached_tokens` that was prefilled while idle, in expectation of this request.
    read_ahead_tokens: int
    misses: tuple[Miss, ...]
    # Of the reply, once it has ended.
    repairs: tuple[Repair, ...] = ()
    broken_calls: tuple[BrokenCall, ...] = ()
    unenforced: tuple[Unenforced, ...] = ()
    omitted: tuple[Omission, ...] = ()

    @property
    def read_tokens(self) -> int:
        return self.new_tokens + self.reread_tokens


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
    # It was the context, and not the request's limit, that cut the reply off.
    fills_context: bool = False
    # Evaluated on a guess, and how many of those were then sampled.
    drafted_tokens: int = 0
    accepted_tokens: int = 0


Delta = ReasoningDelta | TextDelta | CallStart | CallDelta | CallEnd
Event = Delta | TokenLogprobs | Finished
