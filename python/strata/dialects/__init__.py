"""How model families spell reasoning and tool calls: a row of data for each.

`parsing` and `grammar` both read the rows.

Thread: any; the rows never change.
May import: only the shared types.
"""

from strata.dialects.dialect import Dialect
from strata.dialects.families import DIALECTS, FALLBACK

__all__ = ["DIALECTS", "FALLBACK", "Dialect"]
