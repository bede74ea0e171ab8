"""Learn what a template can do, and which dialect it speaks, by rendering small conversations."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import product

from strata.dialects import FALLBACK, Dialect
from strata.dialects.detection import detect, detect_by_instructions, detect_by_tokens
from strata.dialects.dialect import Thinking
from strata.errors import StartupError
from strata.request import Message, Tool, ToolCall
from strata.template.escaping import PromptTokenizer
from strata.template.jinja import Template, TemplateRefusalError
from strata.template.shaping import IdForm, Shaper, Traits

UNREADABLE = (
    "the chat template has a syntax for tool calls that Strata does not know; the model is asked "
    "for Hermes JSON instead, which it may follow badly"
)
DAY = date(2025, 1, 1)
TOOL = Tool(
    "probe_tool",
    "ProbeDescription",
    {
        "type": "object",
        "properties": {"probe_key": {"type": "string", "description": "A key."}},
        "required": ["probe_key"],
    },
)
SYSTEM = Message("system", "ProbeSystem")
QUESTION = Message("user", "ProbeQuestion")
FOLLOW_UP = Message("user", "ProbeFollowUp")
ANSWER = Message("assistant", "ProbeAnswer", reasoning="ProbeConclusion")
_LATE_SYSTEM = Message("system", "ProbeReminder")
# The second is that of the GGUFs of SmolLM3 which were made before its template took `tools`.
_TOOLS_VARIABLES = ("tools", "xml_tools")
# Shows that tool instructions say how to write a call, in whatever syntax.
_SYNTAX_TALK = re.compile(r"call|invoke|format|respond|reply|return|action", re.IGNORECASE)
_ID_FORMS: tuple[IdForm, ...] = ("any", "nine_characters")


def tool_round(*numbers: int) -> list[Message]:
    """A turn with one call for each number, and the results."""
    calls = tuple(
        ToolCall(f"call_probe{n}", TOOL.name, f'{{"probe_key": "ProbeValue{n}"}}') for n in numbers
    )
    results = (
        Message("tool", f"ProbeResult{n}", call_id=call.id)
        for n, call in zip(numbers, calls, strict=True)
    )
    return [Message("assistant", reasoning="ProbeThought", calls=calls), *results]


HISTORY = [SYSTEM, QUESTION, *tool_round(1), ANSWER, FOLLOW_UP, *tool_round(2)]


@dataclass(frozen=True)
class Findings:
    traits: Traits
    dialect: Dialect
    warning: str | None = None


@dataclass(frozen=True)
class _Prober:
    template: Template
    tokenizer: PromptTokenizer

    def render(self, traits: Traits, messages: Sequence[Message], *tools: Tool) -> str:
        variables = Shaper(traits, self.tokenizer).variables(messages, tools, thinks=True)
        options = {"add_generation_prompt": True, "enable_thinking": True}
        return self.template.render(variables | options, DAY)

    def attempt(self, traits: Traits, messages: Sequence[Message], *tools: Tool) -> str:
        try:
            return self.render(traits, messages, *tools)
        except TemplateRefusalError:
            return ""

    def shows(self, traits: Traits, messages: Sequence[Message], *tools: Tool) -> bool:
        """Whether every text and argument comes out, in order."""
        rest = self.attempt(traits, messages, *tools)
        for message in messages:
            values = (call.arguments.split('"')[3] for call in message.calls)
            for word in filter(None, (message.text, *values)):
                _, found, rest = rest.partition(word)
                if not found:
                    return False
        return True

    def calls(self, traits: Traits, dialect: Dialect | None) -> Findings:
        """The way to pass calls under which the template writes them in a known dialect."""
        turn, result = tool_round(1)
        written = False
        for as_text, null, ids in product((False, True), (False, True), _ID_FORMS):
            tried = replace(traits, arguments_as_text=as_text, null_beside_calls=null, ids=ids)
            if not self.shows(tried, [QUESTION, turn, result], TOOL):
                continue
            written = True
            text = self.render(tried, [QUESTION, turn, result], TOOL)
            turn_text = text.partition(QUESTION.text)[2].partition(result.text)[0]
            if detected := detect(turn_text, turn.calls[0], self.template.source):
                # Kimi numbers the call itself, and takes the id in the result for that number.
                if f"functions.{TOOL.name}:0" in turn_text:
                    tried = replace(tried, ids="numbered")
                return Findings(self.tools(tried), dialect or detected)
        return self.calls_as_text(traits, dialect, is_unreadable=written)

    def calls_as_text(
        self, traits: Traits, chosen: Dialect | None, is_unreadable: bool
    ) -> Findings:
        """For a template that writes no calls, or with `is_unreadable` none that can be read."""
        source = self.template.source
        plain = replace(traits, writes_calls=False, lists_tools=False, writes_results=False)
        if is_unreadable:
            return Findings(plain, chosen or FALLBACK, None if chosen else UNREADABLE)
        told = self.instructions(traits)
        if not told:
            return Findings(plain, chosen or FALLBACK)
        dialect = (
            chosen
            or detect_by_instructions(told, source)
            # LFM2's leave the syntax to the model's training.
            or detect_by_tokens(self.tokenizer.special_tokens, source)
        )
        if dialect is None and _SYNTAX_TALK.search(told):
            return Findings(plain, FALLBACK, UNREADABLE)
        own = replace(traits, writes_calls=False, lacks_syntax=dialect is None)
        own = replace(own, writes_results=self.shows(own, [QUESTION, *tool_round(1)], TOOL))
        return Findings(own, dialect or FALLBACK)

    def instructions(self, traits: Traits) -> str:
        """The lines that a tool adds to a prompt; empty unless they describe that tool."""
        without = set(self.attempt(traits, [QUESTION]).splitlines())
        lines = self.attempt(traits, [QUESTION], TOOL).splitlines()
        added = "\n".join(line for line in lines if line not in without)
        return added if TOOL.description in added else ""

    def basics(self) -> Traits:
        """What it takes to have anything rendered."""
        chat = [QUESTION, Message("assistant", ANSWER.text), FOLLOW_UP]
        forms = Traits(), Traits(needs_reasoning=True), Traits(content_as_parts=True)
        traits = next((form for form in forms if self.shows(form, chat)), Traits())
        traits = replace(traits, leading_system=self.shows(traits, [SYSTEM, QUESTION]))
        named = (replace(traits, tools_variable=name) for name in _TOOLS_VARIABLES)
        return next(filter(self.instructions, named), traits)

    def tools(self, traits: Traits) -> Traits:
        """The finer points of a template that writes calls."""
        turn, result = tool_round(1)
        talking = [QUESTION, Message("assistant", "ProbeAside", turn.reasoning, turn.calls), result]
        text = self.attempt(traits, talking, TOOL)
        return replace(
            traits,
            lists_tools=bool(self.instructions(traits)),
            parallel_calls=self.shows(traits, [QUESTION, *tool_round(1, 2)], TOOL),
            text_beside_calls=bool(text),
            text_after_results=talking[1].text in text.partition(result.text)[2],
            # Mistral Nemo's loses the system text as soon as a call is made.
            leading_system=self.shows(traits, [SYSTEM, QUESTION, turn, result], TOOL),
        )

    def takes_reasoning_as_block(self, traits: Traits, dialect: Dialect) -> bool:
        loop = [QUESTION, *tool_round(1)]
        closed = loop[1].reasoning + dialect.think_close
        return (
            bool(dialect.thinking)
            and loop[1].reasoning not in self.attempt(traits, loop, TOOL)
            and closed in self.attempt(replace(traits, reasoning_as_block=True), loop, TOOL)
        )

    def thinking_in_text(self, traits: Traits, dialect: Dialect) -> Thinking | None:
        """The markers, if only a turn's text can put its reasoning where the model wrote it."""
        loop, thinking = [QUESTION, *tool_round(1)], dialect.thinking
        if not thinking or thinking.close not in self.template.source:
            return None
        if loop[1].reasoning in self.attempt(traits, loop, TOOL):
            return None
        text = self.attempt(replace(traits, reasoning_in_text=thinking), loop, TOOL)
        as_sampled = self.attempt(traits, [QUESTION], TOOL) + thinking.open
        return thinking if text.startswith(as_sampled) and loop[1].reasoning in text else None


