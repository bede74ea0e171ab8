"""What a reply must look like: which tools it calls, and the JSON that its text holds."""

from typing import Any, Literal

from msgspec import Struct

from strata.api.limits import check_schema
from strata.errors import InvalidRequestError
from strata.request import JsonOutput, ToolChoice

_MODES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "required": "required",
    "any": "required",
}


class OutputFormat(Struct, kw_only=True):
    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def output(self, param: str) -> tuple[str, JsonOutput | None]:
        if self.type == "text":
            return param, None
        if self.schema is None and self.type == "json_schema":
            raise InvalidRequestError(f"{param} needs a schema", param)
        schema = {"type": "object"} if self.schema is None else self.schema
        check_schema(schema, param)
        name, description = self.name or "response", self.description or ""
        return param, JsonOutput(schema, name, bool(self.strict), description)


PLAIN_TEXT = OutputFormat(type="text")


def tool_choice(mode: str | None, names: list[str], parallel: bool | None) -> ToolChoice:
    if (known := _MODES.get(mode or "auto")) is None:
        raise InvalidRequestError(f"unknown tool_choice {mode!r:.40}", "tool_choice")
    if not all(names):
        raise InvalidRequestError("tool_choice must name a tool of the client's", "tool_choice")
    return ToolChoice(known, tuple(names), parallel is not False)
