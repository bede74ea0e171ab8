"""A reply's events as chat chunks, and as a chat completion."""

from dataclasses import dataclass, field

from strata.api.choices import ChoiceFields, ChoiceWriter, finite_logprob, token_text
from strata.api.writer import Json
from strata.events import (
    CallDelta,
    CallStart,
    Delta,
    Finished,
    Logprob,
    ReasoningDelta,
    TextDelta,
    TokenLogprobs,
)


@dataclass
class _Call:
    start: CallStart
    arguments: list[str] = field(default_factory=list)

    def wire(self) -> Json:
        function = {"name": self.start.name, "arguments": "".join(self.arguments)}
        return {"id": self.start.id, "type": "function", "function": function}


class ChatWriter(ChoiceWriter):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    reply_object = "chat.completion"

    def __init__(self, fields: ChoiceFields, turn_id: str, served_model: str) -> None:
        super().__init__(fields, turn_id, served_model)
        self._reasoning: list[str] = []
        self._texts: list[str] = []
        self._calls: list[_Call] = []
        self._logprobs: list[Json] = []

    def begin(self) -> None:
        self._send_delta(role="assistant", content=None)

    def delta(self, delta: Delta) -> None:
        match delta:
            case ReasoningDelta(text):
                self._reasoning.append(text)
                self._send_delta(reasoning_content=text)
            case TextDelta(text):
                self._texts.append(text)
                self._send_delta(content=text)
            case CallStart(index):
                self._calls.append(_Call(delta))
                self._send_delta(tool_calls=[{"index": index, **self._calls[-1].wire()}])
            case CallDelta(index, arguments):
                self._calls[-1].arguments.append(arguments)
                self._send_delta(
                    tool_calls=[{"index": index, "function": {"arguments": arguments}}]
                )

    def logprobs(self, token: TokenLogprobs) -> None:
        entry = _entry(token.chosen) | {"top_logprobs": [_entry(other) for other in token.top]}
        self._logprobs.append(entry)
        self.send_choice({"delta": {}, "logprobs": {"content": [entry], "refusal": None}})

    def finish(self, finished: Finished) -> Json:
        # Clients take null content for the sign of a call, so an empty answer is a string.
        if not self._texts and not self._calls:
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
        if self._calls:
            message["tool_calls"] = [call.wire() for call in self._calls]
        logprobs = {"content": self._logprobs, "refusal": None} if self._logprobs else None
        return {"message": message, "logprobs": logprobs}

    def _send_delta(self, **delta: object) -> None:
        self.send_choice({"delta": delta})


def _entry(token: Logprob) -> Json:
    return {
        "id": token.token,
        "token": token_text(token),
        "bytes": list(token.piece),
        "logprob": finite_logprob(token),
    }
