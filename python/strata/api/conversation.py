"""The one way from any protocol's messages and tools to a `Conversation`.

Sharing it is what lets a conversation keep its cache when it moves to another protocol.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from strata.api.archive import StoredChain
from strata.api.fields import CommonFields
from strata.api.limits import MAX_MESSAGES, check_arguments, check_count
from strata.api.parts import PartReader
from strata.api.toolset import ToolSet
from strata.api.turn_ids import turn_id_in
from strata.errors import InvalidRequestError
from strata.images.ids import MARK
from strata.request import Conversation, Message, Role, ToolCall

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user"}


@dataclass(slots=True)
class AssistantTurn:
    source: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    turn_ids: list[str] = field(default_factory=list)
    cites_reasoning: bool = False
    is_summarised: bool = False

    def add_reasoning(self, text: str, *marks: str | None) -> None:
        self.reasoning.append(text)
        for mark in marks:
            self.cites_reasoning |= self.add_mark(mark)

    def add_mark(self, mark: str | None) -> bool:
        """Take a signature or an item's id, and say whether this server made it."""
        if turn_id := turn_id_in(mark):
            self.turn_ids.append(turn_id)
        return bool(turn_id)

    def message(self) -> Message:
        return Message(
            "assistant",
            "".join(self.texts),
            "".join(self.reasoning),
            tuple(self.calls),
            tuple(dict.fromkeys(self.turn_ids)),
            source=self.source,
            cites_reasoning=self.cites_reasoning,
            is_summarised=self.is_summarised,
        )


class ConversationBuilder:
    def __init__(self, fields: CommonFields, sees_images: bool = False) -> None:
        self._fields, self.omissions = fields, fields.omissions
        self.messages: list[Message] = []
        self.parts = PartReader(self.omissions, sees_images)
        self.tools = ToolSet(self.omissions)
        self._prefill = Message("assistant")

    def go_on_from(self, earlier: StoredChain) -> None:
        """Stored messages, which a server with a projector may have stored."""
        if earlier.images and not self.parts.sees_images:
            note = f"\n\n{self.parts.note('image', 'image')}\n\n"
            self.messages += (replace(m, text=MARK.sub(note, m.text)) for m in earlier.messages)
        else:
            self.parts.images |= earlier.images
            self.parts.image_count += len(earlier.images)
            self.messages += earlier.messages

    def add(self, role: str, text: str, source: str) -> None:
        """Add a system, developer or user message."""
        if role not in _ROLES:
            raise InvalidRequestError(f"{source} has the unknown role {role[:40]!r}", source)
        self.messages.append(Message(_ROLES[role], text, source=source))

    def add_result(self, call_id: str, text: str, source: str, is_error: bool = False) -> None:
        self.messages.append(
            Message("tool", text, call_id=call_id, is_error=is_error, source=source)
        )

    def take_prefill(self) -> None:
        """Remove a final assistant message without calls: the reply goes on from it."""
        if self.messages and self.messages[-1].role == "assistant" and not self.messages[-1].calls:
            self._prefill = self.messages.pop()

    def conversation(self, effort: Any = None, *, thinks_unasked: bool = True) -> Conversation:
        """`effort` is from a place of the protocol's own."""
        check_arguments([call.arguments for message in self.messages for call in message.calls])
        fields = self._fields
        thinking, level = fields.switch_and_effort(effort)
        is_implied = False
        if thinking is None and not thinks_unasked:
            # A budget asks for thinking too.
            thinking = bool(fields.budget_tokens)
            is_implied = not thinking
        return Conversation(
            tuple(self.messages),
            tuple(self.tools.by_name.values()),
            thinking=thinking,
            thinking_is_implied=is_implied,
            effort=level,
            template_options=fields.chat_template_kwargs or {},
            prefill=self._prefill.text,
            prefill_reasoning=self._prefill.reasoning,
            images=self.parts.images,
        )


def check_messages(messages: Sequence[object], param: str) -> None:
    if not messages:
        raise InvalidRequestError(f"{param} must not be empty", param)
    check_count(messages, MAX_MESSAGES, "entries", param)


def tool_call(id: str | None, name: str, arguments: Any) -> ToolCall:
    """The arguments are JSON text, or the object itself."""
    text = arguments if isinstance(arguments, str) else json_text(arguments or {})
    return ToolCall(id or "", name, text)


def json_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()
