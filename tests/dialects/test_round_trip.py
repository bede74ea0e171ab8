"""Calls that a real template writes parse back to the same values, however they are cut."""

import json
import random
import re

import pytest

from strata.dialects.dialect import GEMMA, PYTHON, Nested, Tagged
from strata.dialects.formats import MARKER
from strata.request import Tool
from tests.dialects.families import END_MARKERS, FAMILIES, family
from tests.support.replies import Speaker
from tests.support.sweeps import sweep

AWKWARD = [*"\"'\\{}[]():,=<>/& \n\t\r", "\n\n", "  ", "é", "漢", "😀", "\u2028", "\x07", "\\n"]
LOOKALIKES = ["007", "12", "true", "None", "null", '{"a":1}', "[1]", "word", "x=1"]
KEYS = ["path", "old_text", "name", "arguments", "é", "k2", "type"]
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
TYPES |= {list: "array", dict: "object"}


def random_value(rng, words, depth=0):
    kind = rng.choice("ssssifbn" + "lo" * (depth < 3) * 2)
    if kind == "s":
        return "".join(rng.choices(words, k=rng.randint(0, 6)))
    if kind == "l":
        return [random_value(rng, words, depth + 1) for _ in range(rng.randint(0, 3))]
    if kind == "o":
        return random_object(rng, words, depth + 1)
    number = rng.uniform(-1, 1) * 10 ** rng.randint(-9, 20)
    return {"i": int(number), "f": number, "b": number > 0, "n": None}[kind]


def random_object(rng, words, depth=0):
    return {key: random_value(rng, words, depth) for key in rng.sample(KEYS, rng.randint(0, 4))}


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {k: schema_of(v) for k, v in value.items()}}
    items = {"items": schema_of(value[0])} if isinstance(value, list) and len(value) == 1 else {}
    return {"type": TYPES[type(value)]} | items


def without_nulls(value):
    """MiniMax M3 writes no nulls, and only a schema gives the type of an item."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value[:1]] if isinstance(value, list) else value


def strings_in(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


def is_ambiguous(calls, arguments):
    """The spellings that docs/models.md lists as standing for more than one value."""
    syntax = calls.arguments
    if isinstance(syntax, Tagged):
        ends = [syntax.open.partition("{key}")[0].partition(" ")[0], calls.tail, calls.closer]
        endings = [syntax.close + end.strip() for end in ends if end]
        squeezed = ["".join(text.split()) for text in strings_in(arguments)]
        # At a value's edge, a tag is taken for the doubled tag of that edge.
        first, last = MARKER.findall(syntax.open)[-1:], MARKER.findall(syntax.close)[:1]
        return any(
            any(ending in text for ending in endings)
            or text.startswith(tuple(first))
            or text.endswith(("".join(syntax.close.split()), *last))
            for text in squeezed
        )
    if isinstance(syntax, Nested):
        return any(syntax.prefix in text for text in strings_in(arguments))
    if syntax == GEMMA:
        squeezed = ["".join(text.split()) for text in strings_in(arguments)]
        mark = re.escape(syntax.raw_quote)
        edges = rf"(^|[,:]){mark}|{mark}($|[,:\]}}])|<tool_call\|>.*<"
        return any(re.search(edges, text) for text in squeezed)
    if syntax == PYTHON:
        direct = ["".join(value.split()) for value in arguments.values() if isinstance(value, str)]
        return any(mark in text for mark in ("\\", "',", "')") for text in direct)
    return False


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_parse_back(name):
    rng, dialect = random.Random(name), family(name).dialect
    assert dialect.name == FAMILIES[name]
    markers = [marker for marker in dialect.markers if marker not in END_MARKERS]
    words = AWKWARD + LOOKALIKES + markers * 2
    speaker, checked = Speaker(dialect, marker_tokens=False), 0
    for _ in range(rounds := sweep(15, 120)):
        count = rng.randint(1, 3) if dialect.calls.parallel else 1
        calls = [(f"tool-{n}.run_it", random_object(rng, words)) for n in range(count)]
        if isinstance(dialect.calls.arguments, Nested):
            calls = [(tool, without_nulls(arguments)) for tool, arguments in calls]
        if any(is_ambiguous(dialect.calls, arguments) for _, arguments in calls):
            continue
        tools = [Tool(tool, parameters=schema_of(arguments)) for tool, arguments in calls]
        text = family(name).calls_text(calls)
        outcome = speaker.say(speaker.cut(text.encode(), rng), tools)
        # Compared as text, since Python takes True for 1.
        assert json.dumps(outcome.calls, sort_keys=True) == json.dumps(calls, sort_keys=True), text
        assert (outcome.text.strip(), outcome.sampled.whole) == ("", True), text
        checked += 1
    assert checked >= rounds / 3
