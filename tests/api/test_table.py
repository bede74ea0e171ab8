"""table.toml against the SDKs, llama-server, the structs and the docs.

`python -m tests.api.test_table` writes the table into docs/api.md.
"""

import re
from importlib import import_module
from typing import Literal, get_args, get_origin

import pytest
from msgspec import inspect
from typing_extensions import get_type_hints, is_typeddict

from strata.api.chat.request import ChatBody
from strata.api.completions import CompletionBody
from strata.api.infill import InfillBody
from strata.api.messages.wire import MessagesBody
from strata.api.responses.wire import ResponsesBody
from strata.api.table import ENTRY, ROWS, Table
from strata.errors import InvalidRequestError
from tests.api.wire import PATHS, TOOLS, body, parse
from tests.support.assets import ROOT, llama_cpp_source

BODIES = {
    "chat": ChatBody,
    "responses": ResponsesBody,
    "messages": MessagesBody,
    "completions": CompletionBody,
    "infill": InfillBody,
}
SDK_PARAMS = {
    "openai.types.chat.completion_create_params": "chat",
    "openai.types.completion_create_params": "completions",
    "openai.types.responses.response_create_params": "responses",
    "openai.types.beta.response_create_params": "responses",
    "anthropic.types.message_create_params": "messages",
    "anthropic.types.beta.message_create_params": "messages",
}
# Keys whose values the table lists under another key.
SAME_AS = {
    **dict.fromkeys(("system", "output", "summary"), "content"),
    **dict.fromkeys(("definition", "reference", "remove"), "tools"),
    "output_format": "format",
}
DOCS = ROOT / "docs/api.md"


def leaves(hint):
    if get_origin(hint) is Literal or not get_args(hint):
        yield hint
    else:
        for inner in get_args(hint):
            yield from leaves(inner)


def sdk_names(params, table, key=None, seen=None):
    """Every name in a TypedDict, and in those that it holds, wherever the table says `read`."""
    seen = set() if seen is None else seen
    if (params, key) in seen:
        return
    seen.add((params, key))

    def is_read(name):
        return (row := table.row(name)) and row.treatment == "read"

    hints = get_type_hints(params)
    kinds = [f"{key}.type={kind}" for t in leaves(hints.pop("type", None)) for kind in get_args(t)]
    yield from kinds
    if kinds and not any(map(is_read, kinds)):
        return
    for field, hint in hints.items():
        yield (name := f"{key}.{field}" if key else field)
        for inner in filter(is_typeddict, leaves(hint)) if is_read(name) else ():
            yield from sdk_names(inner, table, SAME_AS.get(field, field), seen)


def struct_names(kind, key=None, seen=None):
    seen = set() if seen is None else seen
    if isinstance(kind, inspect.StructType) and (kind.cls, key) not in seen:
        seen.add((kind.cls, key))
        for field in kind.fields:
            yield f"{key}.{field.name}" if key else field.name
            yield from struct_names(field.type, SAME_AS.get(field.name, field.name), seen)
    for inner in (*getattr(kind, "types", ()), *filter(None, [getattr(kind, "item_type", None)])):
        yield from struct_names(inner, key, seen)


@pytest.mark.parametrize("module", SDK_PARAMS)
def test_the_table_has_every_name_of_the_sdks(module):
    table = Table(SDK_PARAMS[module])
    (params,) = (v for k, v in vars(import_module(module)).items() if k.endswith("ParamsStreaming"))
    names = set(sdk_names(params, table))
    assert {"model", "stream"} < names
    assert sorted(name for name in names if not table.row(name)) == []


def test_the_table_has_every_field_of_llama_server():
    folder = llama_cpp_source() / "tools/server"
    # Its fields for speech come after those for completions.
    schema = (folder / "server-schema.cpp").read_text().partition("eval_llama_cmpl_schema(")[0]
    chat = (folder / "server-common.cpp").read_text().partition("oaicompat_chat_params_parse(")[2]
    names = {
        *re.findall(r'^ +(?:add\(\(new field_\w+|->add_alias)\("([\w.]+)"', schema, re.MULTILINE),
        *re.findall(r'(?:json_value\(body, |body\.contains\()"(\w+)"', chat.partition("\n}")[0]),
    }
    assert {"dry_base", "thinking_budget_tokens"} < names
    table = Table("chat")
    assert sorted(name for name in names if not table.row(name)) == []


