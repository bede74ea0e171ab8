"""From a preset's lines to the options of `strata serve`."""

import logging
from collections.abc import Iterable
from functools import cache
from typing import Any

import click

from strata.cli.command import NOTES, options_of
from strata.cli.llama_server import foreign_flags
from strata.cli.preset import Line
from strata.cli.serve import serve
from strata.errors import StartupError

log = logging.getLogger(__name__)

LOAD_AT_START, TAGS = "load-on-startup", "--tags"
# The parameters that say which model is meant.
NAMING = ("model", "more_models", "model_flag", "hf_repo", "hf_file")

_OPTIONS = options_of(serve, click.Context(serve))
# They have no flag. The last two have no effect here.
_OWN_KEYS = (LOAD_AT_START, "stop-timeout", "dedup-cache-models")
_FOR_THE_SERVER = """
    host port api_keys api_key_file allow_no_key cors verbose hf_token cache_dir cache_disk_mib
    models_dir models_preset models_max models_autoload models_default list_devices --help"""


def by_option(lines: Iterable[Line]) -> dict[str, Line]:
    """A later line beats an earlier one, in any spelling. Those for the server are left out."""
    named = {_option_of(line): line for line in lines}
    for name in named.keys() & _FOR_THE_SERVER.split():
        line = named.pop(name)
        note_once(f"{line.place}: {line.key} has no effect here: give it on the command line")
    return named


def options_from(lines: dict[str, Line], typed: dict[str, Any]) -> dict[str, Any]:
    """What was `typed` on the command line beats the lines."""
    typed = {name: value for name, value in typed.items() if name not in NAMING}
    words: list[str] = []
    place = ""
    try:
        for name, line in lines.items():
            place = line.place
            if name not in (*_OWN_KEYS, *typed, TAGS):
                words += (own := _words_of(line))
                # Each alone too, so that a message has the right line.
                for note in serve.make_context("", own).meta[NOTES] if name not in NAMING else ():
                    note_once(f"{place}: {note}", logging.INFO)
        place += " and above"
        return serve.make_context("", words, obj=typed).params
    except click.ClickException as error:
        raise StartupError(f"{place}: {error.format_message()}") from None


@cache
def note_once(note: str, level: int = logging.WARNING) -> None:
    """The section for all is read for each model."""
    log.log(level, "%s", note)


def _option_of(line: Line) -> str:
    if line.key in _OWN_KEYS:
        return line.key
    option = _OPTIONS.get(flag := _flag_of(line))
    return str(option.name) if option and option.expose_value else flag.replace("--no-", "--")


def _flag_of(line: Line) -> str:
    """Ours if we have it, and else llama-server's."""
    known, key = foreign_flags(), line.key.replace("_", "-")
    spellings = known[line.key].names if line.key in known else (f"--{key}", f"-{key}")
    for flags in (_OPTIONS, known):
        if found := [name for name in spellings if name in flags and name.startswith("-")]:
            return found[-1]
    raise StartupError(f"{line.place}: there is no option {line.key!r}")


def _words_of(line: Line) -> list[str]:
    flag = _flag_of(line)
    if option := _OPTIONS.get(flag):
        if not option.is_flag:
            return [flag, line.value]
        opposites = option.secondary_opts if flag in option.opts else option.opts
    else:
        if count := foreign_flags()[flag].value_count:
            return [flag, *line.value.split(None, count - 1)]
        opposite = f"--no-{flag.lstrip('-')}".replace("--no-no-", "--")
        opposites = [opposite] * (opposite in foreign_flags())
    return [flag] if line.is_on else opposites[:1]
