"""A Messages body as a `Request`."""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from strata.api.archive import NewTurn, StoredChain
from strata.api.constraints import PLAIN_TEXT, tool_choice
from strata.api.conversation import AssistantTurn, ConversationBuilder, check_messages, json_text
from strata.api.messages.tools import add_tools, change_tools
from strata.api.messages.wire import Block, Choice, MessagesBody, MessagesTool, OutputConfig, Turn
from strata.api.parts import Part, titled
from strata.api.table import MESSAGES
from strata.request import Message, Request, ToolCall, ToolChoice

_TOOL_CHANGES = ("tool_addition", "tool_removal")
_NO_THREAD = StoredChain()


class Setup(Struct, omit_defaults=True):
    """What a thread keeps beside its messages."""

    system: str | list[Block] | None = None
    tools: list[MessagesTool] = []
    # What its messages changed.
    tool_changes: list[Block] = []
    effort: Any = None


class Translation(Struct, frozen=True):
    request: Request
    # None unless the reply is to be kept as a thread.
    new_turn: NewTurn | None


def translate(
    body: MessagesBody, owner: str, earlier: StoredChain = _NO_THREAD, sees_images: bool = False
) -> Translation:
    check_messages(body.messages, "messages")
    setup = msgspec.json.decode(earlier.setup, type=Setup)
    setup.system = setup.system if body.system is None else body.system
    setup.tools = setup.tools if body.tools is None else body.tools
    builder = ConversationBuilder(body, sees_images)
    add_tools(builder.tools, setup.tools)
    for change in setup.tool_changes:
        change_tools(builder.tools, change)
    if setup.system:
        builder.add("system", _text(builder, setup.system), "system")
    builder.go_on_from(earlier)
    first_new = len(builder.messages)
    temporary = _add_turns(builder, body.messages, setup)

    config = body.output_config or OutputConfig()
    if body.messages[-1].role == "assistant":
        builder.take_prefill()
    # As in Anthropic's API, a model thinks only when asked to.
    conversation = builder.conversation(setup.effort or config.effort, thinks_unasked=False)
    output = (config.format or body.output_format or PLAIN_TEXT).output("output_config.format")
    request = replace(
        body.request(conversation, owner, "messages", stop=body.stop_sequences, output=output),
        tool_choice=builder.tools.narrowed(_tool_choice(body.tool_choice or Choice())),
        call_id_prefix="toolu_",
    )
    if not (body.thread and request.save_state):
        return Translation(request, None)
    kept = [m for i, m in enumerate(builder.messages) if i >= first_new and i not in temporary]
    return Translation(request, NewTurn(request.scope, earlier, setup, kept, builder.parts.images))


def assistant_message(builder: ConversationBuilder, blocks: list[Block], source: str) -> Message:
    turn = AssistantTurn(source)
    for block in blocks:
        if block.type == "thinking":
            turn.add_reasoning(block.thinking or "", block.signature)
        elif block.type == "tool_use":
            turn.calls.append(ToolCall(block.id, block.name, json_text(block.input or {})))
        else:
            turn.texts.append(builder.parts.assistant_text([_readable(builder, block)]))
    return turn.message()


def _add_turns(builder: ConversationBuilder, turns: list[Turn], setup: Setup) -> set[int]:
    """Note in `setup` what they change. Gives the places of those that the next turn clears."""
    last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0)
    temporary = set()
    for index, turn in enumerate(turns):
        source = f"messages[{index}]"
        blocks = turn.content if isinstance(turn.content, list) else [Block(text=turn.content)]
        if turn.role == "assistant":
            builder.messages.append(assistant_message(builder, blocks, source))
            continue
        if turn.output_config and turn.output_config.effort:
            setup.effort = turn.output_config.effort
        others = _add_results_and_changes(builder, blocks, setup, source)
        is_temporary = turn.clear_at == "next_user_message"
        is_cleared = is_temporary and index < last_user
        text = _text(builder, others) if others and not is_cleared else ""
        if text or (turn.role != "system" and len(others) == len(blocks)):
            if is_temporary:
                temporary.add(len(builder.messages))
            builder.add(turn.role, text, source)
    return temporary


def _add_results_and_changes(
    builder: ConversationBuilder, blocks: list[Block], setup: Setup, source: str
) -> list[Block]:
    """Gives the other blocks, which come after: templates want results right after their calls."""
    others, changes = [], []
    for block in blocks:
        if block.type == "tool_result":
            if block.status:
                MESSAGES.admit("content.status", block.status)
            has_failed = bool(block.is_error) or block.status == "failed"
            builder.add_result(block.tool_use_id, _text(builder, block.content), source, has_failed)
        elif block.type in _TOOL_CHANGES:
            changes.append(change_tools(builder.tools, block))
            setup.tool_changes.append(block)
        else:
            others.append(block)
    if any(changes):
        builder.add("system", "\n".join(filter(None, changes)), source)
    return others


def _text(builder: ConversationBuilder, content: str | list[Block] | Block | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    blocks = content if isinstance(content, list) else [content]
    return builder.parts.text([_readable(builder, block) for block in blocks])


def _readable(builder: ConversationBuilder, block: Block) -> Part | str:
    if block.type == "tool_reference":
        return builder.tools.reveal(block.tool_name)
    if block.type == "search_result":
        builder.omissions.add_fields("content", block)
        address = block.source if isinstance(block.source, str) else None
        return titled("search result", block.title, address, _text(builder, block.content))
    return block


def _tool_choice(choice: Choice) -> ToolChoice:
    if choice.type == "tool":
        return tool_choice("required", [choice.name], parallel=False)
    return tool_choice(choice.type, [], not choice.disable_parallel_tool_use)
