"""The body of a Messages request."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from strata.api.constraints import OutputFormat
from strata.api.fields import CommonFields
from strata.api.parts import Part
from strata.api.table import MESSAGES, Table


class MessagesTool(Struct, omit_defaults=True):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    # Only to be named as dropped.
    allowed_callers: Any = None
    max_characters: Any = None


class ChangedTool(Struct, omit_defaults=True):
    type: str
    name: str = ""
    definition: MessagesTool | None = None


class Block(Part, kw_only=True, gc=False):
    types: ClassVar[frozenset[str]] = MESSAGES.types("content")

    thinking: str | None = None
    signature: str | None = None
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: "str | list[Block] | Block | None" = None
    is_error: bool | None = None
    status: str | None = None
    tool_name: str = ""
    tool: ChangedTool | None = None


class OutputConfig(Struct):
    effort: Any = None
    format: OutputFormat | None = None


class Turn(Struct, gc=False):
    role: str
    content: str | list[Block] | None = None
    # Of a system message.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


class Choice(Struct):
    type: str = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thread(Struct):
    type: Literal["create", "continue"]
    previous_message_id: str = ""


class MessagesBody(CommonFields, kw_only=True):
    table: ClassVar[Table] = MESSAGES

    messages: list[Turn]
    system: str | list[Block] | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: Choice | None = None
    stop_sequences: list[str] | None = None
    output_config: OutputConfig | None = None
    # The older spelling of `output_config.format`.
    output_format: OutputFormat | None = None
    thread: Thread | None = None
