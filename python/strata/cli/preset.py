"""A preset file of llama-server's: an INI file whose keys are flags, with a section for each model.

`configparser` would not do: it knows no line numbers, and reads indents and comments otherwise.
"""

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path

import click

from strata.cli.values import Switch
from strata.errors import StartupError

log = logging.getLogger(__name__)

FOR_ALL = "*"

_COMMENT = r"\s*(?:[;#].*)?"
_SECTION = re.compile(rf"\[\s*([^]]*[^]\s])\s*\]{_COMMENT}")
_PAIR = re.compile(rf"([A-Za-z_][\w.-]*)\s*=\s*([^;#]*?){_COMMENT}")
# As Windows copies a path.
_IN_QUOTES = re.compile(r'^"([^"]*)"$')


@dataclass(frozen=True)
class Line:
    # The file and the line's number.
    place: str
    key: str
    value: str

    @property
    def is_on(self) -> bool:
        try:
            return Switch(["on", "off"])(self.value.lower()) == "on"
        except click.BadParameter:
            message = f"{self.place}: {self.key} is true or false, not {self.value!r}"
            raise StartupError(message) from None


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
            if (name := heading[1]) in sections:
                log.warning("%s: this [%s] replaces the one above", place, name)
            sections[name] = []
        elif pair := _PAIR.fullmatch(line):
            if pair[1] != "version":
                value = _IN_QUOTES.sub(r"\1", pair[2])
                sections.setdefault(name, []).append(Line(place, pair[1], value))
        elif not re.fullmatch(_COMMENT, line):
            raise StartupError(f"{place}: {line!r:.80} is neither `[name]` nor `key = value`")
    return sections
