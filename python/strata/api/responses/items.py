"""The kinds of output item: how each looks, and the stream events between `added` and `done`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import msgspec

from strata.api.responses.builtin import BUILTINS
from strata.api.responses.compaction import packed
from strata.api.responses.tools import Declared, custom_input
from strata.api.turn_ids import item_id, signature
from strata.api.writer import Json

# An event's type without `response.`, and its own fields.
Steps = Iterator[tuple[str, Json]]


class OutputItem(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, turn_id: str, index: int) -> None:
        self.turn_id = turn_id
        self.index = index
        self.id = item_id(self.id_prefix, turn_id, index)
        self.status = "in_progress"
        self.parts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.parts)

    def wire(self) -> Json:
        return {"id": self.id, "status": self.status} | self.fields()

    @abstractmethod
    def fields(self) -> Json: ...

    def opened(self) -> Steps:
        yield from ()

    def grown(self, text: str) -> Steps:
        yield from ()

    def closed(self) -> Steps:
        yield from ()


class _ContentItem(OutputItem):
    """An item with one content part."""

    part_type: ClassVar[str]
    part_extras: ClassVar[Json] = {}
    event_extras: ClassVar[Json] = {}

    def part(self) -> Json:
        return {"type": self.part_type, "text": self.text} | self.part_extras

    def content(self) -> list[Json]:
        return [self.part()] if self.parts else []

    def opened(self) -> Steps:
        yield "content_part.added", {"content_index": 0, "part": self.part()}

    def grown(self, text: str) -> Steps:
        yield f"{self.part_type}.delta", {"content_index": 0, "delta": text} | self.event_extras

    def closed(self) -> Steps:
        yield f"{self.part_type}.done", {"content_index": 0, "text": self.text} | self.event_extras
        yield "content_part.done", {"content_index": 0, "part": self.part()}


class MessageItem(_ContentItem):
    id_prefix = "msg"
    part_type = "output_text"
    part_extras: ClassVar[Json] = {"annotations": [], "logprobs": []}
    event_extras: ClassVar[Json] = {"logprobs": []}

    def fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self.content()}


class ReasoningItem(_ContentItem):
    id_prefix = "rs"
    part_type = "reasoning_text"

    def fields(self) -> Json:
        return {
            "type": "reasoning",
            "summary": [],
            "content": self.content(),
            "encrypted_content": signature(self.turn_id),
        }


class SummarisedReasoningItem(ReasoningItem):
    """The reasoning is its own summary: clients that ask for one show nothing else."""

    def fields(self) -> Json:
        return super().fields() | {"summary": [self._summary()] if self.parts else []}

    def opened(self) -> Steps:
        yield from super().opened()
        yield "reasoning_summary_part.added", {"summary_index": 0, "part": self._summary()}

    def grown(self, text: str) -> Steps:
        yield from super().grown(text)
        yield "reasoning_summary_text.delta", {"summary_index": 0, "delta": text}

    def closed(self) -> Steps:
        yield from super().closed()
        yield "reasoning_summary_text.done", {"summary_index": 0, "text": self.text}
        yield "reasoning_summary_part.done", {"summary_index": 0, "part": self._summary()}

    def _summary(self) -> Json:
        return {"type": "summary_text", "text": self.text}


class CompactionItem(OutputItem):
    id_prefix = "cmp"

    def wire(self) -> Json:
        return {"id": self.id} | self.fields()

    def fields(self) -> Json:
        return {"type": "compaction", "encrypted_content": packed(self.text)}


class CallItem(OutputItem):
    def __init__(self, turn_id: str, index: int, call_id: str, tool: Declared) -> None:
        super().__init__(turn_id, index)
        self.call: Json = {"call_id": call_id, "name": tool.name}
        if tool.namespace:
            self.call["namespace"] = tool.namespace


class FunctionCallItem(CallItem):
    id_prefix = "fc"

    def fields(self) -> Json:
        return {"type": "function_call", **self.call, "arguments": self.text}

    def grown(self, text: str) -> Steps:
        yield "function_call_arguments.delta", {"delta": text}

    def closed(self) -> Steps:
        yield "function_call_arguments.done", {"name": self.call["name"], "arguments": self.text}


class CustomCallItem(CallItem):
    """Its input comes in one piece at the end, since the model writes it inside JSON."""

    id_prefix = "ctc"

    def fields(self) -> Json:
        text = custom_input(self.text) if self.status == "completed" else ""
        return {"type": "custom_tool_call", **self.call, "input": text}

    def closed(self) -> Steps:
        text = custom_input(self.text)
        yield "custom_tool_call_input.delta", {"delta": text}
        yield "custom_tool_call_input.done", {"input": text}


class BuiltinCallItem(CallItem):
    """Its arguments come whole, in the finished item."""

    id_prefix = "call"

    def __init__(self, turn_id: str, index: int, call_id: str, tool: Declared) -> None:
        super().__init__(turn_id, index, call_id, tool)
        self._type, self._builtin = tool.type, BUILTINS[tool.type]
        self.id = item_id(self._builtin.id_prefix, turn_id, index)

    def fields(self) -> Json:
        builtin = self._builtin
        arguments = msgspec.json.decode(self.text) if self.status == "completed" else {}
        head = {"type": f"{self._type}_call", "call_id": self.call["call_id"]}
        return head | builtin.extras | {builtin.field: builtin.defaults | arguments}


def call_item(turn_id: str, index: int, call_id: str, tool: Declared) -> CallItem:
    kinds: dict[str, type[CallItem]] = {"function": FunctionCallItem, "custom": CustomCallItem}
    return kinds.get(tool.type, BuiltinCallItem)(turn_id, index, call_id, tool)
