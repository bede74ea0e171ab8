"""A chat body as a `Request`."""

from typing import Any, ClassVar

from msgspec import Struct, field
from msgspec.structs import replace

from strata.api.choices import ChoiceFields
from strata.api.constraints import PLAIN_TEXT, OutputFormat, tool_choice
from strata.api.conversation import AssistantTurn, ConversationBuilder, check_messages, tool_call
from strata.api.fields import TopLogprobs
from strata.api.parts import Content
from strata.api.table import CHAT, Table
from strata.errors import InvalidRequestError
from strata.request import Message, Request, ToolChoice


class CalledFunction(Struct, gc=False):
    name: str
    arguments: str | dict[str, Any] | None = None


class Call(Struct, gc=False):
    function: CalledFunction
    id: str | None = None


class ChatMessage(Struct, gc=False):
    role: str
    name: str | None = None
    content: Content = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None
    # Only to be named as dropped.
    audio: Any = None
    images: Any = None


class Function(Struct):
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Struct):
    type: str = "function"
    function: Function = field(default_factory=Function)


class AllowedTools(Struct):
    tools: list[ChatTool]
    mode: str = "auto"


class NamedChoice(ChatTool):
    allowed_tools: AllowedTools | None = None


class ResponseFormat(OutputFormat, kw_only=True):
    json_schema: OutputFormat | None = None


class ChatBody(ChoiceFields, kw_only=True):
    table: ClassVar[Table] = CHAT

    messages: list[ChatMessage]
    tools: list[ChatTool] | None = None
    tool_choice: str | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    add_generation_prompt: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    # The older spellings of `tools` and `tool_choice`.
    functions: list[Function] | None = None
    function_call: str | Function | None = None

    @property
    def wants_function_call(self) -> bool:
        """Whether the reply must have the older form, which holds one call and no id."""
        return bool(self.functions) and not self.tools


def to_request(body: ChatBody, owner: str, sees_images: bool = False) -> Request:
    check_messages(body.messages, "messages")
    builder = ConversationBuilder(body, sees_images)
    for tool in [*(body.tools or ()), *(ChatTool(function=f) for f in body.functions or ())]:
        if tool.type == "function":
            f = tool.function
            builder.tools.add(f.name, f.description, f.parameters, f.strict)
        else:
            builder.tools.drop(tool.type)
    last_turn = ""
    for index, message in enumerate(body.messages):
        source = f"messages[{index}]"
        if message.audio or message.images:
            builder.omissions.add_fields("messages", message)
        if message.role == "assistant":
            last_turn = source
            builder.messages.append(_assistant(builder, message, source))
            continue
        text = builder.parts.text(message.content)
        if message.role == "function":
            builder.add_result(last_turn, text, source)
        elif message.role == "tool":
            builder.add_result(message.tool_call_id or "", text, source)
        else:
            # Templates have no place for a speaker's name.
            builder.add(message.role, f"{message.name}: {text}" if message.name else text, source)

    if body.add_generation_prompt is False and body.messages[-1].role != "assistant":
        refusal = "add_generation_prompt can be false only after an assistant message to continue"
        raise InvalidRequestError(refusal, "add_generation_prompt")
    builder.take_prefill()
    output = _format(body.response_format).output("response_format")
    return replace(
        body.request(builder.conversation(), owner, "chat", output=output),
        tool_choice=_tool_choice(body),
        top_logprobs=(body.top_logprobs or 0) if body.logprobs or body.top_logprobs else None,
    )


def _assistant(builder: ConversationBuilder, message: ChatMessage, source: str) -> Message:
    reasoning = message.reasoning_content or message.reasoning
    turn = AssistantTurn(
        source, [builder.parts.assistant_text(message.content), message.refusal or ""]
    )
    if isinstance(reasoning, str):
        turn.reasoning.append(reasoning)
    if message.name:
        builder.omissions.add("field", "messages.name", "an assistant's name is not shown")
    older = [Call(message.function_call, source)] if message.function_call else []
    for call in message.tool_calls or older:
        turn.calls.append(tool_call(call.id, call.function.name, call.function.arguments))
    return turn.message()


def _tool_choice(body: ChatBody) -> ToolChoice:
    choice = body.tool_choice or body.function_call
    parallel = False if body.wants_function_call else body.parallel_tool_calls
    if isinstance(choice, Function):
        choice = NamedChoice(function=choice)
    if not isinstance(choice, NamedChoice):
        return tool_choice(choice, [], parallel)
    if allowed := choice.allowed_tools:
        names = [tool.function.name for tool in allowed.tools]
        return tool_choice(allowed.mode if names else "none", names, parallel)
    return tool_choice("required", [choice.function.name], parallel=False)


def _format(format: ResponseFormat | None) -> OutputFormat:
    nested = format.json_schema if format and format.type == "json_schema" else None
    return nested or format or PLAIN_TEXT
