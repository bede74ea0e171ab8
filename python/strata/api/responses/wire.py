"""The body of a Responses request."""

from typing import Any, ClassVar

from msgspec import Struct, field

from strata.api.constraints import OutputFormat
from strata.api.fields import CommonFields
from strata.api.parts import Content, Part
from strata.api.table import RESPONSES, Table
from strata.api.thinking import Budget, Reasoning

# A header, and a key of `client_metadata`.
CODEX_METADATA = "x-codex-turn-metadata"
TRIGGER = "compaction_trigger"
_ITEM_TYPES = RESPONSES.types("input")


class OutputPart(Part, kw_only=True, gc=False):
    """A part of a result; or, with an outcome, what one shell command gave."""

    stdout: str | None = None
    stderr: str | None = None
    outcome: dict[str, Any] | None = None


class Item(Struct, gc=False, omit_defaults=True):
    """The fields of every kind of item, since a tagged union would refuse one without a type."""

    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: Content = None
    author: str | None = None
    recipient: str | None = None
    summary: list[Part | str] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[OutputPart | str] | dict[str, Any] | None = None
    action: Any = None
    operation: Any = None
    status: str | None = None
    tools: "list[WireTool] | ToolUpdate | None" = None
    reasoning: Reasoning | None = None
    text: "Text | None" = None
    # Only to be named as dropped.
    max_output_length: Any = None

    def __post_init__(self) -> None:
        # The body is then read again, by way of `unknown_types.py`.
        if self.type and self.type not in _ITEM_TYPES:
            raise ValueError(f"an item of the type {self.type!r:.60} cannot stand here")

    @property
    def kind(self) -> str:
        """The type, or else the one that the other fields imply."""
        if self.type:
            return self.type
        if self.role or isinstance(self.content, str):
            return "message"
        if self.output is not None:
            return "function_call_output"
        if self.name:
            return "function_call" if self.input is None else "custom_tool_call"
        if self.summary is not None or self.encrypted_content or self.content is not None:
            return "reasoning"
        return "item_reference"


class CustomFormat(Struct, omit_defaults=True):
    type: str
    syntax: str | None = None
    definition: str | None = None


class WireTool(Struct, kw_only=True, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    environment: dict[str, Any] | None = None
    execution: str | None = None
    tools: "list[WireTool] | None" = None
    # Only to be named as dropped.
    allowed_callers: Any = None
    output_schema: Any = None
    defer_loading: Any = None
    is_async: Any = field(name="async", default=None)


class NamedChoice(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: str | None = None
    tools: "list[NamedChoice] | None" = None


class ToolEntry(Struct, omit_defaults=True):
    definition: WireTool | None = None
    reference: NamedChoice | None = None


class ToolUpdate(Struct, omit_defaults=True):
    add: list[ToolEntry] | None = None
    remove: list[NamedChoice] | None = None
    replace: list[ToolEntry] | None = None


class CacheOptions(Struct):
    prewarm: bool | None = None


class Text(Struct, omit_defaults=True):
    format: OutputFormat | None = None
    verbosity: str | None = None


class ResponsesBody(CommonFields, kw_only=True):
    table: ClassVar[Table] = RESPONSES

    input: str | list[Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: list[WireTool] | None = None
    tool_choice: str | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: Budget | None = None
    prompt_cache_options: CacheOptions | None = None
    text: Text | None = None
    metadata: dict[str, Any] | None = None
    client_metadata: dict[str, Any] | None = None

    @property
    def only_prewarms(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    @property
    def asks_for_summary(self) -> bool:
        return any(item.type == TRIGGER for item in self.items()[-1:])

    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)]
        return self.input or []

    def refers_to_archive(self) -> bool:
        return bool(self.previous_response_id) or any(
            item.kind == "item_reference" for item in self.items()
        )
