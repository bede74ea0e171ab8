"""The shape of a family's row.

Formats are written as the family's template writes them, with slots in braces. The parser takes
any white space where a format has some; the grammar holds the model to the format as it stands.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from strata.dialects.formats import MARKER, is_marked


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    # What the template writes on either side of `close`.
    before_close: str = ""
    after_close: str = ""
    # Openings that models also write.
    other_opens: tuple[str, ...] = ()
    # The template's variables that turn thinking off, where `enable_thinking` does not.
    off_options: tuple[tuple[str, object], ...] = ()

    @property
    def opening(self) -> str:
        return self.open + self.before_close

    @property
    def closing(self) -> str:
        return self.before_close + self.close + self.after_close


@dataclass(frozen=True)
class Inline:
    """Arguments written as one literal: JSON, or something close to it."""

    open: str = "{"
    close: str = "}"
    assign: str = ":"
    quoted_keys: bool = True
    # Encloses a string in which nothing is escaped.
    raw_quote: str = ""


JSON = Inline()
PYTHON = Inline(open="(", close=")", assign="=", quoted_keys=False)
GEMMA = Inline(quoted_keys=False, raw_quote='<|"|>')


@dataclass(frozen=True)
class Tagged:
    """Arguments written one by one between tags, with strings as they are."""

    # Has the slot `{key}`. `{string}` says whether the value is one, and `{kind}` names its type.
    open: str
    close: str
    # Stands on both sides of a value without being part of it.
    frame: str = ""

    @property
    def partner(self) -> str:
        """How an element that `close` would also close begins: `<parameter`, in someone's XML."""
        return self.close.replace("</", "<").removesuffix(">") if "</" in self.close else ""


@dataclass(frozen=True)
class Nested:
    """Arguments as elements named by their keys, at any depth, with `prefix` before every tag."""

    prefix: str
    item: str = "item"

    @property
    def open(self) -> str:
        return self.prefix + "<{key}>"

    @property
    def close(self) -> str:
        return self.prefix + "</{key}>"


@dataclass(frozen=True)
class Calls:
    """`opener head arguments tail (separator head arguments tail)* closer`."""

    # Empty where a call is known only by its head, at the start of a message.
    opener: str
    # Has the slot `{name}`; `{id}` or `{index}` where the model labels its calls; and `{number}`
    # where the template counts them itself.
    head: str
    arguments: Inline | Tagged | Nested = JSON
    tail: str = ""
    closer: str = ""
    # None where every call has an opener and a closer of its own.
    separator: str | None = None
    # Heads that models also write. `{channel}` is any word, and `{any}` any text.
    other_heads: tuple[str, ...] = ()
    # What may stand between the arguments and the tail, where a call's `{id}` comes last.
    late_label: str = ""
    # Head, arguments and tail make one JSON object, whose keys may come in any order.
    is_object: bool = False
    parallel: bool = True
    # Where each call is a message of its own: that message's header, which has `{name}`.
    address: str = ""

    @property
    def sign(self) -> str:
        """The opener without the bracket of a list of calls."""
        return self.opener.removesuffix("[")

    @property
    def ending(self) -> str:
        """The last thing in a run of calls."""
        return self.closer or self.tail

    @property
    def has_marked_head(self) -> bool:
        """Whether a call shows what it is even without its opener."""
        return is_marked(self.head) or not isinstance(self.arguments, Inline)

    @property
    def opening(self) -> str:
        """The least that commits the model to a call."""
        return (self.address or self.opener or self.head).partition("{name}")[0]


@dataclass(frozen=True)
class Dialect:
    name: str
    calls: Calls
    thinking: Thinking | None = None
    # Where a turn is a run of messages: what may start one, and what ends one.
    message_start: str = ""
    message_end: str = ""
    # Headers of a message of visible text. Strata itself writes the first.
    text_headers: tuple[str, ...] = ()
    # Spellings that end a finished turn in a template, beyond the vocabulary's end tokens.
    turn_ends: tuple[str, ...] = ()
    # Markers that only the template writes.
    template_markers: tuple[str, ...] = ()
    # Syntaxes that the family's models slip into: a relative's, or an older version's.
    siblings: tuple[Calls, ...] = ()

    @property
    def think_close(self) -> str:
        return self.thinking.close if self.thinking else ""

    @property
    def text_header(self) -> str:
        return self.text_headers[0] if self.text_headers else ""

    @property
    def final_sign(self) -> str:
        """The start of a header that marks its message as the answer, whatever else it says."""
        header = self.text_header
        return header if self.calls.address else header.removesuffix("<|message|>")

    @property
    def message_ends(self) -> tuple[str, ...]:
        """The tags that `message_end` is made of."""
        return tuple(filter(None, re.split(r"(?<=>)(?=<)", self.message_end)))

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """Every string that the parser or the template gives meaning to."""
        calls, arguments = self.calls, self.calls.arguments
        formats = [calls.opener, calls.head, calls.tail, calls.closer, *calls.other_heads]
        formats += [self.message_start, self.message_end, *self.text_headers]
        if isinstance(arguments, Inline):
            formats.append(arguments.raw_quote)
        else:
            formats += [arguments.open, arguments.close]
        if self.thinking:
            formats += [self.thinking.open, self.thinking.closing]
        found = MARKER.findall(" ".join(formats))
        return tuple(dict.fromkeys([*found, *self.turn_ends, *self.template_markers]))


def thinking_is_open(dialect: Dialect, opening: str) -> bool:
    """Whether a generation prompt leaves the model inside its thinking."""
    thinking = dialect.thinking
    return thinking is not None and opening.rstrip().endswith(thinking.open.strip())


def thinking_is_closed(dialect: Dialect, opening: str) -> bool:
    """Whether a generation prompt ends the thinking, as it does to turn that off."""
    return dialect.thinking is not None and opening.rstrip().endswith(dialect.thinking.close)


def text_opening(dialect: Dialect, opening: str) -> str:
    """What to append to a generation prompt so that visible text starts at once."""
    if dialect.thinking and thinking_is_open(dialect, opening):
        return dialect.thinking.closing + dialect.text_header
    return dialect.text_header
