"""Gives a request's reasoning effort to a template, as the nearest level that it has."""

import re
from collections.abc import Callable
from typing import Any

from strata.template.jinja import TemplateRefusalError

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL = ("low", "medium", "high")
# What templates call it. Requests use the first name.
_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_NO_LEVEL = "ProbeEffort"

Options = dict[str, Any]


def with_known_effort(options: Options, source: str, render: Callable[[Options], str]) -> Options:
    """A word that is no level goes to the template as it is, unless that refuses it."""
    given = _VARIABLES[0]
    variable = next((name for name in _VARIABLES if name in source), given)
    if given not in options or (variable != given and variable in options):
        return options
    effort, others = options[given], {k: v for k, v in options.items() if k != given}

    def attempt(level: object) -> str:
        try:
            return render(others | {variable: level})
        except TemplateRefusalError:
            return ""

    if effort in LEVELS and (levels := list(filter(attempt, _levels(source, attempt)))):
        wanted = LEVELS.index(effort)
        # Of two that are as near, the higher comes first.
        effort = min(reversed(levels), key=lambda level: abs(LEVELS.index(level) - wanted))
    return options | {variable: effort} if attempt(effort) else others


def _levels(source: str, attempt: Callable[[str], str]) -> list[str]:
    """Those that the template names, and the usual ones where it has no need to name them.

    One such prints whatever it is given. Another names only what lies above its default.
    """
    named = {level for level in LEVELS if re.search(f"""["']{level}["']""", source)}
    if _NO_LEVEL in attempt(_NO_LEVEL) or named.isdisjoint(("minimal", "low", "medium")):
        named.update(_USUAL)
    return [level for level in LEVELS if level in named]
