"""A request's template options, and what they do to a conversation's history."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from os.path import commonprefix
from typing import Any

from msgspec.structs import replace

from strata.request import Conversation, Message
from strata.template.escaping import PromptTokenizer
from strata.template.probing import ANSWER, HISTORY

# Where a template has a switch for old reasoning, keeping it saves prefilling the history again.
_KEEP_REASONING = {
    "preserve_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
    "drop_thinking": False,
    "think_render_option": "all",
}
THINKING_SWITCHES = ("enable_thinking", "thinking")
_RESERVED = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}

# Takes messages and whether to add the generation prompt.
Render = Callable[[Sequence[Message], bool], str]


@dataclass(frozen=True)
class Style:
    options: dict[str, Any]
    # Equal for options that write a history alike, whatever they do to the generation prompt.
    key: bytes
    thinks: bool
    # Whether a new user turn changes how the turns before it are written.
    rewrites_history: bool
    # The generation prompt after a user message, and after a tool result.
    openings: tuple[str, ...]


def options_of(conversation: Conversation) -> dict[str, Any]:
    given = {k: v for k, v in conversation.template_options.items() if k not in _RESERVED}
    thinking = given.get("enable_thinking", given.get("thinking", conversation.thinking))
    switches = dict.fromkeys(THINKING_SWITCHES, thinking is not False)
    effort = {"reasoning_effort": conversation.effort} if conversation.effort else {}
    return _KEEP_REASONING | switches | effort | given


def probe_style(
    options: dict[str, Any], render: Render, thinks: bool, tokenizer: PromptTokenizer
) -> Style:
    history = HISTORY if thinks else [replace(message, reasoning="") for message in HISTORY]
    asked, looping, next_turn = history[:2], history[:4], history[:6]
    later = render(next_turn, True)
    keeps = (
        later.startswith(render(looping, True))
        and render([*asked, *next_turn[4:]], True).startswith(render(asked, True))
        and (not thinks or ANSWER.reasoning in later)
    )
    return Style(
        options,
        # Placeholders differ from one process to the next.
        key=blake2b(tokenizer.plain(render(HISTORY, False)).encode(), digest_size=16).digest(),
        thinks=thinks,
        rewrites_history=not keeps,
        openings=tuple(_opening(render, messages) for messages in (asked, looping)),
    )


def _opening(render: Render, messages: list[Message]) -> str:
    prompt, closed = render(messages, True), render(messages, False)
    if prompt == closed:
        return prompt.rpartition(messages[-1].text)[2]
    return prompt[len(commonprefix([prompt, closed])) :]  # noqa: RUF071
