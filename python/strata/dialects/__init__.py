"""How model families spell reasoning and tool calls: one parser, and a row of data for each."""

from strata.dialects.detection import detect
from strata.dialects.dialect import Dialect, text_opening, thinking_is_open
from strata.dialects.families import DIALECTS, FALLBACK

__all__ = ["DIALECTS", "FALLBACK", "Dialect", "detect", "text_opening", "thinking_is_open"]
