"""What a client asks for, in no protocol's terms."""

import secrets
import string
from hashlib import blake2b
from typing import Any, Literal

from msgspec import Struct

Role = Literal["system", "user", "assistant", "tool"]
OmissionKind = Literal["tool", "field", "file", "image", "audio", "video", "text", "reasoning"]


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    # Callable, but not listed at the top of the prompt: a message carries its definition.
    deferred: bool = False


class ToolCall(Struct, frozen=True, gc=False):
    id: str
    name: str
    # JSON text. A past call's may be broken.
    arguments: str


class Message(Struct, frozen=True, gc=False):
    role: Role
    text: str = ""
    # Assistant turns only. `turn_ids` are the ids of turns, as found in signatures and item ids.
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    turn_ids: tuple[str, ...] = ()
    # Tool results only.
    call_id: str = ""
    is_error: bool = False
    # Where the request had it, such as `messages[7]`, for explanations and errors.
    source: str = ""
    # The client pointed to this turn's reasoning: by its signature or id, or by a stored reply.
    cites_reasoning: bool = False
    # `reasoning` is only a summary, whose words may differ without being an edit.
    is_summarised: bool = False


class Conversation(Struct, frozen=True):
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    # None leaves these two to the template.
    thinking: bool | None = None
    effort: str | None = None
    # `thinking` is only the protocol's rule for a request that says nothing.
    thinking_is_implied: bool = False
    template_options: dict[str, Any] = {}
    # Text that the reply goes on from. The reply's events leave it out.
    prefill: str = ""
    # The reasoning before that text. With no text, the reply goes on from this.
    prefill_reasoning: str = ""
    # A compaction request: it lists no tools, but its history keeps those it was made under.
    inherits_tools: bool = False
    # In base64, by the digests that their marks in the messages have. See `images/ids.py`.
    images: dict[str, str] = {}


class RawPrompt(Struct, frozen=True):
    """Text or token ids that go to the model as they are, without a template."""

    content: str | tuple[int, ...]
    # Two positions at which later prompts are likely to branch off, or 0.
    marks: tuple[int, int] = (0, 0)


class Snippet(Struct):
    text: str
    filename: str = "tmp"


class Gap(Struct, frozen=True):
    """The code around a cursor, from which a `RawPrompt` is laid out."""

    prefix: str
    # The start of the cursor's line, after `prefix`.
    line: str
    suffix: str
    # From other files, the oldest first.
    snippets: list[Snippet]


class LineLimits(Struct, frozen=True):
    """The reply ends at a line with less indentation, or at the first line's end after so long."""

    indent: int = 0
    seconds: float = 0.0


class Sampling(Struct, frozen=True):
    """None stands for the server's default, the model's recommendation, or else llama.cpp's."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: tuple[str, ...] | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    # llama.cpp's sampler for filling in code, which merges prefixes and favours an end.
    infill: bool | None = None
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    # Bans the tokens that end a turn.
    ignore_eos: bool | None = None

    @property
    def is_seeded(self) -> bool:
        # As in llama-server, a seed of -1 asks for a random one.
        return self.seed not in (None, -1)


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    # The tools that may be called; empty for all of them.
    names: tuple[str, ...] = ()
    parallel: bool = True


class JsonOutput(Struct, frozen=True):
    """The reply's text must be JSON of this schema."""

    schema: dict[str, Any]
    name: str = "response"
    strict: bool = False
    description: str = ""


class Omission(Struct, frozen=True):
    """Something that the client sent, and that had no part in the reply."""

    kind: OmissionKind
    # Of the tool's type, the field or the file; else the type of the part.
    name: str
    reason: str


class Scope(Struct, frozen=True):
    """Whose request it is. Nothing cached, recorded or listed crosses from one scope to another."""

    # A digest of the API key; empty on a server without keys.
    owner: str = ""
    salt: str = ""

    @property
    def key(self) -> bytes:
        """Sixteen bytes that name this scope in stores."""
        return blake2b(f"{self.owner}\0{self.salt}".encode(), digest_size=16).digest()


class Request(Struct, frozen=True):
    prompt: Conversation | RawPrompt
    scope: Scope = Scope()
    # The route's short name, for logs and metrics.
    route: str = ""
    # The name in its User-Agent.
    client: str = ""
    # For its model to be loaded. It counts as time in the queue.
    waited_seconds: float = 0.0
    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    line_limits: LineLimits | None = None
    tool_choice: ToolChoice = ToolChoice()
    output: JsonOutput | None = None
    # GBNF for the reply's text.
    grammar: str | None = None
    # None for the server's own budget; negative for none at all.
    reasoning_budget_tokens: int | None = None
    # What ends the thinking when its budget is spent; None for the server's words.
    reasoning_budget_message: str | None = None
    # None for no log-probabilities; otherwise how many alternatives go with each token.
    top_logprobs: int | None = None
    # False for a one-off, which saves no state.
    save_state: bool = True
    # What the ids of this reply's calls start with.
    call_id_prefix: str = "call_"
    omitted: tuple[Omission, ...] = ()


def new_turn_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(16))
