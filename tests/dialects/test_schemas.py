"""Schemas as pydantic, zod and OpenAPI write them, in each syntax for arguments."""

import json
import uuid
from datetime import date

import pytest

from strata.dialects import DIALECTS
from strata.dialects.grammar.patterns import has_too_many_states
from strata.dialects.grammar.strings import whole_match
from strata.errors import InvalidRequestError
from strata.request import JsonOutput, Tool, ToolChoice
from tests.dialects.families import FAMILIES, family
from tests.support.replies import Noise, Script, Speaker, each_dialect
from tests.support.sweeps import sweep

ONLY_F = ToolChoice("required", ("f",))
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SYNTAXES = ["hermes", "qwen3-coder", "gemma-4", "lfm2", *sweep([], ["glm-4.7", "deepseek-v4"])]
EVERY_SYNTAX = pytest.mark.parametrize("syntax", SYNTAXES)


def strict_tool(**properties):
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    return Tool("f", parameters=schema | {"type": "object"}, strict=True)


@each_dialect()
def test_a_strict_tool_may_take_no_arguments(dialect):
    outcome = Speaker(dialect).say(Noise(0), [strict_tool()], tool_choice=ONLY_F)
    assert outcome.calls == [("f", {})]


def test_a_tools_name_is_no_format():
    choice, tool = ToolChoice("required", ("{key}",)), Tool("{key}", parameters={"properties": {}})
    outcome = Speaker(DIALECTS["hermes"]).say(Noise(0), [tool], tool_choice=choice)
    assert outcome.calls == [("{key}", {})]


@EVERY_SYNTAX
def test_a_long_string_is_held_to_its_limits(syntax):
    tool = strict_tool(text={"type": "string", "minLength": 3, "maxLength": 300, "pattern": "a"})
    arguments = forced(syntax, tool)
    assert 3 <= len(arguments["text"]) <= 300 and "a" in arguments["text"]


def said(syntax, tool, arguments):
    """The calls that come back when a model writes one as its template would."""
    name = next(name for name, dialect in FAMILIES.items() if dialect == syntax)
    text = family(name).calls_text([("f", arguments)]).strip()
    return Speaker(DIALECTS[syntax]).say(text, [tool], max_tokens=400).calls


def forced(syntax, tool, seed=0):
    [(_, arguments)] = Speaker(DIALECTS[syntax]).say(Noise(seed), [tool], tool_choice=ONLY_F).calls
    return arguments


@EVERY_SYNTAX
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (STRING | {"nullable": True}, None),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, 2**60),
        (STRING | {"pattern": r"^/|\.py$"}, "/x"),
        (STRING | {"pattern": r"^/|\.py$"}, "a.py"),
        (STRING | {"pattern": r"(^a$)|(^[\w|]\d$)"}, "|7"),
        (STRING | {"format": "date-time"}, "2024-02-29T23:59:01.5+01:00"),
        (STRING | {"format": "email"}, "a.b+c@example.org"),
        ({"anyOf": [STRING, INTEGER]}, "1.5"),
        ({"anyOf": [STRING, INTEGER]}, 15),
        ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, "[1, 2]"),
        ({"enum": [f"c{n}" for n in range(2500)]}, "c7"),
    ],
)
def test_a_value_that_fits_comes_back_as_it_was_written(syntax, schema, value):
    assert said(syntax, strict_tool(a=schema), {"a": value}) == [("f", {"a": value})]


@EVERY_SYNTAX
def test_a_record_keeps_its_keys(syntax):
    schema = {"type": "object", "propertyNames": STRING, "additionalProperties": STRING}
    arguments = {"Content-Type": "x", "src/é1.py": "y"}
    assert said(syntax, Tool("f", parameters=schema, strict=True), arguments) == [("f", arguments)]


@EVERY_SYNTAX
def test_a_key_with_a_syntaxs_own_punctuation_can_be_given(syntax):
    tool = strict_tool(**{"dc:ids[]": {"type": "boolean"}})
    assert list(forced(syntax, tool)) == ["dc:ids[]"]


@EVERY_SYNTAX
def test_formats_and_digits_are_held(syntax):
    tool = strict_tool(
        id=STRING | {"format": "uuid"},
        day=STRING | {"format": "date"},
        code=STRING | {"pattern": r"^\d{8}$"},
    )
    for seed in range(sweep(1, 4)):
        arguments = forced(syntax, tool, seed)
        assert str(uuid.UUID(arguments["id"])) == arguments["id"].lower()
        assert date.fromisoformat("2024" + arguments["day"][4:])
        assert arguments["code"].isascii() and arguments["code"].isdigit()


@pytest.mark.parametrize("syntax", [*SYNTAXES, "minimax-m3", "an answer"])
@pytest.mark.parametrize(
    ("odd", "keyword"),
    [
        ({"type": "int"}, "/type"),
        ({"type": "integer", "maximum": -1e18}, "/maximum"),
        (STRING | {"pattern": "^(?!x)"}, "/pattern"),
        (STRING | {"pattern": "a.{20}$"}, "/pattern"),
        (STRING | {"format": "path"}, "/format"),
        (STRING | {"not": {"const": "a"}}, "/not"),
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, "/uniqueItems"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "/oneOf"),
        ({"$ref": "#/nowhere"}, "/$ref"),
        ("string", ""),
    ],
)
def test_what_cannot_be_held_is_named_and_the_rest_is_held(syntax, odd, keyword):
    properties = {"pattern": {"$ref": "#/$defs/code"}, "properties": odd}
    schema = {"type": "object", "properties": properties, "required": ["pattern"]}
    schema |= {"additionalProperties": False, "$defs": {"code": {"enum": ["ok"]}}}
    script = Script((), prefer=b'})/"')
    if syntax == "an answer":
        outcome = Speaker(DIALECTS["hermes"]).say(script, output=JsonOutput(schema, "f"))
        assert json.loads(outcome.text) == {"pattern": "ok"}
    else:
        speaker, tool = Speaker(DIALECTS[syntax]), Tool("f", parameters=schema)
        outcome = speaker.say(script, [tool], tool_choice=ONLY_F, max_tokens=400)
        assert outcome.calls == [("f", {"pattern": "ok"})]
    named = [(entry.schema, entry.path) for entry in outcome.sampled.unenforced]
    assert named == [("f", "/properties/properties" + keyword)]


