"""A template's prompts, replies and records, with no model and no HTTP.

It counts as cached whatever starts like a sequence that a server would have evaluated. So it tests
a prompt's ids, and says nothing of state.
"""

import secrets
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from strata.decoding import DecoderFactory
from strata.engine import Reuse
from strata.llama import load_vocabulary
from strata.prompt import PromptBuilder, PromptInputs
from strata.request import Conversation, Message, Request, Tool, ToolCall, new_turn_id
from strata.service.explain import Explainer
from strata.settings import Settings
from strata.store import RecordStore
from strata.template import load_format
from strata.tokens import common_prefix
from tests.support.agent import TOOLS, Agent, Answer
from tests.support.assets import edited_template
from tests.support.protocols import Call, Result, Text, Turn
from tests.support.replies import Script
from tests.template.rig import model_for

_vocabulary = cache(load_vocabulary)


class DryServer:
    def __init__(self, name, edits=()):
        path, settings = edited_template(name, edits), Settings(model=Path(), cache_disk_mib=0)
        self.vocabulary = _vocabulary(model_for(path))
        self.format = load_format(self.vocabulary, path.read_text(), settings)
        inputs = PromptInputs(self.vocabulary, self.format, RecordStore(settings), False, 8192)
        self.builder, self.explainer = PromptBuilder(inputs, True), Explainer(inputs, False)
        self.decoders = DecoderFactory(self.vocabulary, self.format.dialect, settings)

    def tokenize(self, text):
        return self.vocabulary.tokenize(text, mid_text=True).tolist()

    def text_of(self, ids):
        return b"".join(map(self.vocabulary.piece, ids)).decode(errors="replace")


class DryAgent:
    """It asks as `Agent` does. With nothing to `say`, it only looks at the prompt."""

    position = Agent.position

    def __init__(self, server):
        self.server, self._scope, self._evaluated = server, secrets.token_bytes(16), []

    def ask(self, messages, tools=TOOLS, *, say=None, max_tokens=4096, **fields):
        server, tools = self.server, tuple(Tool(**tool) for tool in tools)
        conversation = Conversation(tuple(map(_message, messages)), tools, **fields)
        prompt = server.builder.build(conversation, self._scope)
        tokens = prompt.ids.tokens
        cached = max((common_prefix(tokens, old) for old in self._evaluated), default=0)
        report = server.explainer.expect(prompt).report(Reuse(cached, cached), False, 0)
        turn, reply_ids = Turn(), []
        if say is not None:
            turn, reply_ids = self._reply(Request(conversation), prompt, say, max_tokens)
        ids = tokens.tolist()
        return Answer(
            turn=turn,
            stop="calls" if turn.calls else "end",
            cached_tokens=cached,
            read_tokens=len(ids) - cached,
            floor_tokens=None,
            read_ahead_tokens=0,
            prompt_ids=ids,
            reply_ids=reply_ids,
            prompt=server.text_of(ids),
            body={"strata": msgspec.json.decode(msgspec.json.encode(report))},
        )

    def _reply(self, request, prompt, text, max_tokens):
        server = self.server
        decoder = server.decoders.create(
            request,
            tools=prompt.tools,
            opening=prompt.ids.opening,
            max_tokens=max_tokens,
            sampler=Script(server.tokenize(text + server.vocabulary.eos_text)),
            emit=lambda event: None,
        )
        while decoder.advance(np.zeros(server.vocabulary.size, np.float32)).tokens:
            pass
        sampled = decoder.finish()
        frontier = server.builder.remember(prompt, new_turn_id(), sampled)
        server.explainer.note(prompt, frontier)
        self._evaluated.append(np.array([*prompt.ids.tokens, *sampled.ids[:-1]]))
        if not sampled.calls and server.builder.will_rewrite(prompt):
            self._evaluated.append(server.builder.next_turn(prompt, frontier)[0])
        calls = tuple(Call(call.id, call.name, call.arguments) for call in sampled.calls)
        turn = Turn("".join(sampled.texts) or None, calls, sampled.reasoning or None)
        return turn, list(sampled.ids)


def _message(message):
    match message:
        case Text(role, text):
            return Message(role, text)
        case Result(call_id, text):
            return Message("tool", text, call_id=call_id)
    calls = tuple(ToolCall(call.id, call.name, call.arguments) for call in message.calls)
    return Message("assistant", message.text or "", message.reasoning or "", calls)
