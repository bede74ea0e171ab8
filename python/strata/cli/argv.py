"""The words of a command line, read as llama-server reads them, before click parses them."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

import click

from strata.cli.llama_server import foreign_flags
from strata.cli.values import Switch

# Such as -c4096. click would also read the slip `-ngll` as `-n gll`.
_WITH_A_NUMBER = re.compile(r"-[a-z]-?\d+")


def own_words(
    args: Sequence[str], options: Mapping[str, click.Option]
) -> tuple[list[str], list[str]]:
    """The words for click, and a note for each of llama-server's flags that has no effect."""
    own, notes, rest = [], [], deque(args)
    while rest and rest[0] != "--":
        word = rest.popleft()
        name, equals, value = word.partition("=")
        # llama-server also takes --top_p.
        name = name.replace("_", "-")
        if not word.startswith("-") or _WITH_A_NUMBER.fullmatch(word):
            own.append(word)
        elif option := options.get(name):
            own.append(name + equals + value)
            if not equals and rest and _takes(option, rest[0]):
                value = rest.popleft()
                # click would take it for a flag.
                own.append("auto" if value == "-1" and isinstance(option.type, Switch) else value)
        elif flag := foreign_flags().get(name):
            values = [value] if equals else []
            while rest and len(values) < flag.value_count:
                values.append(rest.popleft())
            notes.append(flag.judge(name, values))
        else:
            raise click.UsageError(f"No such option {name!r}.{_suggestion(name, list(options))}")
    return [*own, *rest], notes


def _takes(option: click.Option, word: str) -> bool:
    if isinstance(option.type, Switch):
        # Its value may be left out.
        return word == "-1" or not word.startswith("-")
    return not option.is_flag


def _suggestion(name: str, known: Sequence[str]) -> str:
    stem = name.lstrip("-")
    meant = (
        [other for other in known if other.lstrip("-") == stem]
        or [other for other in known if len(stem) > 1 and other.startswith(name)]
        or get_close_matches(name, known, 1, 0.7)
    )
    return f" Did you mean {' or '.join(meant[:3])}?" if meant else ""
