"""One round of a tool loop, on the path that a client's requests take."""

import asyncio
import logging
from contextlib import closing
from dataclasses import replace

from strata.cli.doctor.output import show
from strata.errors import ContextOverflowError
from strata.events import CallDelta, CallStart, Event, Finished, TextDelta
from strata.monitor import Monitor
from strata.monitor.lines import quoted
from strata.request import Conversation, Message, Request, Sampling, Tool, ToolCall, ToolChoice
from strata.service import Service
from strata.settings import Settings

_TOOL = Tool(
    "write_file",
    "Write a text file.",
    {
        "type": "object",
        "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
        "required": ["path", "content"],
    },
)
_TASK = Message("user", 'Call write_file with the path "notes.txt" and the content "hello".')
# For a model whose thinking cannot be turned off.
_THINKING_TOKENS = 128
_REPLY_TOKENS = 384


def try_tool_call(placed: Settings) -> str:
    """Gives what the model did, in words for the verdict."""
    # The placement and any warning have been shown.
    logging.disable(logging.NOTSET if placed.verbose else logging.WARNING)
    try:
        settings = replace(placed, fit=False, cache_disk_mib=0, read_ahead=False)
        if placed.spec_draft_model is None:
            # Or a head that fitting left out would be found again.
            settings = replace(settings, spec_type="none")
        with closing(Service(settings, Monitor())) as service:
            return asyncio.run(_tool_round(service))
    except ContextOverflowError as error:
        show("tool call", f"not tried: {error}")
        return "but the context is too small to try a tool call"
    finally:
        logging.disable(logging.NOTSET)


async def _tool_round(service: Service) -> str:
    events, finished = await _ask(service, (_TASK,), _REPLY_TOKENS)
    text = "".join(event.text for event in events if isinstance(event, TextDelta))
    if finished.reason != "tool_calls":
        broken = "".join(f", broken call: {call.kind}" for call in finished.report.broken_calls)
        show("tool call", f"none (stop: {finished.reason}{broken}); the reply was {quoted(text)}")
        return "but the model did not call a tool when asked, so it may not suit an agent"

    start = next(event for event in events if isinstance(event, CallStart))
    arguments = "".join(event.arguments for event in events if isinstance(event, CallDelta))
    repairs = "".join(f", repaired: {repair.kind}" for repair in finished.report.repairs)
    show("tool call", f"ok: {start.name} {arguments}{repairs}")

    turn = Message("assistant", text, calls=(ToolCall(start.id, start.name, arguments),))
    result = Message("tool", "Done.", call_id=start.id)
    _, finished = await _ask(service, (_TASK, turn, result), 1)
    report = finished.report
    show("next round", f"{report.cached_tokens} of {report.prompt_tokens} tokens reused")
    return "and the model calls tools"


async def _ask(
    service: Service, messages: tuple[Message, ...], max_tokens: int
) -> tuple[list[Event], Finished]:
    request = Request(
        Conversation(messages, (_TOOL,), thinking=False),
        sampling=Sampling(temperature=0),
        max_tokens=max_tokens,
        tool_choice=ToolChoice(parallel=False),
        reasoning_budget_tokens=_THINKING_TOKENS,
    )
    reply = await service.start(request)
    events = await reply.next_events()
    while not isinstance(events[-1], Finished):
        events += await reply.next_events()
    return events, events[-1]
