"""A request's tools, and the words for those that come and go in mid-conversation."""

from typing import Any

import msgspec
from msgspec.structs import replace

from strata.api.limits import MAX_TOOLS, check_schema
from strata.api.omissions import Omissions
from strata.errors import InvalidRequestError
from strata.request import Tool, ToolChoice


class ToolSet:
    def __init__(self, omissions: Omissions) -> None:
        self.omissions = omissions
        self.by_name: dict[str, Tool] = {}
        # As each was last spelt out in a message.
        self._shown: dict[str, Tool] = {}
        self._withdrawn: set[str] = set()

    def add(
        self,
        name: str | None,
        description: str | None,
        parameters: dict[str, Any] | None,
        strict: bool | None = None,
        deferred: bool = False,
    ) -> None:
        """One that is listed at the top of the prompt stays there if it is defined again."""
        if not name:
            raise InvalidRequestError("a tool needs a name", "tools")
        schema = parameters or {"type": "object", "properties": {}}
        check_schema(schema, f"tools[{name[:100]}]")
        deferred &= name not in self.by_name or self.by_name[name].deferred
        self.by_name[name] = Tool(name, description or "", schema, bool(strict), deferred)
        if len(self.by_name) > MAX_TOOLS:
            raise InvalidRequestError(
                f"there are more tools than the limit of {MAX_TOOLS}", "tools"
            )

    def drop(self, type: str) -> None:
        """Leave out a tool that the provider would run, and refuse any other."""
        if self.omissions.table.admit("tools.type", type) is None:
            message = (
                f"tools.type {type!r:.60} is not supported: offer the model a function instead"
            )
            raise InvalidRequestError(message, "tools.type")
        self.omissions.add("tool", type, "a provider would run it, so the model is not offered it")

    def reveal(self, name: str) -> str:
        """A deferred tool's definition, for the place where the client first refers to it."""
        tool = self.by_name.get(name)
        if tool is None or not tool.deferred or name in self._shown:
            return f"Tool: {name}"
        return self._definition(tool)

    def offer(self, name: str) -> str:
        """Make a tool callable from here on, and say so."""
        if (tool := self.by_name.get(name)) is None:
            raise InvalidRequestError(f"the added tool {name!r:.100} is not defined", "tools")
        # With no tool at the top of the prompt, the template would not say how to call one.
        if all(other.deferred for other in self.by_name.values()):
            self.by_name[name] = replace(tool, deferred=False)
        self._withdrawn.discard(name)
        if self._shown.get(name) == tool:
            return f"Tool now available: {name}"
        return self._definition(tool)

    def withdraw(self, name: str) -> str:
        """Its definition stays where it is, so that the prompt before this point holds still."""
        if name in self._withdrawn:
            return ""
        self._withdrawn.add(name)
        return f"Tool no longer available: {name}"

    def narrowed(self, choice: ToolChoice) -> ToolChoice:
        """Without the tools that were withdrawn."""
        if not self._withdrawn:
            return choice
        names = tuple(name for name in choice.names or self.by_name if name not in self._withdrawn)
        if not names and choice.mode == "required":
            raise InvalidRequestError("tool_choice demands a tool that was removed", "tool_choice")
        return replace(choice, names=names) if names else ToolChoice("none")

    def _definition(self, tool: Tool) -> str:
        self._shown[tool.name] = tool
        fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        # Sorted, so that a client which shuffles the schema's keys does not edit the message.
        return f"Tool now available: {msgspec.json.encode(fields, order='sorted').decode()}"