@EVERY_SYNTAX
def test_a_strict_pattern_with_too_many_states_is_refused_before_the_reply(syntax):
    tool = strict_tool(text=STRING | {"pattern": "a.{20}$"})
    with pytest.raises(InvalidRequestError, match=r"at /properties/text/pattern: .* states"):
        Speaker(DIALECTS[syntax]).turn(Noise(0), None, [tool])


@pytest.mark.parametrize(
    ("pattern", "is_too_much"),
    [
        ("^[ab]*a[ab]{30}$", True),
        ("^id-.*(x|y)" + "." * 16, True),
        (r"[A-Z]\w{15}", True),
        ("(" * 2000, True),
        (r"^.*x[\w.-]{20}$", True),
        ("a.{4}$", False),
        ("^a.{2000}$", False),
        ("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", False),
        ("^.{1,64}@.{1,255}$", False),
        (r"^([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)+\p{L}{2,63}$", False),
        (r"^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$", False),
        (r"\d{4}-\d\d-\d\d", False),
        ("*)[{3,", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_patterns_whose_states_multiply_are_too_much(pattern, is_too_much):
    assert has_too_many_states(whole_match(pattern)) == is_too_much


@EVERY_SYNTAX
@pytest.mark.parametrize("keys", [["verdict", "reason"], ["reason", "verdict"]])
def test_required_properties_come_in_the_requests_order(syntax, keys):
    schema = {"properties": {key: {"type": "boolean"} for key in keys}, "required": sorted(keys)}
    for seed in range(3):
        assert list(forced(syntax, Tool("f", parameters=schema), seed)) == keys


@pytest.mark.parametrize("syntax", ["qwen3-coder", "gemma-4"])
def test_a_string_that_nothing_fits_is_no_dead_end(syntax):
    tool = Tool("f", parameters={"properties": {"a": STRING | {"pattern": "^ab$", "maxLength": 1}}})
    outcome = Speaker(DIALECTS[syntax]).say(Noise(0), [tool], tool_choice=ONLY_F)
    assert [entry.path for entry in outcome.sampled.unenforced] == ["/properties/a/maxLength"]
    assert len(outcome.calls) == 1


def test_an_answer_may_be_null_where_it_is_nullable():
    output = JsonOutput({"type": "object", "properties": {"a": STRING | {"nullable": True}}})
    assert Speaker(DIALECTS["hermes"]).say('{"a": null}', output=output).text == '{"a": null}'


def test_a_recursive_union_compiles_in_gemmas_own_quoting():
    node = {"$ref": "#/properties/a"}
    operators = [strict_tool(f={"const": str(n)}, l=node, r=node).parameters for n in range(8)]
    tool = strict_tool(a={"anyOf": [INTEGER, *operators]})
    arguments = {"a": {"f": "7", "l": 1, "r": 2}}
    assert said("gemma-4", tool, arguments) == [("f", arguments)]


@EVERY_SYNTAX
@pytest.mark.parametrize(
    ("parts", "allowed"),
    [
        ([{"enum": ["a", "b"]}, {"enum": list("bcdefg")}], ["b"]),
        ([INTEGER | {"minimum": 7, "maximum": 7}, {"minimum": 0, "maximum": 999}], [7]),
        ([INTEGER | {"minimum": 1, "maximum": 2}, {"type": ["number", "string"]}], [1, 2]),
        ([STRING | {"enum": ["a"]}, {"anyOf": [STRING, {"type": "null"}]}], ["a"]),
    ],
)
@pytest.mark.parametrize("is_at_the_top", [False, True])
def test_a_keyword_that_two_parts_give_is_held_to_both(syntax, parts, allowed, is_at_the_top):
    tool = strict_tool(a={"allOf": parts})
    if is_at_the_top:
        each = [strict_tool(a=part).parameters for part in parts]
        tool = Tool("f", parameters={"allOf": each}, strict=True)
    assert all(forced(syntax, tool, seed)["a"] in allowed for seed in range(3))


@pytest.mark.parametrize("syntax", ["qwen3-coder", "gemma-4"])
def test_a_second_pattern_that_a_syntax_cannot_hold_is_named(syntax):
    tool = strict_tool(a={"allOf": [STRING | {"pattern": "^[ab]$"}, {"pattern": "^[bc]$"}]})
    speaker, path = Speaker(DIALECTS[syntax]), "/properties/a/allOf/1/pattern"
    outcome = speaker.say(Noise(0), [Tool("f", parameters=tool.parameters)], tool_choice=ONLY_F)
    assert [entry.path for entry in outcome.sampled.unenforced] == [path]
    with pytest.raises(InvalidRequestError, match=path):
        speaker.say(Noise(0), [tool])
