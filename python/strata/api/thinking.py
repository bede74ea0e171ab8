"""Whether the model thinks, how hard and for how long, in the spellings of all common servers."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

T = TypeVar("T")

# As in llama-server, -1 means "no limit".
Budget = Annotated[int, Meta(ge=-1)]

_OFF = ("none", "off", "disabled", "false")


class Thinking(Struct):
    """Anthropic's, which DeepSeek and Z.ai also take."""

    type: Literal["enabled", "adaptive", "auto", "disabled", "between_tools"] = "enabled"
    budget_tokens: Budget | None = None
    display: str | None = None


class Reasoning(Struct, omit_defaults=True):
    """OpenAI's, with what OpenRouter adds."""

    effort: Any = None
    summary: str | None = None
    generate_summary: str | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None


class ThinkingFields(Struct, kw_only=True):
    # A plain value in these three is a switch or an effort, as with Ollama's `think`.
    think: bool | str | None = None
    thinking: Thinking | bool | str | None = None
    reasoning: Reasoning | bool | str | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Any = None
    include_reasoning: bool | None = None

    reasoning_budget_tokens: Budget | None = None
    reasoning_budget: Budget | None = None
    thinking_budget_tokens: Budget | None = None
    thinking_token_budget: Budget | None = None
    thinking_budget: Budget | None = None
    reasoning_budget_message: str | None = None

    @property
    def reasoning_options(self) -> Reasoning:
        return self.reasoning if isinstance(self.reasoning, Reasoning) else Reasoning()

    @property
    def budget_tokens(self) -> int | None:
        return first_given(
            self.reasoning_budget_tokens,
            self.reasoning_budget,
            self.thinking_budget_tokens,
            self.thinking_token_budget,
            self.thinking_budget,
            self.thinking.budget_tokens if isinstance(self.thinking, Thinking) else None,
            self.reasoning_options.max_tokens,
        )

    @property
    def hides_reasoning(self) -> bool:
        is_omitted = isinstance(self.thinking, Thinking) and self.thinking.display == "omitted"
        return is_omitted or bool(self.reasoning_options.exclude) or self.include_reasoning is False

    def switch_and_effort(self, effort: Any = None) -> tuple[bool | None, str | None]:
        """`effort` is from a place of the protocol's own, and beats the other spellings."""
        plain = (self.think, self.thinking, self.reasoning)
        words = (value for value in plain if isinstance(value, str))
        effort = first_given(effort, self.reasoning_effort, self.reasoning_options.effort, *words)
        level = None if effort is None else str(effort).lower()
        if level in _OFF:
            return bool(self.enable_thinking), None
        switches = [value for value in plain if isinstance(value, bool)]
        if isinstance(self.thinking, Thinking):
            # `between_tools` is thinking turned off, on models that may still speak between calls.
            switches.append(self.thinking.type not in ("disabled", "between_tools"))
        if any(isinstance(value, str) for value in plain):
            switches.append(True)
        return first_given(self.enable_thinking, *switches, self.reasoning_options.enabled), level


def first_given(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)
