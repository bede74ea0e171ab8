"""A conversation as a test writes it, and its body and reply on each protocol."""

import json
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Text:
    role: str
    text: str


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Turn:
    text: str | None = None
    calls: tuple[Call, ...] = ()
    reasoning: str | None = None
    # The thinking block's signature, or the reasoning item's encrypted content.
    seal: str | None = None


@dataclass(frozen=True)
class Result:
    call_id: str
    text: str


@dataclass
class Parsed:
    turn: Turn
    # "end", "calls" or "length".
    stop: str
    prompt_tokens: int
    cached_tokens: int
    body: dict = field(repr=False)


def system(text):
    return Text("system", text)


def user(text):
    return Text("user", text)


class Chat:
    name = "chat"
    path = "/v1/chat/completions"

    def body(self, messages, tools, *, max_tokens=None, stop=None, force=None):
        body = {"model": "m", "messages": [self._message(message) for message in messages]}
        body["tools"] = [{"type": "function", "function": tool} for tool in tools]
        if force:
            body["tool_choice"] = {"type": "function", "function": {"name": force}}
        return body | {"max_tokens": max_tokens, "stop": stop}

    def _message(self, message):
        match message:
            case Text(role, text):
                return {"role": role, "content": text}
            case Result(call_id, text):
                return {"role": "tool", "tool_call_id": call_id, "content": text}
        wire = {"role": "assistant", "content": message.text}
        if message.reasoning is not None:
            wire["reasoning_content"] = message.reasoning
        if message.calls:
            wire["tool_calls"] = [
                {"id": c.id, "type": "function", "function": _function(c)} for c in message.calls
            ]
        return wire

    def parse(self, body):
        choice, usage = body["choices"][0], body["usage"]
        message = choice["message"]
        calls = tuple(Call(c["id"], **c["function"]) for c in message.get("tool_calls") or ())
        stop = {"stop": "end", "tool_calls": "calls", "length": "length"}[choice["finish_reason"]]
        turn = Turn(message["content"], calls, message.get("reasoning_content"))
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Parsed(turn, stop, usage["prompt_tokens"], cached, body)


class Messages:
    name = "messages"
    path = "/v1/messages"

    def body(self, messages, tools, *, max_tokens=None, stop=None, force=None):
        body = {"model": "m", "max_tokens": max_tokens or 32000, "stop_sequences": stop or []}
        body["thinking"] = {"type": "adaptive"}
        if isinstance(messages[0], Text) and messages[0].role == "system":
            body["system"], messages = messages[0].text, messages[1:]
        body["messages"] = [self._message(message) for message in messages]
        body["tools"] = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
            for t in tools
        ]
        return body | ({"tool_choice": {"type": "tool", "name": force}} if force else {})

    def _message(self, message):
        match message:
            case Text(role, text):
                return {"role": "user" if role == "user" else "system", "content": text}
            case Result(call_id, text):
                block = {"type": "tool_result", "tool_use_id": call_id, "content": text}
                return {"role": "user", "content": [block]}
        blocks = []
        if message.reasoning is not None:
            seal = message.seal or ""
            blocks.append({"type": "thinking", "thinking": message.reasoning, "signature": seal})
        if message.text:
            blocks.append({"type": "text", "text": message.text})
        blocks += [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": json.loads(c.arguments)}
            for c in message.calls
        ]
        return {"role": "assistant", "content": blocks}

    def parse(self, body):
        thinking, texts, uses = _by_type(body["content"], "thinking", "text", "tool_use")
        turn = Turn(
            "".join(block["text"] for block in texts) or None,
            tuple(Call(b["id"], b["name"], json.dumps(b["input"])) for b in uses),
            *((thinking[0]["thinking"], thinking[0]["signature"]) if thinking else ()),
        )
        cut = dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length")
        stop = {"tool_use": "calls", **cut}.get(body["stop_reason"], "end")
        usage = body["usage"]
        cached = usage["cache_read_input_tokens"]
        total = usage["input_tokens"] + cached + (usage.get("cache_creation_input_tokens") or 0)
        return Parsed(turn, stop, total, cached, body)


class Responses:
    name = "responses"
    path = "/v1/responses"

    def body(self, messages, tools, *, max_tokens=None, stop=None, force=None):
        body = {"model": "m", "input": [item for m in messages for item in self._items(m)]}
        body["tools"] = [{"type": "function", **tool} for tool in tools]
        if force:
            body["tool_choice"] = {"type": "function", "name": force}
        return body | {"max_output_tokens": max_tokens, "stop": stop}

    def _items(self, message):
        match message:
            case Text(role, text):
                yield {"role": role, "content": text}
            case Result(call_id, text):
                yield {"type": "function_call_output", "call_id": call_id, "output": text}
            case Turn(text, calls, reasoning, seal):
                if reasoning is not None:
                    summary = [{"type": "summary_text", "text": reasoning}]
                    yield {"type": "reasoning", "summary": summary, "encrypted_content": seal}
                if text or not calls:
                    yield {"role": "assistant", "content": text or ""}
                for call in calls:
                    yield {"type": "function_call", "call_id": call.id, **_function(call)}

    def parse(self, body):
        thoughts, said, calls = _by_type(body["output"], "reasoning", "message", "function_call")
        reasoning = ()
        if thoughts:
            parts = thoughts[0].get("content") or thoughts[0]["summary"]
            reasoning = "".join(part["text"] for part in parts), thoughts[0]["encrypted_content"]
        turn = Turn(
            "".join(part["text"] for item in said for part in item["content"]) or None,
            tuple(Call(c["call_id"], c["name"], c["arguments"]) for c in calls),
            *reasoning,
        )
        stop = "length" if body["status"] == "incomplete" else "calls" if calls else "end"
        usage = body["usage"]
        cached = usage["input_tokens_details"]["cached_tokens"]
        return Parsed(turn, stop, usage["input_tokens"], cached, body)


def _function(call):
    return {"name": call.name, "arguments": call.arguments}


def _by_type(items, *kinds):
    return [[item for item in items if item["type"] == kind] for kind in kinds]


CHAT, MESSAGES, RESPONSES = PROTOCOLS = (Chat(), Messages(), Responses())
