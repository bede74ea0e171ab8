"""A client for cache tests. Every reply's usage is checked against the count at `llama_process`."""

import json
import random
import secrets
from dataclasses import dataclass, field, replace

from tests.support.assets import scripted
from tests.support.protocols import CHAT, Result, Text, Turn

SLACK_TOKENS = 8
WRITE_FILE = {
    "name": "write_file",
    "description": "Write a file.",
    "parameters": {
        "type": "object",
        "properties": {
            "path": {"type": "string"},
            "content": {"type": "string"},
            "mode": {"type": "string", "default": "overwrite"},
            "timeout": {"type": "integer"},
        },
        "required": ["path", "content"],
    },
}
GREP = {
    "name": "grep",
    "description": "Search files.",
    "parameters": {"type": "object", "properties": {"pattern": {"type": "string"}}},
}
TOOLS = (WRITE_FILE, GREP)
_WORDS = "the a file line test build value error name list code run path item read main"


def narrow(memory="hybrid", **options):
    """A scripted model that takes a quarter of the usual time."""
    return scripted(memory, width=128, **options)


def filler(tokens, seed=0):
    """Text of that many tokens."""
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=tokens))


def call_text(name="write_file", **arguments):
    """A call as Qwen3.5 writes it."""
    fields = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{fields}</function>\n</tool_call>"


def thought(reasoning, rest):
    return f"{reasoning}\n</think>\n\n{rest}"


def results(turn, text="done"):
    return [Result(call.id, f"{text} {index}") for index, call in enumerate(turn.calls)]


def forgetful(turn):
    return replace(turn, reasoning=None, seal=None)


def with_arguments(turn, **changes):
    call = turn.calls[0]
    arguments = json.dumps(json.loads(call.arguments) | changes)
    return replace(turn, calls=(replace(call, arguments=arguments), *turn.calls[1:]))


def tail_text(new_messages):
    """What Qwen3.5 puts after a turn, written out so that no floor rests on Strata's word."""
    blocks = []
    for previous, message in zip([None, *new_messages], new_messages, strict=False):
        if isinstance(message, Result):
            block = f"<tool_response>\n{message.text}\n</tool_response>"
            if isinstance(previous, Result):
                blocks[-1] += f"\n{block}"
            else:
                blocks.append(block)
        else:
            assert isinstance(message, Text)
            blocks.append(message.text)
    turns = "".join(f"<|im_start|>user\n{block}<|im_end|>\n" for block in blocks)
    return f"<|im_end|>\n{turns}<|im_start|>assistant\n<think>\n"


@dataclass
class Answer:
    turn: Turn
    stop: str
    cached_tokens: int
    read_tokens: int
    # Of the messages after the last assistant turn; None if there is none.
    floor_tokens: int | None
    read_ahead_tokens: int
    prompt_ids: list[int] = field(repr=False)
    reply_ids: list[int] = field(repr=False)
    prompt: str = field(repr=False)
    body: dict = field(repr=False)

    @property
    def misses(self):
        return self.body["strata"]["misses"]

    def assert_floor(self):
        assert self.read_tokens <= self.floor_tokens + SLACK_TOKENS, self.body["strata"]
        assert self.misses == []


class Agent:
    """Each agent has a cache of its own, so that tests can share a server."""

    def __init__(self, server, protocol=CHAT, salt=None):
        self.server, self.protocol = server, protocol
        self.salt = salt or secrets.token_hex(8)

    def body(self, messages, tools=TOOLS, *, extra=None, **options):
        body = self.protocol.body(messages, tools, **options)
        return body | {"cache_salt": self.salt} | (extra or {})

    def answer_in_words(self):
        """Fields that make the scripted model answer instead of calling its tool."""
        return {"logit_bias": {self.server.tokenize("<tool_call>")[0]: -100}}

    def ask(self, messages, tools=TOOLS, *, say=None, **options):
        return self.send(self.body(messages, tools, **options), say=say, messages=messages)

    def send(self, body, *, say=None, messages=()):
        server = self.server
        server.wait_idle()
        decoded, ahead = server.decoded_tokens, server.monitor.read_ahead_tokens
        if say is not None:
            server.say(say)
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"content-type": "application/json"}
        response = server.http.post(self.protocol.path, content=content, headers=headers)
        assert response.status_code == 200, response.text
        server.wait_idle()
        parsed, last = self.protocol.parse(response.json()), server.last
        ahead = server.monitor.read_ahead_tokens - ahead
        # A reply's last token is sampled and never evaluated.
        read = server.decoded_tokens - decoded - ahead - (len(last.reply_ids) - 1)
        assert parsed.prompt_tokens == len(last.prompt_ids)
        assert parsed.prompt_tokens - parsed.cached_tokens == read
        ids = last.prompt_ids.tolist()
        return Answer(
            parsed.turn,
            parsed.stop,
            parsed.cached_tokens,
            read,
            self.floor(messages),
            ahead,
            ids,
            list(last.reply_ids),
            server.text_of(ids),
            parsed.body,
        )

    def floor(self, messages):
        turns = [index for index, message in enumerate(messages) if isinstance(message, Turn)]
        return len(self.server.tokenize(tail_text(messages[turns[-1] + 1 :]))) if turns else None

    def loop(self, messages, rounds, **options):
        """Tool rounds with the reasoning dropped. Returns the history and the last answer."""
        messages = list(messages)
        for number in range(rounds):
            answer = self.ask(messages, **options)
            messages += [forgetful(answer.turn), *results(answer.turn, f"result {number}")]
        return messages, answer

    def position(self, answer, text):
        """The index of the token in which `text` starts in an answer's prompt."""
        offset = answer.prompt.encode().index(text.encode())
        for index, token in enumerate(answer.prompt_ids):
            offset -= len(self.server.vocabulary.piece(token))
            if offset < 0:
                return index
        raise AssertionError(text)
