"""How model families spell reasoning and tool calls: a row of data for each.

`parsing` and `grammar` both read the rows.

Thread: any; the rows never change.
May import: only the shared types.
"""

from strata.dialects.detection import (
    detect,
    detect_by_instructions,
    detect_by_tokens,
    speaks_of_a_syntax,
)
from strata.dialects.dialect import (
    Calls,
    Dialect,
    text_opening,
    thinking_is_closed,
    thinking_is_open,
)
from strata.dialects.families import DIALECTS, FALLBACK
from strata.dialects.spelling import example_call, spell_calls

__all__ = [
    "DIALECTS",
    "FALLBACK",
    "Calls",
    "Dialect",
    "detect",
    "detect_by_instructions",
    "detect_by_tokens",
    "example_call",
    "speaks_of_a_syntax",
    "spell_calls",
    "text_opening",
    "thinking_is_closed",
    "thinking_is_open",
]
