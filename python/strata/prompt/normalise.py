"""Remove what varies between clients and requests without changing what was said."""

import re
from collections.abc import Iterable
from itertools import groupby

from msgspec.structs import replace

from strata.errors import InvalidRequestError
from strata.request import Message, ToolCall

# Claude Code puts this first, with a value that changes from request to request.
_BILLING_LINE = re.compile(r"\s*x-anthropic-billing-header:[^\n]*\n*")


def normalise(messages: Iterable[Message]) -> list[Message]:
    """At most one leading system message, whole assistant turns, and results in call order."""
    normal: list[Message] = []
    turn = Message("assistant")
    # Results without an id cannot be told from late ones.
    call_ids = {""}
    for is_turn, group in groupby(messages, lambda message: message.role == "assistant"):
        run = list(group)
        if is_turn:
            turn = run[0] if len(run) == 1 else _one_turn(run)
            normal.append(_with_distinct_ids(turn))
            call_ids.update(call.id for call in turn.calls)
        else:
            normal += _results_first(run if normal else _one_system_text(run), turn, call_ids)
    return normal


def _one_system_text(run: list[Message]) -> list[Message]:
    count = next((i for i, message in enumerate(run) if message.role != "system"), len(run))
    texts = (
        message.text[found.end() :]
        if (found := _BILLING_LINE.match(message.text))
        else message.text
        for message in run[:count]
    )
    text = "\n\n".join(filter(None, texts))
    return [replace(run[0], text=text), *run[count:]] if text else run[count:]


def _one_turn(parts: list[Message]) -> Message:
    return replace(
        parts[0],
        text="".join(part.text for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        calls=tuple(call for part in parts for call in part.calls),
        turn_ids=tuple(turn_id for part in parts for turn_id in part.turn_ids),
        cites_reasoning=any(part.cites_reasoning for part in parts),
        is_summarised=any(part.is_summarised for part in parts),
    )


def _with_distinct_ids(turn: Message) -> Message:
    if len({call.id for call in turn.calls} - {""}) == len(turn.calls):
        return turn
    calls = tuple(replace(call, id=f"call_{index}") for index, call in enumerate(turn.calls))
    return replace(turn, calls=calls)


def _results_first(run: list[Message], turn: Message, call_ids: set[str]) -> list[Message]:
    """The results of `turn`'s calls in call order, then the other messages as they came."""
    if len(run) == len(turn.calls) == 1 and _plainly_answers(run[0], turn.calls[0]):
        return run
    waiting: dict[str, list[int]] = {}
    for index, call in enumerate(turn.calls):
        waiting.setdefault(call.id, []).append(index)
    shown_ids = [call.id for call in _with_distinct_ids(turn).calls]
    results: dict[int, Message] = {}
    others: list[Message] = []
    for message in run:
        if message.role != "tool":
            others.append(message)
            continue
        if message.is_error:
            message = replace(message, text=f"Error: {message.text}")
        # Some clients send results without ids, in call order.
        places = waiting.get(message.call_id) if message.call_id else _first_open(waiting)
        if places:
            index = places.pop(0)
            results[index] = replace(message, call_id=shown_ids[index])
        elif message.call_id in call_ids:
            # Templates have no place for a late or repeated result.
            others.append(Message("user", f"Tool result:\n{message.text}", source=message.source))
        else:
            raise InvalidRequestError(
                f"the tool result for {message.call_id!r} has no call in this request; "
                "send the full history, including the assistant turn that made the call",
                message.source or None,
            )
    if not results:
        return others
    # Most templates show no ids, so only its place says which call a result answers.
    missing = (
        Message("tool", _no_result(number, len(shown_ids)), call_id=id, source=turn.source)
        for number, id in enumerate(shown_ids, 1)
    )
    return [*(results.get(index, stand_in) for index, stand_in in enumerate(missing)), *others]


def _no_result(number: int, count: int) -> str:
    """Without the numbers, SmolLM3 takes the next result for this call's."""
    text = f"Error: call {number} of {count} gave no result."
    return text if number == count else f"{text} The next result answers call {number + 1}."


def _plainly_answers(message: Message, call: ToolCall) -> bool:
    return message.role == "tool" and not message.is_error and message.call_id == call.id != ""


def _first_open(waiting: dict[str, list[int]]) -> list[int] | None:
    return next(filter(None, waiting.values()), None)
