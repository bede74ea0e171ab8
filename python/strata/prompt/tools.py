"""Keeps the list of tools at the top of a prompt still, though clients shuffle it.

A set of tools is listed as it was first seen. Only the order of a schema's properties means
something, since a model writes its arguments in it: a new conversation follows the request there.
"""

import json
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
    text = json.dumps([(tool.name, tool.description, tool.parameters) for tool in tools])
    shown = json.loads(text, object_hook=_in_order)
    each = (digest(msgspec.json.encode(tool, order="sorted")) for tool in shown)
    return digest(*sorted(each)).hex()


def document_name(key: str) -> str:
    return f"tools/{key}"


def stored_tools(records: RecordStore, scope: bytes, key: str) -> list[Tool] | None:
    body = records.document(scope, document_name(key))
    return None if body is None else msgspec.json.decode(body, type=list[Tool])


def _in_order(schema: dict[str, Any]) -> dict[str, Any]:
    """With its table of properties as a list of pairs, which sorting keys leaves alone."""
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = list(schema["properties"].items())
    return schema
