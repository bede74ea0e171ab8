"""A Messages body as a `Request`."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from strata.api.attachments import base64_in
from strata.api.constraints import PLAIN_TEXT, OutputFormat, tool_choice
from strata.api.conversation import (
    AssistantTurn,
    ConversationBuilder,
    Part,
    check_messages,
    json_text,
)
from strata.api.fields import Budget, CommonFields
from strata.api.messages.builtin import client_tool
from strata.request import Message, Request, ToolCall, ToolChoice


class Source(Struct, gc=False):
    type: str = ""
    data: str | None = None
    url: Any = None


class Block(Part, kw_only=True, gc=False):
    """The fields of every kind of block, since a tagged union would refuse an unknown kind."""

    thinking: str | None = None
    signature: str | None = None
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: "str | list[Block] | Block | None" = None
    is_error: bool | None = None
    tool_name: str = ""
    source: Source | str | None = None

    def image(self) -> str | None:
        match self.source:
            case Source(type="base64", data=str(data)):
                return base64_in(data) or data
            case Source(url=str(url)):
                return base64_in(url)
        return None


class Turn(Struct, gc=False):
    role: str
    content: str | list[Block] | None = None


class MessagesTool(Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Choice(Struct):
    type: str = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: str = "enabled"
    budget_tokens: Budget | None = None
    display: str | None = None


class OutputConfig(Struct):
    effort: Any = None
    format: OutputFormat | None = None


class MessagesBody(CommonFields, kw_only=True):
    messages: list[Turn]
    system: str | list[Block] | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: Choice | None = None
    max_tokens: Budget | None = None
    stop_sequences: list[str] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    # The older spelling of `output_config.format`.
    output_format: OutputFormat | None = None


def to_request(body: MessagesBody, owner: str, sees_images: bool = False) -> Request:
    check_messages(body.messages, "messages")
    builder = ConversationBuilder(sees_images)
    _add_tools(builder, body.tools or [])
    if body.system:
        builder.add("system", _text(builder, body.system), "system")
    for index, turn in enumerate(body.messages):
        source = f"messages[{index}]"
        if turn.role == "assistant":
            builder.messages.append(_assistant(builder, turn, source))
        else:
            _add_input(builder, turn, source)

    config = body.output_config or OutputConfig()
    # As in Anthropic's API, a model thinks only when asked to. A budget of Strata's own asks too.
    thinking = True if body.reasoning_budget_tokens else None
    if body.thinking:
        thinking = body.thinking.type != "disabled"
    conversation = builder.conversation(
        body, config.effort, thinking, builder.take_prefill(), thinks_unasked=False
    )
    output = (config.format or body.output_format or PLAIN_TEXT).output("output_config.format")
    request = body.request(
        conversation, owner, "messages", body.max_tokens, body.stop_sequences, output
    )
    if body.thinking and body.reasoning_budget_tokens is None:
        request = replace(request, reasoning_budget_tokens=body.thinking.budget_tokens)
    return replace(
        request,
        tool_choice=_tool_choice(body.tool_choice or Choice()),
        call_id_prefix="toolu_",
    )


def _add_tools(builder: ConversationBuilder, tools: list[MessagesTool]) -> None:
    # Anthropic's own search is dropped, so nothing would ever reveal the tools that wait for it.
    may_defer = not any((tool.type or "").startswith("tool_search") for tool in tools)
    for tool in tools:
        deferred = may_defer and bool(tool.defer_loading)
        if tool.input_schema is not None or tool.type is None or tool.type == "custom":
            builder.add_tool(tool.name, tool.description, tool.input_schema, tool.strict, deferred)
        elif definition := client_tool(tool.type):
            builder.add_tool(tool.name, *definition, tool.strict, deferred)
        else:
            builder.drop_tool(tool.type)


def _assistant(builder: ConversationBuilder, turn: Turn, source: str) -> Message:
    if not isinstance(turn.content, list):
        return Message("assistant", turn.content or "", source=source)
    assistant = AssistantTurn(source)
    for block in turn.content:
        if block.type == "thinking":
            assistant.add_reasoning(block.thinking or "", block.signature)
        elif block.type == "tool_use":
            assistant.calls.append(ToolCall(block.id, block.name, json_text(block.input or {})))
        elif block.type != "redacted_thinking":
            assistant.texts.append(builder.part_text(block))
    return assistant.message()


def _add_input(builder: ConversationBuilder, turn: Turn, source: str) -> None:
    """Results come first, wherever they stand: templates want them right after their calls."""
    content = turn.content
    if isinstance(content, list) and content:
        for block in content:
            if block.type == "tool_result":
                text = _text(builder, block.content)
                builder.add_result(block.tool_use_id, text, source, bool(block.is_error))
        content = [block for block in content if block.type != "tool_result"]
        if not content:
            return
    builder.add(turn.role, _text(builder, content), source)


def _text(builder: ConversationBuilder, content: str | list[Block] | Block | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    blocks = content if isinstance(content, list) else [content]
    return builder.text([_readable(builder, block) for block in blocks])


def _readable(builder: ConversationBuilder, block: Block) -> Part | str:
    match block:
        case Block(type="tool_reference"):
            return builder.reveal_tool(block.tool_name)
        case Block(type="document", source=Source(type="text", data=str(text))):
            return text
        case Block(type="search_result"):
            return _text(builder, block.content)
    return block


def _tool_choice(choice: Choice) -> ToolChoice:
    if choice.type == "tool":
        return tool_choice("required", [choice.name], parallel=False)
    return tool_choice(choice.type, [], not choice.disable_parallel_tool_use)
