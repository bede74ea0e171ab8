"""A family's grammar takes what its template writes, and its parser reads what that takes."""

import json
import re

import pytest

from strata.dialects import DIALECTS
from strata.errors import InvalidRequestError
from strata.request import JsonOutput, Tool, ToolChoice
from tests.dialects.families import FAMILIES, TEMPLATES, family
from tests.support.replies import Noise, Script, Speaker, each_dialect
from tests.support.sweeps import sweep

PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "maxLength": 12},
        "path_kind": {"enum": ["file", "file list"]},
        "code": {"type": "string", "pattern": "^[a-c/]{2}$"},
        "size": {"type": ["integer", "null"], "minimum": 1, "maximum": 99},
        "force": {"type": "boolean"},
        "spans": {"type": "array", "items": {"$ref": "#/$defs/span"}, "maxItems": 2},
    },
    "required": ["path", "size"],
    "additionalProperties": False,
    "$defs": {
        "span": {
            "type": "object",
            "properties": {"to": {"type": "integer", "minimum": 0, "maximum": 9}},
            "required": ["to"],
            "additionalProperties": False,
        }
    },
}
EDIT = Tool("edit", parameters=PARAMETERS, strict=True)
NOTE = Tool("edit_note", parameters={"properties": {"text": {"type": "string"}}})
GOOD = {"force": True, "path": "a\nb", "size": None, "spans": [{"to": 3}], "path_kind": "file"}
NAMES = sweep(TEMPLATES, FAMILIES)
REQUIRED = ToolChoice("required")


def spelled(name, calls):
    text = family(name).calls_text(calls)
    return text if family(name).dialect.calls.address else text.strip()


def fits(arguments):
    spans = arguments.get("spans", [])
    return (
        {"path", "size"} <= arguments.keys() <= PARAMETERS["properties"].keys()
        and len(arguments["path"]) <= 12
        and arguments.get("path_kind", "file") in ("file", "file list")
        and re.fullmatch("[a-c/]{2}", arguments.get("code", "ab"))
        and arguments["size"] in (None, *range(1, 100))
        and isinstance(arguments.get("force", True), bool)
        and len(spans) <= 2
        and all(span.keys() == {"to"} and span["to"] in range(10) for span in spans)
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_strict_tool_takes_the_templates_own_call(name):
    dialect = family(name).dialect
    calls = [("edit", GOOD), ("edit_note", {"text": "hi", "extra": [1]})]
    calls = calls if dialect.calls.parallel else calls[:1]
    if dialect.name == "minimax-m3":
        # Its template leaves nulls out.
        calls = [("edit", GOOD | {"size": 7}), calls[1]]
    text = spelled(name, calls)
    if dialect.name == "harmony":
        # The model names the function after the channel, and its template before.
        text = dialect.calls.head.format(name="edit") + text.partition("<|message|>")[2]
    # Two templates write Python inside a list, where the grammar takes only JSON.
    text = text.replace("{'to'", '{"to"')
    outcome = Speaker(dialect).say(text, [EDIT, NOTE])
    assert (outcome.written, outcome.calls) == (text, calls)


@each_dialect()
@pytest.mark.parametrize("marker_tokens", sweep([True], [True, False]))
def test_a_forced_call_fits_its_schema_whatever_the_model_wants(dialect, marker_tokens):
    speaker = Speaker(dialect, marker_tokens=marker_tokens)
    choice = ToolChoice("required", ("edit",))
    for seed in range(sweep(1, 8)):
        outcome = speaker.say(Noise(seed), [NOTE, EDIT], tool_choice=choice, max_tokens=3000)
        [(name, arguments)] = outcome.calls
        assert name == "edit" and fits(arguments), outcome.written
        assert (outcome.text, outcome.sampled.whole) == ("", True)


@pytest.mark.parametrize("name", NAMES)
def test_a_strict_tool_is_held_to_its_schema_once_it_is_called(name):
    dialect = family(name).dialect
    speaker = Speaker(dialect)
    text = spelled(name, [("edit", {"path": "a", "size": 700})])
    text = dialect.calls.opening if dialect.name == "harmony" else text[: text.index("700") + 3]
    script = Script(speaker.tokens(text), prefer=b"<)]}\"',\n")
    _, arguments = speaker.say(script, [EDIT], max_tokens=2000).calls[0]
    assert fits(arguments)


@each_dialect()
def test_text_passes_where_calls_are_constrained(dialect):
    outcome = Speaker(dialect).say(dialect.text_header + "Use <b> and {x}, é.", [EDIT])
    assert outcome.text == "Use <b> and {x}, é."


@pytest.mark.parametrize("name", NAMES)
def test_no_call_gets_past_a_ban(name):
    dialect = family(name).dialect
    text = family(name).calls_text([("edit_note", {"text": "hi"})])
    outcome = Speaker(dialect).say(text, [NOTE], tool_choice=ToolChoice("none"))
    assert outcome.calls == [] and (dialect.calls.sign or text.strip()) not in outcome.written


@each_dialect()
def test_json_output_is_held_to_its_schema(dialect):
    for seed in range(sweep(1, 4)):
        output = JsonOutput(PARAMETERS, strict=True)
        assert fits(json.loads(Speaker(dialect).say(Noise(seed), output=output).text))


@pytest.mark.parametrize("name", [name for name in NAMES if "gpt-oss" not in name])
def test_json_output_leaves_room_for_a_call(name):
    speaker, output = Speaker(family(name).dialect), JsonOutput({"type": "object"})
    calls = [("edit_note", {"text": "hi"})]
    assert speaker.say(spelled(name, calls), [NOTE], output=output).calls == calls
    answer = '{\n  "name": "<tool_call> x"\n}'
    assert speaker.say(speaker.dialect.text_header + answer, [NOTE], output=output).text == answer


ODD_PROPERTIES = [
    {"type": "string", "pattern": "\\S"},
    {"type": "string", "pattern": "^(?!x)a"},
    {"type": "string", "maxLength": 100000},
    {},
    {"$ref": "#"},
    {"$ref": "#/properties/a"},
    {"$ref": "#/nowhere"},
    {"type": "array", "uniqueItems": True},
    {"type": "string", "format": "path"},
    {"type": "text", "enum": 3},
    {"allOf": [{"type": "integer"}, {"minimum": 3}], "oneOf": [{}, {}]},
    {"const": "<|eos|>"},
]


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder", *sweep([], ["gemma-4", "lfm2"])])
def test_only_a_strict_schema_is_refused(name):
    speaker = Speaker(DIALECTS[name])
    schemas = [{"type": "object", "properties": {"a": odd}} for odd in ODD_PROPERTIES]
    schemas += [{"type": "string"}, {"minProperties": 1}, {"properties": 3, "required": "a"}]
    for schema in schemas:
        script = Script((), prefer=b")}/<\"'a")
        tools = [Tool("odd", parameters=schema)]
        assert speaker.say(script, tools, tool_choice=REQUIRED, max_tokens=400).steps, schema
    odd = Tool("odd", parameters={"properties": {"a": ODD_PROPERTIES[1]}}, strict=True)
    with pytest.raises(InvalidRequestError, match="'odd'"):
        speaker.say("", [EDIT, odd])


def test_a_tool_with_very_many_properties_is_held_in_their_order():
    properties = {f"p{n}": {"type": "boolean"} for n in range(70)}
    tool = Tool("f", parameters={"properties": properties, "required": ["p3", "p69"]})
    outcome = Speaker(DIALECTS["hermes"]).say(Noise(0), [tool], tool_choice=REQUIRED)
    assert {"p3", "p69"} <= outcome.calls[0][1].keys()
