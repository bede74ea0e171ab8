"""A preset file of llama-server's: an INI file whose keys are flags, with a section for each model.

`configparser` would not do: it knows no line numbers, and reads indents and comments otherwise.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import click

from strata.cli.llama_server import foreign_flags
from strata.errors import StartupError

FOR_ALL = "*"
# They have no flag. The last two have no effect here.
LOAD_AT_START = "load-on-startup"
OWN_KEYS = (LOAD_AT_START, "stop-timeout", "dedup-cache-models")

_COMMENT = r"\s*(?:[;#].*)?"
_SECTION = re.compile(rf"\[\s*([^]]*[^]\s])\s*\]{_COMMENT}")
_PAIR = re.compile(rf"([A-Za-z_][\w.-]*)\s*=\s*([^;#]*?){_COMMENT}")


@dataclass(frozen=True)
class Line:
    # The file and the line's number.
    place: str
    key: str
    value: str

    @property
    def is_on(self) -> bool:
        try:
            return bool(
                click.BOOL({"enabled": "on", "disabled": "off"}.get(self.value, self.value))
            )
        except click.BadParameter:
            raise click.UsageError(f"{self.key} is true or false, not {self.value!r}") from None


def read_preset(path: Path) -> dict[str, list[Line]]:
    """By their sections' names. As in llama-server, keys above the first belong to `default`."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{path}, line {number}: this is not UTF-8; save it as that") from None
    sections: dict[str, list[Line]] = {}
    name = "default"
    for number, line in enumerate(map(str.strip, re.split(r"\r*\n|\r", text)), 1):
        place = f"{path}, line {number}"
        if heading := _SECTION.fullmatch(line):
            sections[name := heading[1]] = []
        elif pair := _PAIR.fullmatch(line):
            if pair[1] != "version":
                sections.setdefault(name, []).append(Line(place, pair[1], pair[2]))
        elif not re.fullmatch(_COMMENT, line):
            raise StartupError(f"{place}: {line!r:.80} is neither `[name]` nor `key = value`")
    return sections


def flag_of(line: Line, options: Mapping[str, click.Option]) -> str:
    """The flag that the key stands for, ours or llama-server's."""
    known, key = foreign_flags(), line.key.replace("_", "-")
    spellings = known[line.key].names if line.key in known else (f"--{key}", f"-{key}")
    for flags in (options, known):
        if found := [name for name in spellings if name in flags and name.startswith("-")]:
            return found[-1]
    raise StartupError(f"{line.place}: there is no option {line.key!r}")


def words_of(line: Line, options: Mapping[str, click.Option]) -> list[str]:
    """As on a command line. Raises UsageError."""
    flag = flag_of(line, options)
    if option := options.get(flag):
        if not option.is_flag:
            return [flag, line.value]
        opposites = option.secondary_opts if flag in option.opts else option.opts
    else:
        if count := foreign_flags()[flag].value_count:
            return [flag, *line.value.split(None, count - 1)]
        opposite = f"--no-{flag.lstrip('-')}".replace("--no-no-", "--")
        opposites = [opposite] * (opposite in foreign_flags())
    return [flag] if line.is_on else opposites[:1]
