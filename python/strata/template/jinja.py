"""Run a chat template with the helpers that Hugging Face and llama.cpp give it."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from datetime import date
from itertools import islice
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from strata.errors import InvalidRequestError, StartupError
from strata.system.pacing import pace

_PARTS_A_STEP = 64


class TemplateRefusalError(InvalidRequestError):
    """The template raised, on purpose or not."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the tokens to train on, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
    # In llama.cpp, filters such as `map` give lists, where Jinja's give generators.
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_as_list, **layout)


def _as_list(value: object) -> list[Any]:
    if not isinstance(value, Iterator):
        raise TypeError(f"{type(value).__name__} is not JSON")
    return list(value)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


class Template:
    def __init__(self, source: str, bos_text: str, eos_text: str) -> None:
        # Not the immutable sandbox: Kimi's templates append to lists.
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters.update(tojson=_to_json, from_json=json.loads)
        environment.globals.update(raise_exception=_raise, bos_token=bos_text, eos_token=eos_text)
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template has a syntax error on line {error.lineno}: {error.message}"
            ) from None
        self.source = source

    def render(self, variables: Mapping[str, Any], today: date) -> str:
        parts: list[str] = []
        try:
            output = self._template.generate({**variables, "strftime_now": today.strftime})
            while True:
                pace()
                if not (more := list(islice(output, _PARTS_A_STEP))):
                    return "".join(parts)
                parts += more
        except CancelledError:
            raise
        # A template is a program, and may fail in any way that Python can.
        except Exception as error:
            raise TemplateRefusalError(f"the chat template refused it: {error}") from None
