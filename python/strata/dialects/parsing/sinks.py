"""Where calls go as they are read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from strata.events import BrokenCall, Repair


class CallSink(Protocol):
    def start_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...

    def finish_arguments(self, unclosed: str) -> None:
        """The call is written, though what follows may yet break it. `unclosed` ends its run."""

    def end_call(self, label: str) -> None:
        """`label` is the id or number that the model gave the call, if any."""

    def add_slip(self, slip: Repair | BrokenCall) -> None: ...


class Sink(CallSink, Protocol):
    def add_reasoning(self, text: str) -> None: ...

    def add_text(self, text: str) -> None: ...


@dataclass
class BufferedCalls:
    """Holds calls that may yet turn out to be text."""

    # Of the last call.
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    # Of every slip.
    kinds: set[str] = field(default_factory=set)
    _steps: list[Callable[[CallSink], None]] = field(default_factory=list)

    def start_call(self, name: str) -> None:
        self.name, self.arguments = name, []

    def add_arguments(self, text: str) -> None:
        self.arguments.append(text)

    def finish_arguments(self, unclosed: str) -> None:
        pass

    def end_call(self, label: str) -> None:
        name, arguments = self.name, "".join(self.arguments)

        def play(sink: CallSink) -> None:
            sink.start_call(name)
            sink.add_arguments(arguments)
            sink.finish_arguments("")
            sink.end_call(label)

        self._steps.append(play)

    def add_slip(self, slip: Repair | BrokenCall) -> None:
        self.kinds.add(slip.kind)
        self._steps.append(lambda sink: sink.add_slip(slip))

    def play(self, sink: CallSink) -> None:
        for step in self._steps:
            step(sink)
