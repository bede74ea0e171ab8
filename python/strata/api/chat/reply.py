"""A reply's events as chat chunks, and as a chat completion."""

from strata.api.chat.request import ChatBody
from strata.api.choices import ChoiceWriter, token_text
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
from strata.request import Request

_LOGPROB_LISTS = {"text": "content", "reasoning": "reasoning_content", "other": "other"}


class ChatWriter(ChoiceWriter):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    reply_object = "chat.completion"

    def __init__(self, body: ChatBody, request: Request) -> None:
        super().__init__(body, request)
        self._reasoning: list[str] = []
        self._calls: list[Json] = []
        self._is_older = body.wants_function_call
        if self._is_older:
            self.calls_reason = "function_call"

    def begin(self) -> None:
        self._send_delta(role="assistant", content=None)

    def delta(self, delta: Delta) -> None:
        match delta:
            case ReasoningDelta(text) if not self.hides_reasoning:
                self._reasoning.append(text)
                self._send_delta(reasoning_content=text)
            case TextDelta(text):
                self._send_delta(content=text)
            case CallStart(index, id, name):
                function = {"name": name, "arguments": ""}
                self._calls.append({"id": id, "type": "function", "function": function})
                self._send_call(index, self._calls[-1])
            case CallDelta(index, arguments):
                self._calls[-1]["function"]["arguments"] += arguments
                self._send_call(index, {"function": {"arguments": arguments}})

    def finish(self, finished: Finished) -> Json:
        # Clients take null content for the sign of a call, so an empty answer is a string.
        if not (self.texts or self._calls or finished.report.broken_calls):
            self.write(TextDelta(""))
        return super().finish(finished)

    def empty_choice(self) -> Json:
        return {"delta": {}}

    def whole_choice(self) -> Json:
        message: Json = {"role": "assistant", "content": None}
        if self.texts:
            message["content"] = "".join(self.texts)
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._calls and self._is_older:
            message["function_call"] = self._calls[0]["function"]
        elif self._calls:
            message["tool_calls"] = self._calls
        return {"message": message}

    def logprobs_of(self, start: int, stop: int) -> Json:
        lists: Json = {"content": [], "refusal": None}
        for index, token in enumerate(self.all_logprobs[start:stop], start):
            if token.part == "reasoning" and self.hides_reasoning:
                continue
            top = [_entry(other) for other in token.top]
            entry = _entry(token.chosen) | {"index": index, "top_logprobs": top}
            lists.setdefault(_LOGPROB_LISTS[token.part], []).append(entry)
        return lists

    def _send_call(self, index: int, call: Json) -> None:
        if self._is_older:
            self._send_delta(function_call=call["function"])
        else:
            self._send_delta(tool_calls=[{"index": index, **call}])

    def _send_delta(self, **delta: object) -> None:
        self.send_piece({"delta": delta})


def _entry(token: Logprob) -> Json:
    return {
        "id": token.token,
        "token": token_text(token),
        "bytes": list(token.piece),
        "logprob": token.logprob,
    }
