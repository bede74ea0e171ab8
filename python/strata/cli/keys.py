"""Files of API keys. No message quotes a key, since it may end up in a log."""

import re
from pathlib import Path

import click

# A line that could be read in two ways would lock a user out, or let a guessable word in.
_AMBIGUOUS = {
    r"\s(#|//)": "has a comment after its key; put that on a line of its own",
    r"[,;\t]": "has a comma, a semicolon or a tab; put each key alone on a line",
    r"""^(["']).*\1$""": "is in quotes; leave them out",
    r"^(export )?[A-Z]+(_[A-Z]+)* *= *[^=]|: ": "has a name before its key; leave that out",
    r"(?i)^(api[ _-]?)?(key|token)s?:?$": "is a heading; start it with #",
    r"[^ -~]": "is not printable ASCII",
}


def keys_in_files(
    _ctx: click.Context, _param: click.Parameter, paths: tuple[Path, ...]
) -> tuple[str, ...]:
    return tuple(key for path in paths for key in _keys_in(path))


def _keys_in(path: Path) -> list[str]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError:
        raise click.BadParameter(f"{path} is not UTF-8 text") from None
    except OSError as error:
        raise click.BadParameter(f"{path} cannot be read: {error.strerror}") from None
    if "\0" in text:
        raise click.BadParameter(f"{path} is not UTF-8 text")
    keys = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        for pattern, fault in _AMBIGUOUS.items():
            if re.search(pattern, line):
                raise click.BadParameter(f"line {number} of {path} {fault}")
        keys.append(line)
    if not keys:
        raise click.BadParameter(f"{path} has no key")
    return keys
