"""Text from a model's own template: a whole conversation, or only what follows a known turn."""

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal

import msgspec
from cachetools import LRUCache, cached
from msgspec.structs import replace

from strata.dialects import DIALECTS
from strata.errors import StartupError
from strata.request import Conversation, Message, Tool
from strata.settings import MIB, Settings
from strata.system.pacing import pace
from strata.template.effort import with_known_effort
from strata.template.escaping import PromptTokenizer, any_of, placeholder
from strata.template.jinja import Template, TemplateRefusalError
from strata.template.probing import ANSWER, DAY, HISTORY, QUESTION, TOOL, probe, tool_round
from strata.template.shaping import Shaper, flattened
from strata.template.style import THINKING_SWITCHES, Style, options_of, probe_style
from strata.tokens import Vocabulary

# How a turn's thinking stands at the point where its sampled tokens are left.
# After a prefill, the client's own text is among them.
ThinkingState = Literal["open", "closed", "none", "prefilled"]
# What must come before a turn for its tail to be rendered right. The real tools go with the system.
_TailNeeds = Literal["nothing", "system", "history"]

UNREADABLE = (
    "the chat template has a syntax for tool calls that Strata does not know; the model is asked "
    "for Hermes JSON instead, which it may follow badly"
)
_OPENING_CHARS = 80
_STYLES_BYTES = 4 * MIB


@dataclass(frozen=True, slots=True)
class Frame:
    """What a rendering depends on, beside its messages."""

    tools: Sequence[Tool]
    style: Style
    today: date


class ChatFormat:
    def __init__(self, vocabulary: Vocabulary, source: str, dialect_name: str | None) -> None:
        self.source, self.prints_date = source, "strftime_now" in source
        self._template = Template(source, vocabulary.bos_text, vocabulary.eos_text)
        override = DIALECTS[dialect_name] if dialect_name else None
        self.traits = probe(self._template, PromptTokenizer(vocabulary, (), source), override)
        self.dialect = self.traits.dialect
        self.warning = UNREADABLE if self.traits.is_unreadable else None
        self.tokenizer = PromptTokenizer(vocabulary, self.dialect.markers, source)
        self.fingerprint = blake2b(
            vocabulary.fingerprint + f"{self.dialect.name}\0{source}".encode(), digest_size=16
        ).digest()
        self._shaper = Shaper(self.traits, self.tokenizer)
        self._sentinel = placeholder()
        ends = {vocabulary.piece(token).decode(errors="replace") for token in vocabulary.end_tokens}
        self._turn_end = any_of(filter(None, ends | set(self.dialect.turn_ends)))
        styles: LRUCache[Any, Style] = LRUCache(_STYLES_BYTES, _size_bytes)
        self._style_for = cached(styles, lock=threading.Lock())(self._probe_style)
        self._tail_after_calls = self._probe_tail(tool_round(3))
        self._tail_after_answer = self._probe_tail([ANSWER, QUESTION])

    def style(self, conversation: Conversation) -> Style:
        return self._style_for(msgspec.json.encode(options_of(conversation), order="sorted"))

    def whole(self, messages: Sequence[Message], frame: Frame) -> str:
        setting = frame.tools, frame.style.options, frame.today
        return self._render(messages, *setting, True, thinks=frame.style.thinks)

    def tail(self, messages: Sequence[Message], turn: int, frame: Frame) -> str | None:
        """From the end-of-turn marker of `messages[turn]` through the generation prompt.

        None where the template gives that turn no end to go on from.
        """
        needs = self._tail_after_calls if messages[turn].calls else self._tail_after_answer
        return needs and self._tail(messages, turn, frame, needs)

    def visible_part(self, turn: Message, thinking: ThinkingState, frame: Frame) -> str | None:
        """A turn's text and calls as they follow its thinking, without the end-of-turn marker."""
        if thinking == "prefilled":
            return None
        setting = [TOOL] if turn.calls else [], frame.style.options, frame.today
        shown = replace(turn, reasoning="" if thinking == "none" else self._sentinel)
        try:
            text = self._render([QUESTION, shown], *setting, False)
            head = self._render([QUESTION], *setting, True) if thinking == "none" else ""
        except TemplateRefusalError:
            return None
        if thinking == "none":
            found, rest = text.startswith(head), text[len(head) :]
            return self._before_end(rest) if found else None
        thought_end, closer, rest = text.partition(self._sentinel)[2].partition(
            self.dialect.think_close or self._sentinel
        )
        # A template that has no place for text beside a call would put it into the thinking.
        if not closer or thought_end.strip():
            return None
        return (thought_end + closer if thinking == "open" else "") + self._before_end(rest)

    def opening(self, text: str, frame: Frame) -> str:
        """The generation prompt at the end of a rendering."""
        fitting = [opening for opening in frame.style.openings if text.endswith(opening)]
        # Some templates take a switch such as `/no_think` from the messages.
        return max(fitting, key=len) if fitting else text[-_OPENING_CHARS:]

    def _before_end(self, text: str) -> str:
        end = self._turn_end.search(text)
        return text[: end.start()] if end else text

    def _tail(
        self, messages: Sequence[Message], index: int, frame: Frame, needs: _TailNeeds
    ) -> str | None:
        before, turn, after = messages[:index], messages[index], messages[index + 1 :]
        if needs == "nothing":
            before = [QUESTION]
            frame = Frame([TOOL] if frame.tools else [], frame.style, frame.today)
        elif needs == "system":
            before = [*(message for message in messages[:1] if message.role == "system"), QUESTION]
        if len(turn.calls) > 1 and not self.traits.parallel_calls:
            return None
        # The stand-in keeps the calls: without them Gemma 4 drops the results and gpt-oss raises.
        marked = f'{{"value": "{self._sentinel}"}}'
        calls = tuple(
            replace(call, arguments=marked if number == len(turn.calls) else "{}")
            for number, call in enumerate(turn.calls, 1)
        )
        stand_in = Message("assistant", "" if calls else self._sentinel, calls=calls)
        rest = self.whole([*before, stand_in, *after], frame).partition(self._sentinel)[2]
        if after and after[0].role != ("tool" if calls else "user"):
            # In GLM the next role's marker ends a turn, and only the usual ones are end tokens.
            setting = frame.tools, frame.style.options, frame.today
            alone = self._render([*before, stand_in], *setting, False).partition(self._sentinel)[2]
            if not self._turn_end.search(alone):
                return rest[len(alone) :] if rest.startswith(alone) else None
        end = self._turn_end.search(rest)
        return rest[end.start() :] if end else None

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        options: dict[str, Any],
        today: date,
        generation_prompt: bool,
        *,
        thinks: bool = False,
    ) -> str:
        def render(messages: Sequence[Message], tools: Sequence[Tool]) -> str:
            variables = options | self._shaper.variables(messages, tools, thinks=thinks)
            variables["add_generation_prompt"] = generation_prompt
            return self._template.render(variables, today)

        def acceptable(tool: Tool) -> Tool:
            try:
                render([QUESTION], [tool])
            except TemplateRefusalError:
                return flattened(tool)
            return tool

        try:
            return render(messages, tools)
        except TemplateRefusalError:
            # Templates that walk a schema raise on valid ones, such as an enum of integers.
            return render(messages, [acceptable(tool) for tool in tools])

    def _probe_style(self, encoded_options: bytes) -> Style:
        pace(len(encoded_options))
        given = msgspec.json.decode(encoded_options)
        options = {name: self.tokenizer.escape_json(value) for name, value in given.items()}
        thinking = self.dialect.thinking

        def render(messages: Sequence[Message], generation_prompt: bool, **changes: bool) -> str:
            return self._render(messages, [TOOL], options | changes, DAY, generation_prompt)

        off = dict(thinking.off_options) if thinking and not options["enable_thinking"] else {}
        options = off | options
        options = with_known_effort(
            options, self.source, lambda tried: self._render([QUESTION], [TOOL], tried, DAY, True)
        )
        # Some templates put their markers together from parts.
        known = self.source + render([QUESTION, *tool_round(1)], True)
        thinks = thinking is not None and thinking.close in known and not off
        if thinks and not options["enable_thinking"]:
            # A template with no switch leaves the model thinking, whatever the request says.
            switched_on = dict.fromkeys(THINKING_SWITCHES, True)
            thinks = render([QUESTION], True) == render([QUESTION], True, **switched_on)
        return probe_style(options, render, thinks, self.tokenizer)

    def _probe_tail(self, ending: list[Message]) -> _TailNeeds | None:
        frame = Frame([replace(TOOL, name="other_tool"), TOOL], self.style(Conversation(())), DAY)
        messages, index = [*HISTORY, *ending], len(HISTORY)
        tail = self._tail(messages, index, frame, "history")
        # Then the end marker that was found belongs to a later message.
        if tail is None or ending[1].text not in tail:
            return None
        if self._tail(messages, index, frame, "nothing") == tail:
            return "nothing"
        return "system" if self._tail(messages, index, frame, "system") == tail else "history"


