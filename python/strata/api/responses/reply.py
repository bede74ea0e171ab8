"""A reply's events as Responses stream events, and as a response."""

import asyncio
import time

import msgspec

from strata.api.archive import Archive
from strata.api.conversation import ConversationBuilder
from strata.api.failures import Failure
from strata.api.responses.items import (
    CompactionItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
    Steps,
    SummarisedReasoningItem,
    call_item,
)
from strata.api.responses.request import Translation, add_items
from strata.api.responses.stored import ID_PREFIX
from strata.api.responses.tools import Declared, DeclaredTools
from strata.api.responses.wire import Item, ResponsesBody
from strata.api.writer import Json, Writer
from strata.errors import InvalidRequestError, StrataError
from strata.events import CallDelta, CallEnd, CallStart, Delta, Finished, ReasoningDelta, TextDelta


class ResponsesWriter(Writer):
    def __init__(self, body: ResponsesBody, translation: Translation, archive: Archive) -> None:
        super().__init__(body, translation.request)
        self._body, self._translation, self._archive = body, translation, archive
        options = body.reasoning_options
        summarised = (options.summary or options.generate_summary) not in (None, "none")
        self._reasoning_item = SummarisedReasoningItem if summarised else ReasoningItem
        self._echo = _echo(body) | {"store": translation.new_turn is not None}
        self._output: list[Json] = []
        self._open: OutputItem | None = None
        self._sequence_number = 0

    def begin(self) -> None:
        self._send("created", response=self._response("in_progress"))
        self.heartbeat()

    def heartbeat(self) -> None:
        self._send("in_progress", response=self._response("in_progress"))

    def delta(self, delta: Delta) -> None:
        match delta:
            case ReasoningDelta() if self.hides_reasoning:
                self._ensure_open(self._reasoning_item)
            case ReasoningDelta(text):
                self._append(self._ensure_open(self._reasoning_item), text)
            case TextDelta(text):
                self._append(self._ensure_open(MessageItem), text)
            case CallStart(id=id, name=name):
                self._close("completed")
                tool = self._translation.declared.get(name) or Declared(name)
                self._start(call_item(self.turn_id, len(self._output), id, tool))
            case CallDelta(arguments=arguments) if self._open:
                self._append(self._open, arguments)
            case CallEnd():
                self._close("completed")

    def finish(self, finished: Finished) -> Json:
        is_cut = self.was_cut(finished) and not self._body.only_prewarms
        status = "incomplete" if is_cut else "completed"
        self._close(status)
        response = self._response(status) | {"usage": _usage(finished), "strata": finished.report}
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        self._send(status, response=response, strata=finished.report)
        return response | self.token_ids(finished)

    def fail(self, failure: Failure) -> None:
        # Codex shows the message of this event, but not that of a bare `error`.
        code = "server_error" if failure.status >= 500 else failure.code or "invalid_prompt"
        error = {"code": code, "message": failure.openai_message or failure.message}
        self._send("failed", response=self._response("failed") | {"error": error})

    def resume(self, first_frames: bytes, last_frames: bytes) -> None:
        super().resume(first_frames, last_frames)
        response = _events_in(first_frames)[0]["response"]
        self.turn_id = response["id"].removeprefix(ID_PREFIX)
        self.opening.created = response["created_at"]
        self._sequence_number = _events_in(last_frames)[-1]["sequence_number"] + 1

    async def settle(self) -> None:
        if (new_turn := self._translation.new_turn) is None:
            return
        # Read back as a client would replay it, so that both ways give the same history.
        whole = self._output[:-1] if self.call_is_open else self._output
        said = ConversationBuilder(self._body)
        add_items(said, DeclaredTools(said.tools), msgspec.convert(whole, list[Item]))
        id, body = ID_PREFIX + self.turn_id, msgspec.json.encode(self.result)
        await asyncio.to_thread(self._archive.save, id, new_turn, said.messages, body)

    def _ensure_open(self, kind: type[OutputItem]) -> OutputItem:
        if isinstance(self._open, kind):
            return self._open
        self._close("completed")
        return self._start(kind(self.turn_id, len(self._output)))

    def _start(self, item: OutputItem) -> OutputItem:
        self._open = item
        self._send("output_item.added", output_index=item.index, item=item.wire())
        self._send_steps(item, item.opened())
        return item

    def _append(self, item: OutputItem, text: str) -> None:
        item.parts.append(text)
        self._send_steps(item, item.grown(text))

    def _close(self, status: str) -> None:
        if (item := self._open) is None:
            return
        item.status, self._open = status, None
        self._output.append(item.wire())
        # Codex runs any call that is `done`, whatever its status, so half a call never is.
        if status == "completed" or not self.call_is_open:
            self._send_steps(item, item.closed())
            self._send("output_item.done", output_index=item.index, item=self._output[-1])

    def _response(self, status: str) -> Json:
        return {
            "id": ID_PREFIX + self.turn_id,
            "object": "response",
            "model": self.model,
            "created_at": self.opening.created,
            **self._echo,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "status": status,
            "output": [] if status == "in_progress" else self._output,
        }

    def _send_steps(self, item: OutputItem, steps: Steps) -> None:
        for kind, fields in steps:
            self._send(kind, item_id=item.id, output_index=item.index, **fields)

    def _send(self, kind: str, **fields: object) -> None:
        kind = f"response.{kind}"
        self.send({"type": kind, "sequence_number": self._sequence_number, **fields}, kind)
        self._sequence_number += 1


class CompactionWriter(ResponsesWriter):
    """The reply's text as the response's one item, if it is a whole summary."""

    def delta(self, delta: Delta) -> None:
        pass

    def finish(self, finished: Finished) -> Json:
        if self.was_cut(finished):
            message = "the summary was cut off by max_output_tokens or by the end of the context"
            raise InvalidRequestError(message)
        summary = CompactionItem(self.turn_id, 0)
        summary.parts = self.texts
        if not summary.text.strip():
            raise StrataError("the model wrote no summary; try again")
        self._start(summary)
        return super().finish(finished)


class CompactedWriter(CompactionWriter):
    """For the route of its own, whose output is the whole of the next request's history."""

    def finish(self, finished: Finished) -> Json:
        response = super().finish(finished)
        return {key: response[key] for key in ("id", "created_at", "usage", "strata")} | {
            "object": "response.compaction",
            "output": [*self._translation.retained, *response["output"]],
        }


def _events_in(frames: bytes) -> list[Json]:
    lines = (line for line in frames.split(b"\n") if line.startswith(b"data: "))
    return [msgspec.json.decode(line.removeprefix(b"data: ")) for line in lines]


def _echo(body: ResponsesBody) -> Json:
    options = body.reasoning_options
    reasoning = {"effort": options.effort, "summary": options.summary}
    return {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "tools": body.tools or [],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "max_output_tokens": body.max_output_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "reasoning": reasoning if body.reasoning else None,
        "text": body.text or {"format": {"type": "text"}},
        "metadata": body.metadata or {},
    }


def _usage(finished: Finished) -> Json:
    report, reply_tokens = finished.report, len(finished.reply_ids)
    return {
        "input_tokens": report.prompt_tokens,
        "input_tokens_details": {"cached_tokens": report.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": reply_tokens,
        "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
        "total_tokens": report.prompt_tokens + reply_tokens,
    }
