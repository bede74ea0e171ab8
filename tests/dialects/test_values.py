"""Any string comes out as it went in, or its call is reported broken: it never changes silently."""

import random
import re

import numpy as np
import pytest

from strata.dialects import DIALECTS
from strata.dialects.dialect import PYTHON, Inline, Tagged
from strata.dialects.formats import MARKER
from strata.dialects.spelling import spell_calls
from strata.events import CallEnd, CallStart
from strata.request import Tool, ToolChoice
from tests.support.replies import Script, Speaker, each_dialect
from tests.support.sweeps import sweep

TEXT = {"type": "string"}
SCHEMA = {"properties": {"path": TEXT, "text": TEXT, "mode": TEXT}, "required": ["path", "text"]}
TOOLS = [Tool("save", parameters=SCHEMA)]
PLAIN = ["\n", "\n", " ", "a", "word", '"', "'", "\\", "<", ">", ",", ":", "}", ")", "]", "```"]
SLOTS = {"name": "save", "string": "true", "kind": "string", "index": "0", "number": "0"}


def has_escapes(dialect):
    return isinstance(dialect.calls.arguments, Inline) and not dialect.calls.arguments.raw_quote


RAW = each_dialect(lambda dialect: not has_escapes(dialect))


def tag(format, key):
    return re.sub(r"\{(\w+)\}", lambda slot: SLOTS.get(slot[1], key), format)


def own_tags(dialect):
    """Whole and in parts, with and without their white space, and the end of a call."""
    calls, arguments = dialect.calls, dialect.calls.arguments
    formats = [calls.opener, calls.head, calls.tail, calls.closer, arguments.open, arguments.close]
    if isinstance(arguments, Inline):
        formats += [arguments.raw_quote, ",{key}" + arguments.assign + arguments.raw_quote]
    tags = [tag(format, key) for format in formats for key in ("text", "path", "mode", "x")]
    call = spell_calls(calls, [("save", {"text": "VALUE"})])
    tags += [*map(str.strip, tags), *call.split("VALUE") * 4, *MARKER.findall(call)]
    return [text for text in tags + list(dialect.markers) if text and text not in dialect.turn_ends]


def spells_a_seam(dialect, value):
    """Whether it ends its argument and begins another, or ends its call and begins another.

    That is, to the letter, how two arguments or two calls are written.
    """
    calls, arguments = dialect.calls, dialect.calls.arguments

    def pattern(format, key):
        return re.escape(tag(format, "KEY").replace("\n", "")).replace("KEY", key)

    if isinstance(arguments, Inline):
        close, open = arguments.raw_quote, ",{key}:"
    else:
        close, open = arguments.close, arguments.open
    if not close:
        return False
    seams = [pattern(close, "text") + pattern(open, "[^<>]*")]
    for first in (arguments.open, calls.tail or arguments.open):
        seams.append(pattern(calls.tail, "") + ".*" + pattern(calls.head + first, "[^<>]*"))
    unspaced = re.sub(r"(?<=>) (?=[<\],])", "", value.replace("\n", ""))
    return bool(re.search("|".join(seams), unspaced))


def check(dialect, value, rng, speaker, **request):
    arguments = dict(rng.sample([("path", "b.txt"), ("text", value)], 2))
    text = spell_calls(dialect.calls, [("save", arguments)])
    tokens = speaker.tokens(text) if request else speaker.cut(text.encode(), rng)
    outcome = speaker.say(tokens, TOOLS, **request)
    if outcome.calls or not outcome.sampled.broken_calls:
        assert (outcome.calls, outcome.text) == ([("save", arguments)], ""), text
    return bool(outcome.calls)


@each_dialect()
def test_a_value_made_of_the_dialects_own_tags(dialect):
    rng, speaker, tags = random.Random(dialect.name), Speaker(dialect), own_tags(dialect)
    whole = []
    for _ in range(sweep(15 if has_escapes(dialect) else 100, 3000)):
        value = "".join(
            rng.choice(rng.choice((tags, tags, PLAIN))) for _ in range(rng.randint(1, 5))
        )
        if not spells_a_seam(dialect, value):
            whole.append(check(dialect, value, rng, speaker))
    assert all(whole) if has_escapes(dialect) else any(whole)


