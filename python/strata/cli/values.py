"""The kinds of value that flags take."""

import codecs
import json
import math
import re
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any

import click
from click import Choice, FloatRange, IntRange

INT32_MAX = 2**31 - 1
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SYNONYMS = {
    **dict.fromkeys(("1", "true", "enabled"), "on"),
    **dict.fromkeys(("0", "false", "disabled"), "off"),
    "-1": "auto",
}
_ESCAPE = re.compile(r"""\\([nrt'"\\]|x[0-7][0-9a-fA-F])""")
_MOST_BREAKERS = 32
_CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

Callback = Callable[[click.Context, click.Parameter, Any], Any]


class Count(IntRange):
    """A number that llama.cpp can hold, whose upper bound would only clutter the help.

    `words` are other spellings that it takes, with their meanings.
    """

    def __init__(
        self, least: int, most: int = INT32_MAX, words: dict[str, int | None] | None = None
    ) -> None:
        super().__init__(least)
        self._bounds, self._words = IntRange(least, most), words or {}

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if str(value) in self._words:
            return self._words[str(value)]
        return self._bounds.convert(value, param, ctx)


class Real(FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


class Switch(Choice[str]):
    """`on` or `off`, also in llama-server's other spellings."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(_SYNONYMS.get(value, value), param, ctx)


def listed(kind: Any = click.STRING, separators: str = ",") -> Callback:
    """For a flag that may be repeated, and that takes several values at once."""

    def split(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> Any:
        items = [item.strip() for value in values for item in re.split(f"[{separators}]", value)]
        # An empty key is usually an unset shell variable, and must not leave the server open.
        if not all(items):
            raise click.BadParameter("each value must not be empty")
        return tuple(kind(item, param, ctx) for item in items)

    return split


def header_text(item: str, *_: object) -> str:
    if not (item.isascii() and item.isprintable()):
        raise click.BadParameter("each value must be printable ASCII")
    return item


def unicode_text(_ctx: click.Context, _param: click.Parameter, text: str | None) -> str | None:
    if text and text != text.encode(errors="replace").decode():
        raise click.BadParameter("it is not UTF-8 text")
    return text


def sequence_breakers(given: tuple[str, ...], escapes: bool) -> tuple[str, ...] | None:
    """As in llama-server, `none` drops those before it."""
    kept = tuple(takewhile(lambda text: text != "none", reversed(given)))[::-1]
    if escapes:
        kept = tuple(_ESCAPE.sub(lambda m: codecs.decode(m[0], "unicode_escape"), t) for t in kept)
    if not all(kept) or "\0" in "".join(kept) or len(kept) > _MOST_BREAKERS:
        raise click.UsageError(
            f"--dry-sequence-breaker takes up to {_MOST_BREAKERS} texts, none empty or with a NUL"
        )
    return kept if given else None


def json_object(_ctx: click.Context, _param: click.Parameter, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise click.BadParameter('it must be a JSON object, such as {"enable_thinking": false}')
    return value


def tensor_rule(item: str, *_: object) -> tuple[str, str]:
    pattern, _equals, device = item.rpartition("=")
    if not (pattern and device):
        raise click.BadParameter(f"{item!r} is not PATTERN=DEVICE")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise click.BadParameter(f"{pattern!r} is no regular expression: {error}") from None
    return pattern, device


def scaled_file(item: str, param: click.Parameter, ctx: click.Context) -> tuple[Path, float]:
    name, colon, scale = item.rpartition(":")
    if not colon:
        raise click.BadParameter(f"{item!r} is not FILE:SCALE")
    return Path(str(FILE.convert(name, param, ctx))), Real().convert(scale, param, ctx)


def known_dialect(ctx: click.Context, param: click.Parameter, name: str | None) -> str | None:
    if name is None:
        return None
    from strata.dialects import DIALECTS

    return Choice[str](sorted(DIALECTS)).convert(name, param, ctx)


def chat_template(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if text == "chatml":
        return _CHATML
    if text and "{" not in text:
        raise click.BadParameter("give Jinja or chatml; llama.cpp's other names need a file")
    return unicode_text(ctx, param, text)