@pytest.mark.parametrize("protocol", BODIES)
def test_a_field_is_called_read_only_if_a_struct_has_it(protocol):
    rows, ours = Table(protocol).rows, set(struct_names(inspect.type_info(BODIES[protocol])))
    read = {n for n, row in rows.items() if row.treatment == "read" and not re.search("[=*]", n)}
    # Completions have no parts, and the rest are passed on inside a plain object.
    untyped = r"(image_url|environment|skills)\." if protocol in PATHS else r"\w+\."
    assert sorted(name for name in read - ours if not re.match(untyped, name)) == []
    assert sorted(name for name in ours - rows.keys() if "." not in name) == []


def with_name(protocol, name):
    """A body that has what a refused entry of the table names."""
    field, is_other, value = re.fullmatch(r"([\w.]+)(!?)=?(.*)", name.replace("*", "x")).groups()
    value = 7 if is_other or not value else value
    key, _, inner = field.partition(".")
    entry = {inner: value}
    if key == "content":
        return body(protocol, [{"type": "tool_result"} | entry])
    if key == "tool_calls":
        return body(protocol, messages=[{"role": "assistant", "tool_calls": [entry]}])
    listed = [entry] if key in ("input", "tools") else entry
    return body(protocol, **{key: listed if inner else value})


@pytest.mark.parametrize("protocol", PATHS)
def test_what_the_table_refuses_is_refused_by_name(protocol):
    refused = [(n, row) for row in ROWS if row.treatment == "refused" for n in row.names(protocol)]
    assert len(refused) > 30
    for name, row in refused:
        with pytest.raises(InvalidRequestError) as refusal:
            parse(protocol, with_name(protocol, name))
        field = re.split("!?=", name)[0]
        assert refusal.value.param == field
        assert str(refusal.value).startswith(field) and str(refusal.value).endswith(row.why)


@pytest.mark.parametrize("protocol", PATHS)
def test_each_field_that_the_table_drops_is_named(protocol):
    names = [n for row in ROWS if row.treatment == "dropped" for n in row.names(protocol)]
    fields = [name.partition("!=")[0] for name in names if ".type=" not in name]
    assert len(fields) > 8
    for field in [*fields, "unheard_of"]:
        key, _, inner = field.partition(".")
        entry = {inner: "x"}
        given = {
            "content": body(protocol, [{"type": "image"} | entry]),
            "image_url": body(protocol, [{"type": "image_url", "image_url": entry}]),
            "messages": body(protocol, messages=[{"role": "user"} | entry]),
            "input": body(protocol, input=[{"type": "shell_call_output"} | entry]),
            "tools": body(protocol, tools=[TOOLS[protocol][0] | entry]),
        }.get(key) or body(protocol, **{key: entry if inner else {}})
        assert [o.name for o in parse(protocol, given).omitted if o.kind == "field"] == [field]


def test_what_changes_nothing_is_not_named():
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA", "detail": "auto"}
    idle = {"truncation": "disabled", "context_management": [], "unheard_of": None, "user": "me"}
    given = body("responses", [image], **idle, **{"speculative.n_max": 3})
    assert parse("responses", given, sees_images=True).omitted == ()


def test_a_refused_field_passes_with_its_default():
    order = "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature"
    defaults = {
        **{"n": 1, "min_keep": 0, "adaptive_target": -1.0, "lora": [], "n_probs": 0, "audio": None},
        **{"samplers": order.split(), "reasoning_format": "auto", "modalities": ["text"]},
    }
    plain = body("chat")
    assert parse("chat", plain | defaults) == parse("chat", plain)


def documented(names):
    entries = (
        f"`{start}{{{', '.join(ends.split())}}}`" if ends else f"`{start}`"
        for start, ends in ENTRY.findall(names)
    )
    return ", ".join(entries)


def reference():
    lines = ["| Treatment | Where | Names |", "|---|---|---|"]
    for row in ROWS:
        head = f"**{row.treatment.capitalize()}**{row.why and ': '}{row.why}"
        for place in ("all", *BODIES):
            if names := getattr(row, place):
                lines.append(f"| {head} | {place.capitalize()} | {documented(names)} |")
                head = ""
    return "\n".join(lines) + "\n"


def docs_with_reference():
    return re.sub(r"\| Treatment \|.*\n(\|.*\n)*", lambda _: reference(), DOCS.read_text())


def test_the_docs_have_the_table():
    assert reference() in DOCS.read_text() == docs_with_reference()


if __name__ == "__main__":
    DOCS.write_text(docs_with_reference())
