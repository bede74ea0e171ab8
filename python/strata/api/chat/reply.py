"""A reply's events as chat chunks, and as a chat completion."""

from dataclasses import dataclass, field

from strata.api.chat.request import ChatBody
from strata.api.choices import ChoiceWriter, finite_logprob, token_text
from strata.api.writer import Json
from strata.events import (
    CallDelta,
    CallStart,
    Delta,
    Finished,
    Logprob,
    ReasoningDelta,
    TextDelta,
)
from strata.service import EventStream


@dataclass
class _Call:
    start: CallStart
    arguments: list[str] = field(default_factory=list)

    def function(self) -> Json:
        return {"name": self.start.name, "arguments": "".join(self.arguments)}

    def wire(self) -> Json:
        return {"id": self.start.id, "type": "function", "function": self.function()}


class ChatWriter(ChoiceWriter):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    reply_object = "chat.completion"

    def __init__(self, body: ChatBody, reply: EventStream) -> None:
        super().__init__(body, reply)
        self._reasoning: list[str] = []
        self._texts: list[str] = []
        self._calls: list[_Call] = []
        self._is_older = body.wants_function_call
        if self._is_older:
            self.calls_reason = "function_call"

    def begin(self) -> None:
        self._send_delta("", role="assistant", content=None)

    def delta(self, delta: Delta) -> None:
        match delta:
            case ReasoningDelta(text):
                self._reasoning.append(text)
                self._send_delta(text, reasoning_content=text)
            case TextDelta(text):
                self._texts.append(text)
                self._send_delta(text, content=text)
            case CallStart(index):
                self._calls.append(_Call(delta))
                self._send_call("", index, self._calls[-1].wire())
            case CallDelta(index, arguments):
                self._calls[-1].arguments.append(arguments)
                self._send_call(arguments, index, {"function": {"arguments": arguments}})

    def finish(self, finished: Finished) -> Json:
        # Clients take null content for the sign of a call, so an empty answer is a string.
        if not (self._texts or self._calls or finished.report.broken_calls):
            self.delta(TextDelta(""))
        return super().finish(finished)

    def empty_choice(self) -> Json:
        return {"delta": {}}

    def whole_choice(self) -> Json:
        message: Json = {"role": "assistant", "content": None}
        if self._texts:
            message["content"] = "".join(self._texts)
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._calls and self._is_older:
            message["function_call"] = self._calls[0].function()
        elif self._calls:
            message["tool_calls"] = [call.wire() for call in self._calls]
        return {"message": message}

    def logprobs_of(self, start: int, stop: int) -> Json:
        entries = [
            _entry(token.chosen) | {"top_logprobs": [_entry(other) for other in token.top]}
            for token in self.all_logprobs[start:stop]
        ]
        return {"content": entries, "refusal": None}

    def _send_call(self, text: str, index: int, call: Json) -> None:
        if self._is_older:
            self._send_delta(text, function_call=call["function"])
        else:
            self._send_delta(text, tool_calls=[{"index": index, **call}])

    def _send_delta(self, text: str, **delta: object) -> None:
        self.send_piece({"delta": delta}, text)


def _entry(token: Logprob) -> Json:
    return {
        "id": token.token,
        "token": token_text(token),
        "bytes": list(token.piece),
        "logprob": finite_logprob(token),
    }
