"""Tells the model what its answer must look like. A grammar alone leaves it to guess the keys."""

import json

from strata.request import Request

_ANY_JSON: tuple[dict[str, str], ...] = ({}, {"type": "object"})


def answer_note(request: Request) -> str:
    """Text for the end of the prompt; empty if there is no schema to show."""
    output = request.output
    if output is None or output.schema in _ANY_JSON or request.tool_choice.mode == "required":
        return ""
    schema = json.dumps(output.schema, ensure_ascii=False)
    lines = (output.description, "Give your final answer as JSON that fits this schema:", schema)
    return "\n".join(filter(None, lines))
