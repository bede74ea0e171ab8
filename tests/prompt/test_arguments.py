import pytest

from strata.prompt.arguments import same_arguments
from strata.template.arguments import parse_arguments

SCHEMA = {
    "properties": {
        "text": {"type": "string"},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "force": {"type": "boolean", "default": False},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"edit": {"properties": {"all": {"type": "boolean", "default": False}}}},
}


@pytest.mark.parametrize(
    ("sampled", "replayed"),
    [
        ('{"text":"é","count":1}', '{ "count": 1.0, "text": "\\u00e9" }'),
        ('{"count":"9000"}', '{"count":9000}'),
        ('{"text":12}', '{"text":"12"}'),
        ('{"force":"true"}', '{"force":true}'),
        ("{}", '{"force":false}'),
        ('{"edits":[{}]}', '{"edits":[{"all":false}]}'),
        ("{}", ""),
    ],
)
def test_respelled_arguments_are_the_same(sampled, replayed):
    assert same_arguments(sampled, replayed, SCHEMA)


@pytest.mark.parametrize(
    ("sampled", "replayed"),
    [
        ('{"text":"a "}', '{"text":"a"}'),
        ('{"text":"1.0"}', '{"text":"1"}'),
        ('{"text":"007"}', '{"text":7}'),
        ('{"text":"12"}', '{"text":12}'),
        ('{"count":1}', '{"count":true}'),
        ("{}", '{"force":0}'),
        ("{}", '{"force":true}'),
        ("{}", '{"loop":1}'),
        ('{"force":false}', "{}"),
        ('{"edits":[1,2]}', '{"edits":[2,1]}'),
        ('{"count":9007199254740993}', '{"count":9007199254740992}'),
    ],
)
def test_anything_else_is_an_edit(sampled, replayed):
    assert not same_arguments(sampled, replayed, SCHEMA)


@pytest.mark.parametrize("text", ['{"path": "a', "[1]", '{"a":' * 5000 + "1" + "}" * 5000])
def test_what_is_no_usable_object_is_kept_whole(text):
    assert parse_arguments(text) == {"raw_arguments": text}