@each_dialect(lambda dialect: dialect.calls.arguments.close.startswith("</"))
def test_a_file_of_elements_like_the_syntaxs_own_comes_out_whole(dialect):
    close = dialect.calls.arguments.close
    value = f'{close.replace("/", "").removesuffix(">")} name="x">\n  <v>1</v>\n{close}'
    for text in (value, value + "\n", f"{value}\n{value}"):
        assert check(dialect, text, random.Random(0), Speaker(dialect))
    # Under a grammar too, where an element may also be left open.
    for text in (value, value + "\nmore", value.removesuffix(close)):
        call = ("save", {"path": "b.txt", "text": text})
        written = dialect.calls.address.format(name="save") + spell_calls(dialect.calls, [call])
        strict = Tool("save", parameters=SCHEMA, strict=True)
        assert Speaker(dialect).say(written, [strict], max_tokens=999).calls == [call]


@RAW
@pytest.mark.parametrize("parallel", [True, False])
def test_a_value_that_holds_the_end_of_a_call_is_never_cut_there(dialect, parallel):
    ending = spell_calls(dialect.calls, [("save", {"text": "VALUE"})]).partition("VALUE")[2]
    speaker, rng = Speaker(dialect), random.Random(0)
    for value in (f"a{ending}", f"a{ending}\nmore", f"a{ending}more\n"):
        check(dialect, value, rng, speaker, tool_choice=ToolChoice(parallel=parallel))


@each_dialect(lambda dialect: isinstance(dialect.calls.arguments, Tagged))
@pytest.mark.parametrize("marker_tokens", [True, False])
def test_a_grammar_does_not_end_a_string_that_goes_on_past_its_closing_tag(dialect, marker_tokens):
    close, strict = dialect.calls.arguments.close, Tool("save", parameters=SCHEMA, strict=True)
    for text in (f"End it with {close} and go on.", f"a\n{close}\nb"):
        call = ("save", {"path": "b.txt", "text": text})
        written = dialect.calls.address.format(name="save") + spell_calls(dialect.calls, [call])
        speaker = Speaker(dialect, marker_tokens=marker_tokens)
        outcome = speaker.say(written, [strict], max_tokens=999)
        assert outcome.calls == [call]
        assert [(entry.schema, entry.path) for entry in outcome.sampled.unenforced] == [
            ("save", "")
        ]


@each_dialect(lambda dialect: dialect.calls.arguments == PYTHON)
@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('def f():\n    print("a\\n")\n', None),
        ('print("a\\tb")\npass', None),
        (r"C:\Program Files\new\tmp", None),
        (r"\bfoo\d+", None),
        (r"s/a\/b/c/", None),
        (r"print('a\n' * 2) # twice", None),
        (r"one\ntwo \'2\' \\d", "one\ntwo '2' \\d"),
    ],
)
def test_a_backslash_is_an_escape_only_in_a_valid_python_literal(dialect, written, value):
    text = f"{dialect.calls.opener}save(text='{written}', path='b'){dialect.calls.closer}"
    speaker = Speaker(dialect)
    outcome = speaker.say(speaker.cut(text.encode(), random.Random(written)), TOOLS)
    assert outcome.calls == [("save", {"text": value or written, "path": "b"})]


@pytest.mark.parametrize("between", ["\n", "\nAnd now the other.\n"])
def test_a_calls_end_waits_only_for_the_next_calls_first_tag(between):
    dialect, events = DIALECTS["qwen3-coder"], []
    call = spell_calls(dialect.calls, [("save", {"path": "b.txt", "text": "hi"})])
    speaker = Speaker(dialect)
    tokens = speaker.tokens(call + between + call[: call.index("b.txt") + 1])
    turn = speaker.turn(Script(tokens), events.append, TOOLS)
    for _ in tokens:
        turn.advance(np.zeros(1, np.float32))
    edges = [type(event) for event in events if isinstance(event, CallStart | CallEnd)]
    assert edges == [CallStart, CallEnd, CallStart]


def test_white_space_after_a_closing_tag_does_not_lift_the_grammar():
    dialect, strict = DIALECTS["glm-4.7"], Tool("save", parameters=SCHEMA, strict=True)
    written = spell_calls(dialect.calls, [("save", {"path": "b.txt", "text": "hi"})])
    outcome = Speaker(dialect).say(written.replace("</arg_value>", "</arg_value>\n  "), [strict])
    assert outcome.calls == [("save", {"path": "b.txt", "text": "hi"})]
    assert outcome.sampled.unenforced == ()


def test_a_stray_tag_and_a_repeated_key_may_be_the_values_own():
    dialect = DIALECTS["glm-4.7"]
    value = "</arg_value></think><arg_key>text</arg_key><arg_value>"
    assert not check(dialect, value, random.Random(0), Speaker(dialect))
