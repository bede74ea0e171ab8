"""Whatever the model writes, the parser gives well-formed events, the same for every cut."""

import json
import random
import sys

import pytest

from strata.dialects import DIALECTS
from strata.events import CallDelta, CallEnd, CallStart, ReasoningDelta
from strata.request import Tool
from tests.dialects.families import ONE_PER_SYNTAX, TEMPLATES, family
from tests.support.replies import Speaker
from tests.support.sweeps import sweep

TOOLS = [Tool("f", parameters={"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}})]
CALL = ("f", {"s": "é 'x'\n", "n": 12, "o": {"k": [True, None, "\\"]}})
JUNK = [*(bytes([byte]) for byte in b"\"'\\{}[](),:=<> \n\x80\xf0"), b"\\ud83d", b"\\u", b"word"]


def mutated(rng, dialect, call):
    pieces = [*JUNK, *(marker.encode() for marker in dialect.markers), call, call]
    data = b"".join(rng.choices([call, call, *rng.choices(pieces, k=3)], k=rng.randint(1, 4)))
    for _ in range(rng.randint(0, 3)):
        at = rng.randint(0, len(data))
        data = data[:at] + rng.choice([b"", rng.choice(pieces)]) + data[at + rng.randint(0, 9) :]
    return data or call


def check_order(outcome):
    kinds = [block[0] for block in outcome.blocks]
    assert ReasoningDelta not in kinds[1:]
    starts = [block[1] for block in outcome.blocks if block[0] is CallStart]
    assert starts == list(range(len(starts)))
    ends = [at for at, kind in enumerate(kinds) if kind is CallEnd]
    assert [kinds[at - 2 : at] for at in ends] == [[CallStart, CallDelta]] * len(ends)
    arguments = [outcome.blocks[at - 1][1] for at in ends]
    assert arguments == [call.arguments for call in outcome.sampled.calls]
    assert all(isinstance(json.loads(text), dict) for text in arguments)
    assert len(starts) == len(ends) or not outcome.sampled.whole


@pytest.mark.parametrize("name", TEMPLATES)
def test_events_are_well_formed_and_independent_of_the_cuts(name):
    rng, dialect = random.Random(name), family(name).dialect
    call = family(name).calls_text([CALL]).encode()
    speaker = Speaker(dialect, marker_tokens=False)
    for _ in range(sweep(30, 250)):
        data = mutated(rng, dialect, call)
        opening = dialect.thinking.open if dialect.thinking and rng.random() < 0.4 else ""
        is_cut, outcomes = rng.random() < 0.3, []
        for tokens in ([speaker.vocabulary.add(data)], speaker.cut(data, rng)):
            limit = len(tokens) if is_cut else 10**6
            outcomes.append(speaker.say(tokens, TOOLS, opening=opening, max_tokens=limit))
        check_order(outcomes[1])
        assert outcomes[0].blocks == outcomes[1].blocks, data
        assert outcomes[0].sampled.whole == outcomes[1].sampled.whole, data


def python_calls(run):
    count = 0

    def tally(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        run()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("name", sweep(ONE_PER_SYNTAX, TEMPLATES))
def test_work_is_linear_in_the_text(name):
    dialect = family(name).dialect
    speaker, call = Speaker(dialect), family(name).calls_text([CALL])
    head = call[: call.index("é")]
    shapes = [("", head), (head, " "), (head, "'<"), (head, "".join(dialect.markers)), ("", call)]
    for opening in {"", dialect.thinking.open if dialect.thinking else ""}:
        for start, unit in shapes:
            unit *= 1 + 100 // len(unit)
            small, large = (
                python_calls(lambda t=start + unit * n, o=opening: speaker.say(t, TOOLS, opening=o))
                for n in (3, 12)
            )
            assert large < 6 * small, (start, unit)


def test_deep_nesting_is_a_broken_call_and_not_a_crash():
    text = '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 5000
    outcome = Speaker(DIALECTS["hermes"]).say(text, TOOLS)
    assert (outcome.calls, outcome.sampled.whole) == ([], False)
