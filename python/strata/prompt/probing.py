"""Learn what a template can do, and which dialect it speaks, by rendering small conversations."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import product

from strata.conversation import Message, Tool, ToolCall
from strata.dialects import FALLBACK, Dialect, detect
from strata.errors import StartupError
from strata.prompt.jinja import Template, TemplateRefusalError
from strata.prompt.shaping import Shaper, Traits
from strata.prompt.tokenizer import PromptTokenizer

log = logging.getLogger(__name__)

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


@dataclass(frozen=True)
class Findings:
    traits: Traits
    dialect: Dialect


@dataclass(frozen=True)
class _Prober:
    template: Template
    tokenizer: PromptTokenizer

    def render(self, traits: Traits, messages: Sequence[Message], *tools: Tool) -> str:
        variables = Shaper(traits, self.tokenizer).variables(messages, tools)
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

    def calls(self, traits: Traits) -> Findings | None:
        """The way to pass calls under which the template writes them in a known dialect."""
        turn, result = tool_round(1)
        written = False
        for as_text, null, nine in product((False, True), repeat=3):
            tried = replace(
                traits, arguments_as_text=as_text, null_beside_calls=null, nine_character_ids=nine
            )
            if not self.shows(tried, [QUESTION, turn, result], TOOL):
                continue
            written = True
            text = self.render(tried, [QUESTION, turn, result], TOOL)
            turn_text = text.partition(QUESTION.text)[2].partition(result.text)[0]
            if dialect := detect(turn_text, turn.calls[0], self.template.source):
                return Findings(tried, dialect)
        if written:
            log.warning(
                "the chat template writes tool calls in a syntax that Strata does not know; the "
                "model is asked for Hermes JSON instead, which it may follow badly"
            )
        return None


def probe(template: Template, tokenizer: PromptTokenizer, dialect: Dialect | None) -> Findings:
    """`dialect` overrides the one detected."""
    prober = _Prober(template, tokenizer)
    traits = Traits(leading_system=prober.shows(Traits(), [SYSTEM, QUESTION]))
    plain = replace(traits, lists_tools=False, writes_calls=False)
    found = prober.calls(traits)
    if found is None and dialect is not None and dialect is not FALLBACK:
        found = Findings(traits, dialect)
    traits = found.traits if found else plain
    loop = [QUESTION, *tool_round(1)]
    talking = [QUESTION, Message("assistant", "ProbeAside", "ProbeThought", loop[1].calls), loop[2]]
    if traits.writes_calls:
        traits = replace(
            traits,
            lists_tools=TOOL.description in prober.attempt(traits, [QUESTION], TOOL),
            parallel_calls=prober.shows(traits, [QUESTION, *tool_round(1, 2)], TOOL),
            text_beside_calls=bool(prober.attempt(traits, talking, TOOL)),
        )
    traits = replace(
        traits,
        user_after_user=traits.writes_calls and prober.shows(traits, [QUESTION, FOLLOW_UP]),
        user_after_result=prober.shows(traits, [*loop, FOLLOW_UP], TOOL),
        late_system=all(
            prober.shows(traits, [*before, _LATE_SYSTEM], TOOL) for before in (loop, loop[:1])
        ),
    )
    _check(prober, traits, [SYSTEM, *loop, ANSWER, FOLLOW_UP])
    return Findings(traits, dialect or (found.dialect if found else FALLBACK))


def _check(prober: _Prober, traits: Traits, conversation: list[Message]) -> None:
    try:
        text = prober.render(traits, conversation, TOOL)
    except TemplateRefusalError as error:
        raise StartupError(f"a plain tool round cannot be rendered: {error}") from None
    for message in conversation:
        if message.text not in text:
            raise StartupError(f"the chat template leaves out {message.role} messages")
