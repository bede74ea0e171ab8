"""The one way from any protocol's messages and tools to a `Conversation`.

Sharing it is what lets a conversation keep its cache when it moves to another protocol.
"""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from strata.api.attachments import base64_in, in_one_spelling
from strata.api.fields import CommonFields
from strata.api.limits import (
    MAX_IMAGES,
    MAX_MESSAGES,
    MAX_TOOLS,
    check_arguments,
    check_count,
    check_schema,
)
from strata.api.turn_ids import turn_id_in
from strata.errors import InvalidRequestError
from strata.images.ids import MARK, digest_of, mark_of
from strata.request import Conversation, Message, Role, Tool, ToolCall

logger = logging.getLogger(__name__)

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user"}
_MEDIA = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "input_audio": "audio",
    "document": "file",
    "file": "file",
    "input_file": "file",
}
# llama-server puts nothing between an image and the text beside it.
_SPACED_MARK = re.compile(f"(?:\n\n)?({MARK.pattern})(?:\n\n)?")


class Part(Struct, kw_only=True, gc=False):
    """One block of a message's content."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None

    def image(self) -> str | None:
        """In base64. An address is never fetched."""
        url = self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url
        return base64_in(url) if isinstance(url, str) else None


Content = str | list[Part | str] | None


@dataclass(slots=True)
class AssistantTurn:
    source: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    # Signatures and item ids, whoever made them.
    marks: list[str | None] = field(default_factory=list)
    cites_reasoning: bool = False

    def add_reasoning(self, text: str, *marks: str | None) -> None:
        self.reasoning.append(text)
        self.marks += marks
        self.cites_reasoning |= any(map(turn_id_in, marks))

    def message(self) -> Message:
        turn_ids = dict.fromkeys(filter(None, map(turn_id_in, self.marks))) if self.marks else ()
        return Message(
            "assistant",
            "".join(self.texts),
            "".join(self.reasoning),
            tuple(self.calls),
            tuple(turn_ids),
            source=self.source,
            cites_reasoning=self.cites_reasoning,
        )


class ConversationBuilder:
    def __init__(self, sees_images: bool = False) -> None:
        self._sees_images = sees_images
        self.images: dict[str, str] = {}
        self._image_count = 0
        self.messages: list[Message] = []
        self.tools: dict[str, Tool] = {}
        self._revealed: set[str] = set()
        self._omitted: set[str] = set()
        self._dropped_tools: set[str] = set()

    def part_text(self, part: Part | str, *, may_be_image: bool = False) -> str:
        if isinstance(part, str):
            return part
        if part.text is not None:
            return part.text
        if part.refusal is not None:
            return part.refusal
        if part.type.endswith("text"):
            return ""
        kind = _MEDIA.get(part.type, "content")
        if kind == "image" and self._sees_images:
            if may_be_image and (data := part.image()):
                return self._mark(data)
            self._omitted.add("image that is only named, or is in an assistant turn")
            return "[image omitted: it must be base64, in a user message or a tool result]"
        self._omitted.add(kind)
        if self._sees_images:
            return f"[{kind} omitted: this model reads text and images only]"
        return f"[{kind} omitted: this model reads text only]"

    def text(self, content: str | Iterable[Part | str] | None, separator: str = "\n\n") -> str:
        if content is None or isinstance(content, str):
            return content or ""
        # Only an assistant's own parts are joined without a separator.
        texts = (self.part_text(part, may_be_image=bool(separator)) for part in content)
        text = separator.join(filter(None, texts))
        return _SPACED_MARK.sub(r"\1", text) if self.images else text

    def _mark(self, data: str) -> str:
        self._image_count += 1
        if self._image_count > MAX_IMAGES:
            raise InvalidRequestError(f"there are more images than the limit of {MAX_IMAGES}")
        data = in_one_spelling(data)
        digest = digest_of(data)
        self.images[digest] = data
        return mark_of(digest)

    def go_on_from(self, messages: Sequence[Message], images: Mapping[str, str]) -> None:
        """Stored messages, which a server with a projector may have stored."""
        if images and not self._sees_images:
            note = self.part_text(Part(type="image"))
            messages = [replace(m, text=MARK.sub(f"\n\n{note}\n\n", m.text)) for m in messages]
        else:
            self.images |= images
            self._image_count += len(images)
        self.messages += messages

    def add(self, role: str, text: str, source: str) -> None:
        """Add a system, developer or user message."""
        if role not in _ROLES:
            raise InvalidRequestError(f"{source} has the unknown role {role[:40]!r}", source)
        self.messages.append(Message(_ROLES[role], text, source=source))

    def add_result(self, call_id: str, text: str, source: str, is_error: bool = False) -> None:
        self.messages.append(
            Message("tool", text, call_id=call_id, is_error=is_error, source=source)
        )

    def add_tool(
        self,
        name: str | None,
        description: str | None,
        parameters: dict[str, Any] | None,
        strict: bool | None = None,
        deferred: bool = False,
    ) -> None:
        if not name:
            raise InvalidRequestError("a tool needs a name", "tools")
        schema = parameters or {"type": "object", "properties": {}}
        check_schema(schema, f"tools[{name[:100]}]")
        self.tools[name] = Tool(name, description or "", schema, bool(strict), deferred)
        if len(self.tools) > MAX_TOOLS:
            raise InvalidRequestError(
                f"there are more tools than the limit of {MAX_TOOLS}", "tools"
            )

    def reveal_tool(self, name: str) -> str:
        """A deferred tool's definition, for the place where the client first refers to it."""
        tool = self.tools.get(name)
        if tool is None or not tool.deferred or name in self._revealed:
            return f"Tool: {name}"
        self._revealed.add(name)
        definition = {"name": name, "description": tool.description, "parameters": tool.parameters}
        # Sorted, so that a client which shuffles the schema's keys does not edit the message.
        return f"Tool now available: {msgspec.json.encode(definition, order='sorted').decode()}"

    def drop_tool(self, kind: str) -> None:
        """Note a tool that the provider, not the client, would have had to run."""
        self._dropped_tools.add(kind[:40])

    def take_prefill(self) -> str:
        """Remove a final assistant message without calls: the reply goes on from its text."""
        if self.messages and self.messages[-1].role == "assistant" and not self.messages[-1].calls:
            return self.messages.pop().text
        return ""

    def conversation(
        self,
        fields: CommonFields,
        effort: Any,
        thinking: bool | None = None,
        prefill: str = "",
        *,
        thinks_unasked: bool = True,
    ) -> Conversation:
        check_arguments([call.arguments for message in self.messages for call in message.calls])
        if self._omitted:
            kinds = " and ".join(sorted(self._omitted))
            logger.warning("a note stands in for each %s, which the model cannot take", kinds)
        if self._dropped_tools:
            logger.warning("dropped hosted tools: %r", sorted(self._dropped_tools)[:10])
        if effort == "none":
            thinking, effort = False, None
        if fields.enable_thinking is not None:
            thinking = fields.enable_thinking
        is_implied = thinking is None and not thinks_unasked
        return Conversation(
            tuple(self.messages),
            tuple(self.tools.values()),
            thinking=False if is_implied else thinking,
            thinking_is_implied=is_implied,
            effort=None if effort is None else str(effort),
            template_options=fields.chat_template_kwargs or {},
            prefill=prefill,
            images=self.images,
        )


def check_messages(messages: Sequence[object], param: str) -> None:
    if not messages:
        raise InvalidRequestError(f"{param} must not be empty", param)
    check_count(messages, MAX_MESSAGES, "entries", param)


def json_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()
