"""Strata's own time in a tool round, without the model: parse, hash, render, tokenize, match.

Each size is measured beside what a server without frontiers does, which is to render and tokenize
the whole conversation. `extra_info` has the tokens and the peak of Python's allocations.
"""

import json
import tracemalloc
from datetime import date
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from strata.api.archive import Archive
from strata.api.body import decode
from strata.api.chat import request as chat
from strata.api.messages import request as messages
from strata.api.responses import request as responses
from strata.decoding import Sampled
from strata.llama import load_vocabulary
from strata.prompt import PromptBuilder, PromptInputs
from strata.request import Conversation, Message, Scope, Tool, ToolCall, new_turn_id
from strata.service.explain import Explainer
from strata.settings import Settings
from strata.store import Layout, RecordStore, StateStore
from strata.template import load_format
from strata.template.jinja import Template
from tests.support.agent import TOOLS, filler
from tests.support.assets import template_path, vocabulary_path
from tests.support.protocols import CHAT, PROTOCOLS, Call, Result, Turn, system, user

MODELS = {"Qwen3.5-4B": "qwen35", "google-gemma-4-31B-it": "gemma-4"}
SETTINGS = Settings(model=Path("unused"), cache_disk_mib=0)
SCOPE = Scope().key
# With their markers, a turn and its result make 500 tokens.
THINKING_TOKENS, CALL_TOKENS, RESULT_TOKENS = 60, 120, 310


class Loop:
    """A tool loop whose turns Strata generated, and whose client drops the reasoning."""

    def __init__(self, template, message_count):
        self.vocabulary = load_vocabulary(vocabulary_path(MODELS[template]))
        self.source, self.records = template_path(template).read_text(), RecordStore(SETTINGS)
        chat_format = load_format(self.vocabulary, self.source, SETTINGS)
        inputs = PromptInputs(self.vocabulary, chat_format, self.records, False, 10**7)
        self.builder, self.explainer = PromptBuilder(inputs, True), Explainer(inputs, False)
        self.states = StateStore(Layout.SEGMENTS, b"", SETTINGS)
        self.messages = [system("Be brief."), user("Write the notes.")]
        self._play(message_count // 2 - 1)

    def _play(self, rounds):
        history = [Message(message.role, message.text) for message in self.messages]
        tools, held = tuple(Tool(**tool) for tool in TOOLS), 0
        for number in range(rounds):
            arguments = json.dumps({"path": "notes", "content": filler(CALL_TOKENS, number)})
            call = ToolCall(f"call_{number}", "write_file", arguments)
            result = filler(RESULT_TOKENS, -number)
            prompt = self.builder.build(Conversation(tuple(history), tools), SCOPE)
            turn = self.builder.remember(prompt, new_turn_id(), self._sampled(call))
            tokens = self.records.tokens(turn.id)
            self.states.add_segment(SCOPE, tokens, held, np.zeros(1, np.uint8))
            held = len(tokens)
            history += [
                Message("assistant", calls=(call,)),
                Message("tool", result, call_id=call.id),
            ]
            self.messages += [Turn(calls=(Call(call.id, call.name, arguments),))]
            self.messages += [Result(call.id, result)]

    def _sampled(self, call):
        reasoning = filler(THINKING_TOKENS, call.id)
        ids = tuple(self.vocabulary.tokenize(reasoning + call.arguments).tolist())
        return Sampled(
            reason="tool_calls",
            stop_string=None,
            ids=ids,
            body_tokens=len(ids),
            reasoning_tokens=THINKING_TOKENS,
            reasoning_closed=True,
            reasoning=reasoning,
            texts=(),
            calls=(call,),
            whole=True,
        )

    def serve(self, protocol, body):
        if protocol.name == "chat":
            request = chat.to_request(decode(body, chat.ChatBody), "")
        elif protocol.name == "messages":
            request = messages.translate(decode(body, messages.MessagesBody), "").request
        else:
            parsed = decode(body, responses.ResponsesBody)
            request = responses.translate(parsed, "", Archive(self.records)).request
        prompt = self.builder.build(request.prompt, SCOPE)
        self.explainer.expect(prompt)
        return len(prompt.ids.tokens), self.states.match(SCOPE, prompt.ids.tokens).position


loop_of = cache(Loop)


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.name)
@pytest.mark.parametrize("message_count", [400, 4000])
@pytest.mark.parametrize("template", MODELS)
def test_a_round(benchmark, template, message_count, protocol):
    benchmark.group = f"a round, {template}"
    loop = loop_of(template, message_count)
    body = json.dumps(protocol.body(loop.messages, TOOLS)).encode()
    tokens, held = benchmark(loop.serve, protocol, body)
    assert tokens >= 250 * message_count
    assert tokens - held < RESULT_TOKENS + 32
    tracemalloc.start()
    loop.serve(protocol, body)
    benchmark.extra_info.update(tokens=tokens, peak_bytes=tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()


@pytest.mark.parametrize("template", MODELS)
def test_rendering_and_tokenizing_all_400_messages(benchmark, template):
    benchmark.group = f"a round, {template}"
    loop = loop_of(template, 400)
    body, renderer = json.dumps(CHAT.body(loop.messages, TOOLS)), Template(loop.source, "", "")

    def serve():
        request = json.loads(body) | {"add_generation_prompt": True}
        for message in request["messages"]:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return loop.vocabulary.tokenize(renderer.render(request, date.today()))

    assert len(benchmark(serve)) > 200 * 400
