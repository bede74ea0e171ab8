"""A reply's events as Messages stream events, and as a message."""

import asyncio
from typing import Literal

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from strata.api.archive import Archive
from strata.api.conversation import ConversationBuilder
from strata.api.failures import Failure
from strata.api.messages.request import Translation, assistant_message
from strata.api.messages.wire import Block, MessagesBody
from strata.api.turn_ids import signature
from strata.api.writer import Json, Writer
from strata.events import CallDelta, CallStart, Delta, Finished, ReasoningDelta, TextDelta
from strata.request import Conversation

Kind = Literal["thinking", "text", "tool_use"]

ID_PREFIX = "msg_"

# Each kind of block's delta type, and the field that holds its text.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"tool_calls": "tool_use", "stop_string": "stop_sequence"}


class MessagesWriter(Writer):
    """A block stays open until the next one starts, so that heartbeats have a place to go."""

    def __init__(self, body: MessagesBody, translation: Translation, archive: Archive) -> None:
        super().__init__(body, translation.request)
        self._body, self._new_turn, self._archive = body, translation.new_turn, archive
        self._content: list[Json] = []
        # The open block, if there is one, and its text so far.
        self._block: Json = {}
        self._parts: list[str] = []

    def begin(self) -> None:
        # Zeros, since Claude Code ignores a later correction to 0, as a full cache hit would need.
        ending = {"stop_reason": None, "stop_sequence": None}
        self._send("message_start", message=self._message() | ending | {"usage": _usage(0, 0, 0)})

    def heartbeat(self) -> None:
        idle_kind: Kind = "thinking" if self.opening.may_think else "text"
        self._append(self._block.get("type", idle_kind), "")

    def delta(self, delta: Delta) -> None:
        match delta:
            case ReasoningDelta() if self.hides_reasoning:
                self._ensure_open("thinking")
            case ReasoningDelta(text):
                self._append("thinking", text)
            case TextDelta(text):
                self._append("text", text)
            case CallStart(id=id, name=name):
                self._start("tool_use", id=id, name=name, input={})
            case CallDelta(arguments=arguments):
                self._append("tool_use", arguments)

    def finish(self, finished: Finished) -> Json:
        # Half a call has no JSON form, and clients run a call as soon as its block stops.
        if not self.call_is_open:
            self._stop()
        reason = _STOP_REASONS.get(finished.reason, "end_turn")
        ending = {"stop_reason": reason, "stop_sequence": finished.stop_string}
        if self.was_cut(finished):
            reason = "model_context_window_exceeded" if finished.fills_context else "max_tokens"
            ending = {"stop_reason": reason, "stop_sequence": None}
        report = finished.report
        usage = _usage(report.prompt_tokens, report.cached_tokens, len(finished.reply_ids))
        self._send("message_delta", delta=ending, usage=usage, strata=report)
        self._send("message_stop", strata=report)
        extras = {"usage": usage, "strata": report} | self.token_ids(finished)
        return self._message() | ending | extras

    def fail(self, failure: Failure) -> None:
        self.send(failure.for_anthropic(), "error")

    async def settle(self) -> None:
        if self._new_turn is None:
            return
        # Read back as a client would replay it, so that both ways give the same history.
        blocks = msgspec.json.decode(msgspec.json.encode(self._content), type=list[Block])
        said = assistant_message(ConversationBuilder(self._body), blocks, "thread")
        if isinstance(prompt := self.request.prompt, Conversation):
            reasoning = prompt.prefill_reasoning + said.reasoning
            said = replace(said, text=prompt.prefill + said.text, reasoning=reasoning)
        await asyncio.to_thread(
            self._archive.save, ID_PREFIX + self.turn_id, self._new_turn, [said]
        )

    def _append(self, kind: Kind, text: str) -> None:
        self._ensure_open(kind)
        self._parts.append(text)
        delta_type, name = _DELTAS[kind]
        self._send_block("delta", delta={"type": delta_type, name: text})

    def _ensure_open(self, kind: Kind) -> None:
        if self._block.get("type") != kind:
            blanks = {"thinking": "", "signature": ""} if kind == "thinking" else {"text": ""}
            self._start(kind, **blanks)

    def _start(self, kind: Kind, **fields: object) -> None:
        self._stop()
        self._block = {"type": kind, **fields}
        self._send_block("start", content_block=self._block)

    def _stop(self) -> None:
        if not (block := self._block):
            return
        kind, text = block["type"], "".join(self._parts)
        block |= {"input": Raw(text or "{}")} if kind == "tool_use" else {kind: text}
        if kind == "thinking":
            signed = {"signature": signature(self.turn_id)}
            block |= signed
            self._send_block("delta", delta={"type": "signature_delta", **signed})
        self._send_block("stop")
        self._content.append(block)
        self._block, self._parts = {}, []

    def _message(self) -> Json:
        return {
            "id": ID_PREFIX + self.turn_id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": self._content,
        }

    def _send_block(self, step: str, **fields: object) -> None:
        self._send(f"content_block_{step}", index=len(self._content), **fields)

    def _send(self, kind: str, **fields: object) -> None:
        self.send({"type": kind, **fields}, kind)


def _usage(prompt_tokens: int, cached_tokens: int, reply_tokens: int) -> Json:
    """Anthropic's three input counts add up to the prompt."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached_tokens,
        "output_tokens": reply_tokens,
    }
