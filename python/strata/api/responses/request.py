"""A Responses body as a `Request`."""

import logging

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from strata.api.constraints import PLAIN_TEXT, tool_choice
from strata.api.conversation import AssistantTurn, ConversationBuilder, check_messages
from strata.api.limits import MAX_MESSAGES, check_count
from strata.api.responses.archive import Archive, Setup, StoredChain
from strata.api.responses.builtin import BUILTINS, CALL_KINDS, RESULT_KINDS
from strata.api.responses.tools import (
    Declared,
    declare,
    flat_name,
    past_call,
    result_text,
    revealed,
)
from strata.api.responses.wire import CODEX_METADATA, Item, NamedChoice, ResponsesBody
from strata.errors import InvalidRequestError
from strata.request import Message, Request, Scope, ToolChoice

logger = logging.getLogger(__name__)

_CALLS = ("function_call", "custom_tool_call", *CALL_KINDS)
_RESULTS = ("function_call_output", "custom_tool_call_output", *RESULT_KINDS)


class Translation(Struct, frozen=True):
    request: Request
    declared: dict[str, Declared]
    # What the stored response is made from.
    earlier: StoredChain
    setup: Setup
    new_messages: tuple[Message, ...]
    images: dict[str, str]


class _CodexMetadata(Struct):
    request_kind: str | None = None


def translate(
    body: ResponsesBody,
    owner: str,
    archive: Archive,
    codex_header: str | None = None,
    sees_images: bool = False,
) -> Translation:
    if body.conversation:
        raise InvalidRequestError(
            "conversation is not supported; use previous_response_id or send the history",
            "conversation",
        )
    if body.prompt:
        raise InvalidRequestError("prompt is not supported; send instructions and input", "prompt")
    items = body.items()
    check_count(items, MAX_MESSAGES, "entries", "input")
    scope = Scope(owner, body.cache_salt or "")
    items = archive.resolve(scope, items)
    earlier = archive.history(scope, body.previous_response_id)
    setup = _setup(body, items, earlier)

    builder = ConversationBuilder(sees_images)
    declared = declare(builder, setup.tools + setup.early_tools, setup.late_tools)
    if setup.instructions:
        builder.add("system", setup.instructions, "instructions")
    builder.go_on_from(earlier.messages, earlier.images)
    first_new = len(builder.messages)
    add_items(builder, items)
    check_messages(builder.messages, "input")

    conversation = builder.conversation(body, body.reasoning.effort if body.reasoning else None)
    choice = _tool_choice(body)
    if not declared and _is_compaction(body, codex_header):
        conversation, choice = replace(conversation, inherits_tools=True), ToolChoice("none")
    output = ((body.text and body.text.format) or PLAIN_TEXT).output("text.format")
    request = replace(
        body.request(conversation, owner, "responses", body.max_output_tokens, body.stop, output),
        tool_choice=choice,
    )
    return Translation(
        request, declared, earlier, setup, conversation.messages[first_new:], builder.images
    )


def add_items(builder: ConversationBuilder, items: list[Item]) -> None:
    """Neighbouring reasoning, text and calls are one assistant message, as on other protocols."""
    turn: AssistantTurn | None = None
    dropped = set()
    for index, item in enumerate(items):
        kind, source = item.kind, f"input[{index}]"
        if item.execution == "server":
            dropped.add(kind[:40])
        elif _is_assistants(item):
            turn = turn or AssistantTurn(source)
            _extend(builder, turn, item)
        elif kind in ("message", "additional_tools", *_RESULTS):
            if turn:
                builder.messages.append(turn.message())
                turn = None
            if kind == "message":
                builder.add(item.role or "user", builder.text(item.content), source)
            elif kind in _RESULTS:
                call_id = item.call_id or (kind == "local_shell_call_output" and item.id)
                builder.add_result(call_id or "", result_text(builder, item), source)
            elif any(message.role == "assistant" for message in builder.messages):
                builder.add("system", revealed(builder, item.tools or []), source)
        else:
            dropped.add(kind[:40])
    if turn:
        builder.messages.append(turn.message())
    if dropped:
        logger.warning("dropped input items of hosted tools: %r", sorted(dropped)[:10])


def _is_assistants(item: Item) -> bool:
    kind = item.kind
    return kind == "reasoning" or kind in _CALLS or (kind == "message" and item.role == "assistant")


def _extend(builder: ConversationBuilder, turn: AssistantTurn, item: Item) -> None:
    turn.marks.append(item.id)
    if item.kind == "reasoning":
        text = builder.text(item.content or item.summary, separator="")
        turn.add_reasoning(text, item.id, item.encrypted_content)
    elif item.kind == "message":
        turn.texts.append(builder.text(item.content, separator=""))
    else:
        turn.calls.append(past_call(item))


def _setup(body: ResponsesBody, items: list[Item], earlier: StoredChain) -> Setup:
    """Each request states its own, except that bare results go on under those of their calls."""
    inherited = earlier.setup if all(item.kind in _RESULTS for item in items) else Setup()
    early, late = [*earlier.setup.early_tools], [*earlier.setup.late_tools]
    is_late = bool(earlier.messages)
    for item in items:
        is_late |= _is_assistants(item)
        if item.kind in ("additional_tools", "tool_search_output"):
            (late if is_late else early).extend(item.tools or [])
    return Setup(
        inherited.instructions if body.instructions is None else body.instructions,
        inherited.tools if body.tools is None else body.tools,
        early,
        late,
    )


def _tool_choice(body: ResponsesBody) -> ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if not isinstance(choice, NamedChoice):
        return tool_choice(choice, [], parallel)
    if choice.type == "allowed_tools":
        names = list(filter(None, map(_chosen_name, choice.tools or [])))
        return tool_choice(choice.mode if names else "none", names, parallel)
    return tool_choice("required", [_chosen_name(choice)], parallel=False)


def _chosen_name(choice: NamedChoice) -> str:
    return choice.type if choice.type in BUILTINS else flat_name(choice.namespace, choice.name)


def _is_compaction(body: ResponsesBody, header: str | None) -> bool:
    in_body = body.client_metadata or {}
    kinds = (_request_kind(header), _request_kind(in_body.get(CODEX_METADATA)))
    return "compaction" in (*kinds, in_body.get("request_kind"))


def _request_kind(metadata: object) -> str | None:
    if not isinstance(metadata, str):
        return None
    try:
        return msgspec.json.decode(metadata, type=_CodexMetadata).request_kind
    except (msgspec.DecodeError, RecursionError):
        return None