def _size_bytes(style: Style) -> int:
    """Decoded JSON can take many times the room of its text."""
    return 32 * len(json.dumps(style.options))


def load_format(vocabulary: Vocabulary, source: str | None, settings: Settings) -> ChatFormat:
    """`source` is the model's own template, which the settings may replace."""
    source = settings.chat_template or source
    if settings.chat_template_file is not None:
        source = _read_template(settings.chat_template_file)
    if not source:
        raise StartupError("the model has no chat template; give one with --chat-template-file")
    if settings.dialect is not None and settings.dialect not in DIALECTS:
        raise StartupError(f"unknown dialect {settings.dialect!r}; known: {', '.join(DIALECTS)}")
    try:
        return ChatFormat(vocabulary, source, settings.dialect)
    except TemplateRefusalError as error:
        raise StartupError(f"a plain conversation cannot be rendered: {error}") from None


def _read_template(path: Path) -> str:
    try:
        raw = path.read_bytes()
        # Windows editors write a byte-order mark, and sometimes UTF-16.
        source = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read the chat template {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(
            f"the chat template {path} is not UTF-8 text: save it as UTF-8"
        ) from None
    if "\0" in source:
        raise StartupError(
            f"the chat template {path} holds NUL bytes, as UTF-16 with no byte-order mark does: "
            "save it as UTF-8"
        )
    if not source.strip():
        raise StartupError(f"the chat template {path} is empty")
    # White space that an editor leaves after the last tag would end up in every prompt.
    return source.rstrip() if source.rstrip().endswith("%}") else source
