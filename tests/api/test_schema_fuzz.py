"""No schema gives a crash, or fails in mid-reply. `STRATA_FUZZ_ROUNDS` makes the run longer."""

import os
import random

import pytest

from strata.dialects import DIALECTS
from strata.dialects.grammar import size
from strata.errors import InvalidRequestError
from strata.request import JsonOutput, Tool, ToolChoice
from tests.api.past_limits import chain
from tests.api.wire import PATHS, body, post
from tests.support.assets import scripted
from tests.support.replies import Noise, Speaker
from tests.support.server import serve
from tests.support.sweeps import sweep

ROUNDS = int(os.environ.get("STRATA_FUZZ_ROUNDS", sweep(5, 100)))
# One for each syntax of arguments.
SYNTAXES = ["qwen3-coder", "hermes", "gemma-4", "lfm2", "minimax-m3"]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object", "text"]
SCALARS = [
    0,
    1,
    -1,
    2**63,
    -(2**63),
    10**40,
    1e308,
    0.1,
    1e-300,
    True,
    False,
    None,
    "",
    "a",
    'é\n"\\',
]
NAMES = ["a", "b", "", "a b", "é", "<|im_end|>", "</parameter>", '"', "$ref", "item", "x" * 300]
REFERENCES = ["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/nowhere", "#a", "other.json", ""]
PATTERNS = [
    "^a+$",
    "(",
    "[",
    "a{99999}",
    "(a*)*b",
    "a.{20}$",
    r"\b\1",
    "(?=x)",
    "^$",
    "[^\\s\\S]",
    "/",
]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "multipleOf", "minLength", "maxLength"]
BOUNDS += ["minItems", "maxItems", "minProperties", "maxProperties", "uniqueItems", "nullable"]


def random_schema(rng, depth=0):
    if rng.random() < 0.05 * depth:
        return rng.choice([True, False, {}, [], 3])

    def inner():
        return random_schema(rng, depth + 1)

    def some(make):
        return [make() for _ in range(rng.randint(0, 3))]

    plain = [
        lambda: {"type": rng.choice(TYPES)},
        lambda: {"type": rng.sample(TYPES, 2)},
        lambda: {"$ref": rng.choice(REFERENCES)},
        lambda: {rng.choice(BOUNDS): rng.choice([*SCALARS, 3, 100_000])},
        lambda: {"enum": some(lambda: rng.choice([*SCALARS, [1], {"a": 1}]))},
        lambda: {"const": rng.choice([*SCALARS, *NAMES, "x" * 4000])},
        lambda: {"type": "string", "pattern": rng.choice(PATTERNS)},
        lambda: {"format": rng.choice(["date", "uri", "email", "other"])},
        lambda: {"required": rng.sample(NAMES, 2)},
        lambda: {rng.choice(["type", "properties", "items", "$ref", "$id"]): rng.choice(SCALARS)},
    ]
    nested = [
        lambda: {"type": "object", "properties": {n: inner() for n in rng.sample(NAMES, 3)}},
        lambda: {"type": "array", rng.choice(["items", "prefixItems", "contains"]): inner()},
        lambda: {rng.choice(["anyOf", "oneOf", "allOf", "prefixItems"]): some(inner)},
        lambda: {rng.choice(["additionalProperties", "not", "if", "propertyNames"]): inner()},
        lambda: {"patternProperties": {rng.choice(PATTERNS): inner()}},
        lambda: {"$defs": {"a": inner(), "b": inner()}},
    ]
    parts = rng.choices(plain + nested * 2 * (depth < 3), k=rng.randint(1, 3))
    parts += nested[:1] * (depth == 0 and rng.random() < 0.7)
    return {key: value for part in parts for key, value in part().items()}


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_any_schema_is_served_unless_it_is_strict_and_refused_at_once(syntax):
    rng, speaker = random.Random(syntax), Speaker(DIALECTS[syntax])
    for seed in range(ROUNDS):
        schema, strict = random_schema(rng), rng.random() < 0.3
        call = {"tools": [Tool("f", "", schema, strict)], "tool_choice": ToolChoice("required")}
        request = rng.choice([call, call, {"output": JsonOutput(schema, strict=strict)}])
        try:
            decoder = speaker.turn(Noise(seed), [].append, max_tokens=80, **request)
        except InvalidRequestError:
            assert strict, schema
            continue
        while decoder.advance(None).tokens:
            pass
        assert decoder.finish().ids


@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
def test_every_protocol_names_what_was_not_enforced(server, route):
    schema = {"type": "object", "properties": {"n": {"type": "int"}}}
    fields = {
        "chat": {"tools": [{"function": {"name": "f", "parameters": schema}}]},
        "responses": {"tools": [{"type": "function", "name": "f", "parameters": schema}]},
        "messages": {"tools": [{"name": "f", "input_schema": schema}]},
    }[route] | {"tool_choice": {"type": "any"} if route == "messages" else "required"}
    [entry] = post(server, route, body(route, n_predict=2, **fields))["strata"]["unenforced"]
    assert (entry["schema"], entry["path"]) == ("f", "/properties/n/type")
    assert "int" in entry["reason"]


def lists_of(*numbers):
    return {"anyOf": [{"type": "array", "items": {"$ref": f"#/$defs/d{n % 30}"}} for n in numbers]}


@pytest.mark.parametrize(
    "schema",
    [
        chain(size.MAX_DEPTH - 2, lambda next: next),
        {"$ref": "#/$defs/d0", "$defs": {f"d{n}": lists_of(n + 1, n + 7) for n in range(30)}},
        {"type": "object", "properties": {f"p{n}": {} for n in range(size.MAX_PROPERTIES)}},
        {"const": "x" * size.MAX_CONSTANT_CHARS},
    ],
    ids=["deep", "recursive", "wide", "long"],
)
def test_a_schema_just_within_the_limits_is_served(schema):
    format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    request = body("chat", response_format=format, max_tokens=30, enable_thinking=False)
    with serve(scripted(width=128)) as server:
        assert post(server, "chat", request)["choices"][0]["message"]["content"].strip()


def test_a_schema_that_is_itself_is_refused_before_the_stream_if_it_is_strict(server):
    for strict, status in ((True, 400), (False, 200)):
        format = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}, "strict": strict}}
        request = body("chat", response_format=format, max_tokens=30, stream=True)
        response = server.http.post(PATHS["chat"], json=request)
        assert response.status_code == status
        assert ("itself" in response.text, '"error"' in response.text) == (True, strict)


@pytest.mark.parametrize(
    "value",
    [
        {"const": -(2**63)},
        {"const": {"a": [1 - 2**63]}},
        {"type": "integer", "enum": [1, -1e19]},
        {"type": "integer", "minimum": -(2**63), "maximum": -(2**63)},
    ],
)
def test_a_number_that_llguidance_cannot_negate_is_refused_if_strict(server, value):
    for strict, status in ((True, 400), (False, 200)):
        schema = {"schema": {"type": "object", "properties": {"n": value}}, "strict": strict}
        format = {"type": "json_schema", "json_schema": schema}
        request = body("chat", response_format=format, max_tokens=1)
        assert server.http.post(PATHS["chat"], json=request).status_code == status