def probe(template: Template, tokenizer: PromptTokenizer, dialect: Dialect | None) -> Findings:
    """`dialect` overrides the one detected."""
    prober = _Prober(template, tokenizer)
    found = prober.calls(prober.basics(), dialect)
    traits, dialect = found.traits, found.dialect
    loop = [QUESTION, *tool_round(1)]
    traits = replace(
        traits,
        call_syntax=dialect.calls,
        reasoning_as_block=prober.takes_reasoning_as_block(traits, dialect),
        reasoning_in_text=prober.thinking_in_text(traits, dialect),
        user_after_user=traits.writes_calls and prober.shows(traits, [QUESTION, FOLLOW_UP]),
        user_after_result=prober.shows(traits, [*loop, FOLLOW_UP], TOOL),
        # A template that counts alternating roles may stumble only over what comes after it.
        late_system=all(
            prober.shows(traits, [*before, _LATE_SYSTEM, *after], TOOL)
            for before, after in product((loop, loop[:1]), ([], [ANSWER, FOLLOW_UP]))
        ),
    )
    _check(prober, traits, [SYSTEM, *loop, ANSWER, FOLLOW_UP])
    return replace(found, traits=traits)


def _check(prober: _Prober, traits: Traits, conversation: list[Message]) -> None:
    try:
        text = prober.render(traits, conversation, TOOL)
    except TemplateRefusalError as error:
        raise StartupError(f"a plain tool round cannot be rendered: {error}") from None
    for message in conversation:
        if message.text not in text:
            raise StartupError(f"the chat template leaves out {message.role} messages")
