"""One marker dropped, doubled or swapped never gives a call with other arguments."""

import json
import random
import re

import pytest

from strata.events import BrokenCall
from strata.request import Tool
from tests.dialects.families import TEMPLATES, family
from tests.support.replies import Speaker
from tests.support.sweeps import sweep

TEXTS = ["pwd", "a.txt", "two\nlines", 'say "hi", {x}', "12", "if a < b: c[0]", "é 漢"]
VALUES = {
    "path": ({"type": "string"}, TEXTS),
    "text": ({"type": "string"}, TEXTS),
    "count": ({"type": "integer"}, [0, 17]),
    "force": ({"type": "boolean"}, [True, False]),
    "names": ({"type": "array", "items": {"type": "string"}}, [["a"], ["a", "b c"]]),
}
# A whole tag with its attributes, such as `<parameter=path>` or Kimi's `<|open|>call<|sep|>`.
TAG = re.compile(
    r"<\|(open|close)\|>.*?<\|sep\|>|(\]<\]minimax\[>\[)?</?[\w｜|][^<>\n]*>|\[[A-Z_]+\]"
)


def random_calls(rng, dialect):
    calls, tools = [], []
    for name in ["save", "look"][: rng.randint(1, 1 + dialect.calls.parallel)]:
        keys = rng.sample(list(VALUES), rng.randint(1, 3))
        calls.append((name, {key: rng.choice(VALUES[key][1]) for key in keys}))
        properties = {key: schema for key, (schema, _) in VALUES.items()}
        tools.append(Tool(name, parameters={"properties": properties, "required": keys}))
    return calls, tools


def damaged(text, pattern):
    spans = [found.span() for found in pattern.finditer(text)]
    for (start, end), following in zip(spans, [*spans[1:], None], strict=False):
        yield "drop", text[:start] + text[end:]
        yield "double", text[:end] + text[start:]
        if following:
            middle, other = text[end : following[0]], text[slice(*following)]
            yield "swap", text[:start] + other + middle + text[start:end] + text[following[1] :]


def spelling(calls):
    return [json.dumps(call, sort_keys=True) for call in calls]


@pytest.mark.parametrize("unit", sweep(["tags"], ["tags", "markers"]))
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_result_is_the_call_or_is_reported_or_is_unchanged_text(name, unit):
    rng, dialect = random.Random(name), family(name).dialect
    speaker = Speaker(dialect, marker_tokens=False)
    pattern = TAG if unit == "tags" else re.compile("|".join(map(re.escape, dialect.markers)))
    for _ in range(sweep(1, 8)):
        calls, tools = random_calls(rng, dialect)
        for _, text in damaged(family(name).calls_text(calls), pattern):
            outcome = speaker.say(speaker.cut(text.encode(), rng), tools)
            given, meant = spelling(outcome.calls), spelling(calls)
            # A name that no tool has makes a well-formed call, which the client will refuse.
            if {name for name, _ in outcome.calls} - {tool.name for tool in tools}:
                continue
            assert set(given) <= set(meant), text
            assert given == meant or outcome.sampled.broken_calls or outcome.text == text, text


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_doubled_tag_is_nearly_always_repaired_unless_it_could_be_a_strings(name):
    dialect, outcomes, ambiguous = family(name).dialect, [], 0
    calls = [("save", {"path": "a.txt", "text": "hi"})]
    schema = {
        "properties": {key: VALUES[key][0] for key in calls[0][1]},
        "required": [*calls[0][1]],
    }
    for kind, text in damaged(family(name).calls_text(calls), TAG):
        if kind == "double":
            outcome = Speaker(dialect).say(text, [Tool("save", parameters=schema)])
            if outcome.sampled.broken_calls == (BrokenCall("ambiguous", "save"),):
                ambiguous += 1
            else:
                outcomes.append((outcome.calls, outcome.text.strip()) == (calls, ""))
    # Each of the two strings has two edges.
    assert ambiguous <= 4 and outcomes.count(False) <= 2, outcomes
