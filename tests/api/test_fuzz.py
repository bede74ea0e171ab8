"""Valid requests, damaged at random, get an answer or a refusal: never a 500, a crash or a hang."""

import copy
import json
import os
import random
from contextlib import suppress

import pytest

from strata.errors import InvalidRequestError
from tests.api.test_nothing_is_lost import file_part, tool_change
from tests.api.test_translation import ONE_CONVERSATION
from tests.api.wire import PATHS, SCHEMA, events_in, parse
from tests.support.sweeps import sweep

ROUNDS = int(os.environ.get("STRATA_FUZZ_ROUNDS", sweep(40, 300)))

SHARED = {
    "model": "m",
    "stream": False,
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.9,
    "repeat_penalty": 1.1,
    "repeat_last_n": 8,
    "dry_multiplier": 0.5,
    "dry_sequence_breakers": ["x"],
    "mirostat": 0,
    "samplers": "edskypmxt",
    "seed": 1,
    "logit_bias": {"5": 1},
    "stop": ["x"],
    "reasoning_budget_tokens": 2,
    "chat_template_kwargs": {"enable_thinking": True},
    "cache_salt": "fuzz",
}
FORMAT = {"type": "json_schema", "name": "n", "schema": SCHEMA, "strict": True}
SEEDS = {
    PATHS["chat"]: ONE_CONVERSATION["chat"]
    | {
        "tool_choice": {"type": "function", "function": {"name": "shell"}},
        "response_format": {"type": "json_schema", "json_schema": FORMAT},
        "reasoning_effort": "low",
        "top_logprobs": 2,
    },
    PATHS["messages"]: ONE_CONVERSATION["messages"]
    | {
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 2, "display": "omitted"},
        "output_config": {"effort": "high", "format": FORMAT},
    },
    PATHS["responses"]: ONE_CONVERSATION["responses"]
    | {
        "tools": [
            {"type": "namespace", "name": "n", "tools": ONE_CONVERSATION["responses"]["tools"]},
            {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "a"}},
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "custom", "name": "patch"}],
        },
        "text": {"format": FORMAT},
        "previous_response_id": None,
        "client_metadata": {"x-codex-turn-metadata": '{"request_kind": "compaction"}'},
    },
    "/v1/completions": {"prompt": [5, 6, 7], "logprobs": 1},
}
ODD_VALUES = [
    *(None, True, False, 0, -1, -2, 2**31 - 1, 2**31, 2**70, 1e308, -1e-308),
    *("", " ", "\x00", "\ud83d", "é😀", "<|im_end|>", "</think>", "{{ 1 }}", '{"a": ', "[" * 3000),
    *("system", "user", "assistant", "tool", "none", "required", "text", "image", "custom"),
    *("thinking", "tool_use", "tool_result", "tool_reference", "reasoning", "item_reference"),
    *("document", "tool_addition", "agent_message", "configuration_update", "data:", "namespace"),
    *([], [[]], [None], [""], {}, {"type": None}, {"$ref": "#"}, {"type": ["x"]}, {"messages": 1}),
]


def places(value):
    """Every container in `value` with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def damaged(seed, rng):
    request = json.loads(json.dumps(SHARED | seed))
    for _ in range(rng.randint(1, 3)):
        everywhere = list(places(request))
        (container, key), (other, other_key) = rng.choices(everywhere, k=2)
        action = rng.random()
        if action < 0.3:
            del container[key]
        else:
            value = other[other_key] if action < 0.5 else rng.choice(ODD_VALUES)
            container[key] = copy.deepcopy(value)
    request |= {"max_tokens": 4, "max_output_tokens": 4, "stream": rng.random() < 0.5}
    raw = bytearray(json.dumps(request).encode())
    if rng.random() < 0.1:
        raw[rng.randrange(len(raw))] = rng.randrange(256)
    return bytes(raw)


@pytest.mark.parametrize("path", SEEDS)
def test_damaged_requests(server, path):
    rng, statuses = random.Random(path), set()
    for _ in range(ROUNDS):
        raw = damaged(SEEDS[path], rng)
        response = server.http.post(path, content=raw)
        assert response.status_code in (200, 400), (raw, response.text)
        if response.headers["content-type"].startswith("text/event-stream"):
            assert "strata" in list(events_in(response.text.split("\n")))[-1], (raw, response.text)
        statuses.add(response.status_code)
    assert statuses == {200, 400}


@pytest.mark.parametrize("protocol", PATHS)
def test_damaged_files_items_and_changes_of_tools(protocol):
    """Without a server, so that many more rounds fit."""
    key, seed = "input" if protocol == "responses" else "messages", SEEDS[PATHS[protocol]]
    more = [{"role": "user", "content": [file_part(protocol, b"text"), {"type": "memo", "a": 1}]}]
    if protocol != "chat":
        more += [tool_change(protocol, add="late"), tool_change(protocol, remove="late")]
    rng, served = random.Random(protocol), 0
    for _ in range(10 * ROUNDS):
        with suppress(InvalidRequestError):
            parse(protocol, damaged(seed | {key: seed[key] + more}, rng))
            served += 1
    assert ROUNDS < served < 9 * ROUNDS
