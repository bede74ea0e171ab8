"""Learn what a template can do, and which dialect it speaks, by rendering small conversations."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import product

from strata.dialects import FALLBACK, Dialect
from strata.dialects.detection import detect, detect_by_instructions, detect_by_tokens
from strata.errors import StartupError
from strata.request import Message, Tool, ToolCall
from strata.template.escaping import PromptTokenizer
from strata.template.jinja import Template, TemplateRefusalError
from strata.template.shaping import IdForm, Shaper, Traits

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
_TURN, _RESULT = tool_round(1)
_LOOP = [QUESTION, _TURN, _RESULT]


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

    def calls(self, traits: Traits, chosen: Dialect | None) -> Traits:
        """The way to pass calls under which the template writes them in a known dialect."""
        written = False
        for as_text, null, ids in product((False, True), (False, True), _ID_FORMS):
            tried = replace(traits, arguments_as_text=as_text, null_beside_calls=null, ids=ids)
            if not self.shows(tried, _LOOP, TOOL):
                continue
            written = True
            text = self.render(tried, _LOOP, TOOL)
            turn_text = text.partition(QUESTION.text)[2].partition(_RESULT.text)[0]
            if detected := detect(turn_text, _TURN.calls[0], self.template.source):
                # Kimi numbers the call itself, and takes the id in the result for that number.
                if f"functions.{TOOL.name}:0" in turn_text:
                    tried = replace(tried, ids="numbered")
                return replace(self.tools(tried), dialect=chosen or detected)
        return self.calls_as_text(traits, chosen, written)

    def calls_as_text(self, traits: Traits, chosen: Dialect | None, written: bool) -> Traits:
        """For a template that writes no calls, or if they are `written`, none that can be read."""
        source = self.template.source
        plain = replace(traits, writes_calls=False, lists_tools=False, writes_results=False)
        if written or not (told := self.instructions(traits)):
            return replace(plain, dialect=chosen or FALLBACK, is_unreadable=written and not chosen)
        dialect = (
            chosen
            or detect_by_instructions(told, source)
            # LFM2's leave the syntax to the model's training.
            or detect_by_tokens(self.tokenizer.special_tokens, source)
        )
        if dialect is None and _SYNTAX_TALK.search(told):
            return replace(plain, is_unreadable=True)
        own = replace(traits, writes_calls=False, lacks_syntax=dialect is None)
        writes_results = self.shows(own, _LOOP, TOOL)
        return replace(own, dialect=dialect or FALLBACK, writes_results=writes_results)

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
        talking = Message("assistant", "ProbeAside", _TURN.reasoning, _TURN.calls)
        text = self.attempt(traits, [QUESTION, talking, _RESULT], TOOL)
        return replace(
            traits,
            lists_tools=bool(self.instructions(traits)),
            parallel_calls=self.shows(traits, [QUESTION, *tool_round(1, 2)], TOOL),
            text_beside_calls=bool(text),
            text_after_results=talking.text in text.partition(_RESULT.text)[2],
            # Mistral Nemo's loses the system text as soon as a call is made.
            leading_system=self.shows(traits, [SYSTEM, *_LOOP], TOOL),
        )

    def reasoning(self, traits: Traits) -> Traits:
        """Where else a turn's reasoning can go, if the template does not show its field."""
        thinking, thought = traits.dialect.thinking, _TURN.reasoning
        if not thinking or thought in self.attempt(traits, _LOOP, TOOL):
            return traits
        in_block = self.attempt(replace(traits, reasoning_as_block=True), _LOOP, TOOL)
        traits = replace(traits, reasoning_as_block=thought + thinking.close in in_block)
        in_text = replace(traits, reasoning_in_text=thinking)
        text = self.attempt(in_text, _LOOP, TOOL)
        # The text must put it where the model wrote it.
        as_sampled = self.attempt(traits, [QUESTION], TOOL) + thinking.open
        is_in_place = text.startswith(as_sampled) and thought in text
        return in_text if is_in_place and thinking.close in self.template.source else traits


def probe(template: Template, tokenizer: PromptTokenizer, dialect: Dialect | None) -> Traits:
    """`dialect` overrides the one detected."""
    prober = _Prober(template, tokenizer)
    traits = prober.calls(prober.basics(), dialect)
    traits = replace(
        prober.reasoning(traits),
        user_after_user=traits.writes_calls and prober.shows(traits, [QUESTION, FOLLOW_UP]),
        user_after_result=prober.shows(traits, [*_LOOP, FOLLOW_UP], TOOL),
        # A template that counts alternating roles may stumble only over what comes after it.
        late_system=all(
            prober.shows(traits, [*before, _LATE_SYSTEM, *after], TOOL)
            for before, after in product((_LOOP, [QUESTION]), ([], [ANSWER, FOLLOW_UP]))
        ),
    )
    conversation = [SYSTEM, *_LOOP, ANSWER, FOLLOW_UP]
    try:
        text = prober.render(traits, conversation, TOOL)
    except TemplateRefusalError as error:
        raise StartupError(f"a plain tool round cannot be rendered: {error}") from None
    for message in conversation:
        if message.text not in text:
            raise StartupError(f"the chat template leaves out {message.role} messages")
    return traits
