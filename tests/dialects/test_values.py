"""Any string comes out as it went in, or its call is reported broken: it never changes silently."""

import random
import re

import pytest

from strata.dialects import spell_calls
from strata.dialects.dialect import Inline
from strata.dialects.formats import MARKER
from strata.request import Tool, ToolChoice
from tests.support.replies import Speaker, each_dialect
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
    return bool(re.search("|".join(seams), re.sub(r"\n|(?<=>) (?=[<\],])", "", value)))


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
