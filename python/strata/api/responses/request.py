"""A Responses body as a `Request`."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from strata.api.archive import Archive, NewTurn, StoredChain
from strata.api.constraints import PLAIN_TEXT, tool_choice
from strata.api.conversation import AssistantTurn, ConversationBuilder, check_messages
from strata.api.limits import MAX_MESSAGES, check_count
from strata.api.responses import compaction, stored
from strata.api.responses.builtin import BUILTINS, CALL_KINDS, RESULT_KINDS
from strata.api.responses.tools import Declared, DeclaredTools, flat_name, past_call, result_text
from strata.api.responses.wire import (
    CODEX_METADATA,
    Item,
    NamedChoice,
    ResponsesBody,
    ToolUpdate,
    WireTool,
)
from strata.api.turn_ids import turn_id_in
from strata.request import Request, Scope, ToolChoice

_CALLS = ("function_call", "custom_tool_call", *CALL_KINDS)
_RESULTS = ("function_call_output", "custom_tool_call_output", *RESULT_KINDS)


class Setup(Struct, frozen=True, omit_defaults=True):
    """What a stored response keeps beside its messages."""

    instructions: str | None = None
    tools: list[WireTool] = []
    # Those that input items brought: before the first turn, and later.
    early_tools: list[WireTool] = []
    late_tools: list[WireTool] = []
    # Its `configuration_update` items, in order.
    updates: list[Item] = []

    def as_items(self) -> list[Item]:
        """As much of it as input items brought."""
        tools = self.early_tools + self.late_tools
        added = [Item("additional_tools", role="developer", tools=tools)] if tools else []
        return added + self.updates


class Translation(Struct, frozen=True):
    request: Request
    declared: dict[str, Declared]
    # None unless the response is to be stored.
    new_turn: NewTurn | None
    # Where the reply is a summary: what stays of the history beside it.
    retained: list[Item] = []


class _CodexMetadata(Struct):
    request_kind: str | None = None


def translate(
    body: ResponsesBody,
    owner: str,
    archive: Archive,
    codex_header: str | None = None,
    sees_images: bool = False,
) -> Translation:
    items = body.items()
    check_count(items, MAX_MESSAGES, "entries", "input")
    scope = Scope(owner, body.cache_salt or "")
    items = stored.resolved(archive, scope, compaction.without_trigger(items))
    earlier = stored.previous(archive, scope, body.previous_response_id)
    kept = msgspec.json.decode(earlier.setup, type=Setup)
    setup = _setup(body, items, earlier, kept)

    builder = ConversationBuilder(body, sees_images)
    tools = DeclaredTools(builder.tools)
    tools.declare(setup.tools + setup.early_tools)
    tools.declare_late(setup.late_tools)
    for update in kept.updates:
        if isinstance(update.tools, ToolUpdate):
            tools.update(update.tools)
    if setup.instructions:
        builder.add("system", setup.instructions, "instructions")
    first_said = len(builder.messages)
    builder.go_on_from(earlier)
    first_new = len(builder.messages)
    add_items(builder, tools, items)
    check_messages(builder.messages, "input")

    effort, text = None, body.text
    for update in setup.updates:
        effort = (update.reasoning and update.reasoning.effort) or effort
        text = update.text or text
    conversation = builder.conversation(effort)
    choice = builder.tools.narrowed(_tool_choice(body))
    if not tools.declared and (body.asks_for_summary or _is_compaction(body, codex_header)):
        conversation, choice = replace(conversation, inherits_tools=True), ToolChoice("none")
    output = ((text and text.format) or PLAIN_TEXT).output("text.format")
    limit = 0 if body.only_prewarms else body.max_output_tokens
    request = replace(
        body.request(conversation, owner, "responses", limit, output=output), tool_choice=choice
    )
    new_turn = NewTurn(scope, earlier, setup, builder.messages[first_new:], builder.parts.images)
    is_stored = body.store is not False and request.save_state
    if not body.asks_for_summary:
        return Translation(request, tools.declared, new_turn if is_stored else None)

    said = compaction.retained(builder.messages[first_said:])
    new_turn = NewTurn(scope, StoredChain(), setup, said, {})
    retained = [*map(compaction.as_item, said), *setup.as_items()]
    request = compaction.for_summary(request, conversation)
    return Translation(request, tools.declared, new_turn if is_stored else None, retained)


def add_items(builder: ConversationBuilder, tools: DeclaredTools, items: list[Item]) -> None:
    """Neighbouring reasoning, text and calls are one assistant message, as on other protocols."""
    turn: AssistantTurn | None = None
    for index, item in enumerate(items):
        source = f"input[{index}]"
        if _is_assistants(item):
            turn = turn or AssistantTurn(source)
            _extend(builder, turn, item)
            continue
        if turn:
            builder.messages.append(turn.message())
            turn = None
        _add_input(builder, tools, item, source)
    if turn:
        builder.messages.append(turn.message())


def _add_input(builder: ConversationBuilder, tools: DeclaredTools, item: Item, source: str) -> None:
    kind = item.kind
    if kind == "message":
        builder.add(item.role or "user", builder.parts.text(item.content), source)
    elif kind in _RESULTS:
        builder.omissions.add_field("input.max_output_length", item.max_output_length)
        call_id = item.call_id or (kind == "local_shell_call_output" and item.id)
        builder.add_result(call_id or "", result_text(builder, tools, item), source)
    elif kind == "compaction":
        builder.add("user", compaction.summary_in(item, source), source)
    elif kind == "agent_message":
        head = f"[message from {item.author or 'an agent'} to {item.recipient or 'you'}]"
        builder.add("user", f"{head}\n{builder.parts.text(item.content)}", source)
    elif isinstance(item.tools, ToolUpdate):
        if words := tools.update(item.tools):
            builder.add("system", words, source)
    # Before the first turn, they are listed with the request's own.
    elif item.tools and any(message.role == "assistant" for message in builder.messages):
        builder.add("system", tools.reveal(item.tools), source)


def _is_assistants(item: Item) -> bool:
    kind = item.kind
    return kind == "reasoning" or kind in _CALLS or (kind == "message" and item.role == "assistant")


def _extend(builder: ConversationBuilder, turn: AssistantTurn, item: Item) -> None:
    if item.kind == "reasoning":
        text = builder.parts.assistant_text(item.content or item.summary)
        turn.add_reasoning(text, item.id, item.encrypted_content)
        turn.is_summarised |= not item.content
        if item.encrypted_content and not turn_id_in(item.encrypted_content):
            builder.omissions.add("reasoning", "encrypted_content", "another server encrypted it")
        return
    turn.add_mark(item.id)
    if item.kind == "message":
        turn.texts.append(builder.parts.assistant_text(item.content))
    else:
        turn.calls.append(past_call(item))


def _setup(body: ResponsesBody, items: list[Item], earlier: StoredChain, kept: Setup) -> Setup:
    """Each request states its own, except that bare results go on under those of their calls."""
    is_bare = all(item.kind in (*_RESULTS, "configuration_update") for item in items)
    inherited = kept if is_bare else Setup()
    early, late, updates = [*kept.early_tools], [*kept.late_tools], [*kept.updates]
    is_late = bool(earlier.messages)
    for item in items:
        is_late = is_late or _is_assistants(item)
        if isinstance(item.tools, list):
            (late if is_late else early).extend(item.tools)
        if item.type == "configuration_update":
            updates.append(item)
    return Setup(
        inherited.instructions if body.instructions is None else body.instructions,
        inherited.tools if body.tools is None else body.tools,
        early,
        late,
        updates,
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
