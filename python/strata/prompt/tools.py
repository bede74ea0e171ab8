"""Keeps the list of tools at the top of a prompt still, though clients shuffle it.

A set of tools is listed as it was first seen. Only the order of a schema's properties means
something, since a model writes its arguments in it: a new conversation follows the request there.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from strata.prompt.frontier import digest
from strata.request import Tool
from strata.store.records.store import RecordStore


def tool_digest(tool: Tool) -> bytes:
    """Equal for any order of keys."""
    shown = (tool.name, tool.description, tool.parameters)
    return digest(msgspec.json.encode(shown, order="sorted"))


def listing_key(tools: Sequence[Tool]) -> str:
    """Equal for any order of tools and of keywords, but not of properties."""
    shown = ((tool.name, tool.description, _in_order(tool.parameters)) for tool in tools)
    each = (digest(msgspec.json.encode(tool, order="sorted")) for tool in shown)
    return digest(*sorted(each)).hex()


def document_name(key: str) -> str:
    return f"tools/{key}"


def stored_tools(records: RecordStore, scope: bytes, key: str) -> list[Tool] | None:
    body = records.document(scope, document_name(key))
    return None if body is None else msgspec.json.decode(body, type=list[Tool])


def _in_order(schema: Any) -> Any:
    """With each table of properties as a list of pairs, which sorting keys leaves alone."""
    if isinstance(schema, list):
        return [_in_order(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    shown = {key: _in_order(value) for key, value in schema.items()}
    if isinstance(shown.get("properties"), dict):
        shown["properties"] = list(shown["properties"].items())
    return shown
