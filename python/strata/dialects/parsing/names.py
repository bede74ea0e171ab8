"""Which of the offered tools a name stands for."""

from collections.abc import Collection

_SEPARATORS = (".", ":", "/", "__")


def offered_name(written: str, tools: Collection[str]) -> str | None:
    """The one tool that is written so, apart from case, or from a prefix on either name."""
    if written in tools:
        return written
    folded = written.casefold()
    for fits in (
        lambda name: name == folded,
        lambda name: _is_prefixed(folded, name) or _is_prefixed(name, folded),
    ):
        if names := [name for name in tools if fits(name.casefold())]:
            return names[0] if len(names) == 1 else None
    return None


def _is_prefixed(long: str, short: str) -> bool:
    return long.endswith(tuple(separator + short for separator in _SEPARATORS))
