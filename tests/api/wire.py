"""Small requests for each protocol, and ways to read and measure their replies."""

import json
from contextlib import contextmanager
from uuid import uuid4

from strata.api.archive import Archive
from strata.api.body import decode
from strata.api.chat import request as chat
from strata.api.messages import request as messages
from strata.api.responses import request as responses
from tests.support import agent

PATHS = {
    "chat": "/v1/chat/completions",
    "messages": "/v1/messages",
    "responses": "/v1/responses",
}
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
TOOLS = {
    "chat": [{"type": "function", "function": {"name": "shell", "parameters": SCHEMA}}],
    "messages": [{"name": "shell", "input_schema": SCHEMA}],
    "responses": [{"type": "function", "name": "shell", "parameters": SCHEMA}],
}


def body(protocol, text="Hello", /, **fields):
    """A first turn that shares no cached state with any other."""
    history = "input" if protocol == "responses" else "messages"
    start = {"model": "any-name", "cache_salt": uuid4().hex}
    if protocol == "messages":
        start["thinking"] = {"type": "adaptive"}
    return start | {history: [{"role": "user", "content": text}]} | fields


def parse(protocol, request, sees_images=False):
    """The `Request` that a body becomes, without a server."""
    raw = request if isinstance(request, bytes) else json.dumps(request).encode()
    if protocol == "chat":
        return chat.to_request(decode(raw, chat.ChatBody), "me", sees_images)
    if protocol == "messages":
        given = decode(raw, messages.MessagesBody)
        return messages.translate(given, "me", sees_images=sees_images).request
    given = decode(raw, responses.ResponsesBody)
    return responses.translate(given, "me", Archive(None), sees_images=sees_images).request


def post(server, protocol, request, **options):
    response = server.http.post(PATHS[protocol], json=request, **options)
    assert response.status_code == 200, response.text
    return response.json()


def events_in(lines):
    for line in lines:
        if line.startswith("data: ") and line != "data: [DONE]":
            yield json.loads(line.removeprefix("data: "))


def stream(server, protocol, request):
    response = server.http.post(PATHS[protocol], json=request | {"stream": True})
    assert response.status_code == 200, response.text
    return list(events_in(response.text.split("\n")))


def thought(text, reasoning="Let me see."):
    return agent.thought(reasoning, text)


def floor_of(server, prompt_ids):
    """The tokens after the last finished assistant turn, found by ChatML's markers alone."""
    ids = list(prompt_ids)
    header, (end,) = server.tokenize("<|im_start|>assistant\n"), server.tokenize("<|im_end|>")
    starts = [i for i in range(len(ids)) if ids[i : i + 2] == header[:2]]
    return len(ids) - ids.index(end, starts[-2]) if len(starts) > 1 else len(ids)


@contextmanager
def counting_reads(server):
    """A list that gets what llama.cpp evaluated for each request before its first sample.

    Requests must come one at a time, each to an idle server.
    """
    reads, make_sampler = [], server.service.model.sampler

    class Counting:
        def __init__(self, sampling, prompt):
            self._real, self._before = make_sampler(sampling, prompt), server.decoded_tokens
            self.accept = self._real.accept

        def sample(self, *arguments):
            if self._before is not None:
                reads.append(server.decoded_tokens - self._before)
                self._before = None
            return self._real.sample(*arguments)

    server.service.model.sampler = Counting
    try:
        yield reads
    finally:
        server.service.model.sampler = make_sampler
