"""Compaction: how a summary is asked for, and how a `compaction` item holds it.

The item carries the summary's own text. So it needs no record, suits any model, and can show a
client nothing but what that client sent.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from strata.api.parts import Part
from strata.api.responses.wire import TRIGGER, Item
from strata.errors import InvalidRequestError
from strata.images.ids import MARK
from strata.request import Conversation, Message, Request, ToolChoice

# Clients store these items, so this start must always be understood.
_FORMAT = "strata-summary-1:"
_ASKING = (
    "Stop here and write a summary of this conversation. The work will go on from that summary, "
    "without your replies and the tools' results. Say what the user asked for, what has been done "
    "and found, which files were read or changed, and what is left to do. Keep names, paths, "
    "numbers and errors exact, and keep what still matters from any earlier summary. "
    "Call no tool, and write only the summary. This message is not the user's: leave it out."
)
_HEADING = "The conversation so far has been replaced by this summary. Go on from it.\n\n"


def without_trigger(items: list[Item]) -> list[Item]:
    if any(item.type == TRIGGER for item in items[:-1]):
        raise InvalidRequestError(f"{TRIGGER} must be the last item of input", "input")
    return [item for item in items if item.type != TRIGGER]


def for_summary(request: Request, conversation: Conversation) -> Request:
    """It goes on from the cached turns, and is a one-off, since nothing will go on from it."""
    # After an answer, a user message would have many templates write the history anew.
    is_answered = conversation.messages[-1].role == "assistant"
    asking = Message("system" if is_answered else "user", _ASKING, source=TRIGGER)
    return replace(
        request,
        prompt=replace(conversation, messages=(*conversation.messages, asking)),
        tool_choice=ToolChoice("none"),
        stop=(),
        output=None,
        grammar=None,
        save_state=False,
    )


def packed(summary: str) -> str:
    return _FORMAT + summary


def summary_in(item: Item, source: str) -> str:
    """As the model is shown it."""
    content = item.encrypted_content or ""
    if not content.startswith(_FORMAT):
        raise InvalidRequestError(
            f"{source} is a compaction that Strata did not make, and cannot read; "
            "send the history that it replaced, or start a new conversation",
            f"{source}.encrypted_content",
        )
    return _HEADING + content.removeprefix(_FORMAT)


def retained(messages: Iterable[Message]) -> list[Message]:
    """What stays beside a new summary: the client's own words, without images or old summaries."""
    said = (message for message in messages if message.role in ("system", "user"))
    return [
        replace(message, text=MARK.sub("[image]", message.text))
        for message in said
        if not message.text.startswith(_HEADING)
    ]


def as_item(message: Message) -> Item:
    role = "developer" if message.role == "system" else message.role
    return Item("message", role=role, content=[Part(type="input_text", text=message.text)])
