"""Put a prompt's token ids together from frontiers and newly rendered text.

appended        [ the newest frontier's tokens ][ tail ]
edited turn     [ its tokens through the thinking ][ the client's version ][ tail ]
otherwise       [ the whole conversation, rendered anew ]
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from strata.dialects.dialect import text_opening, thinking_is_closed, thinking_is_open
from strata.errors import ContextOverflowError
from strata.images.ids import MARK, ImageSource, starts_of
from strata.prompt.frontier import Frontier, digest
from strata.prompt.history import History, KnownTurn
from strata.prompt.overflow import refuse_text
from strata.request import Message
from strata.store.records.store import RecordStore
from strata.template.format import ChatFormat, Frame
from strata.template.style import Style
from strata.tokens import Tokens, Vocabulary


@dataclass(frozen=True, slots=True)
class Assembled:
    tokens: Tokens
    # How many leading tokens are a frontier's.
    continued_tokens: int
    # The generation prompt, and the prefill after it.
    opening: str
    system_end: int | None
    last_user_start: int | None
    # Of the last note that the tokens hold.
    note_digest: bytes
    # Of the images beyond the frontier, with their markers.
    image_starts: tuple[int, ...]


@dataclass(frozen=True)
class PromptInputs:
    """What stays the same from one prompt to the next."""

    vocabulary: Vocabulary
    format: ChatFormat
    records: RecordStore
    keep_old_reasoning: bool
    max_prompt_tokens: int

    def rewrites(self, style: Style) -> bool:
        """Whether a new user turn has the history written anew."""
        return style.rewrites_history and not self.keep_old_reasoning

    def continued_turn(self, history: History, style: Style) -> KnownTurn | None:
        """The turn whose tokens the prompt should start with."""
        base, last_user = history.base(), history.last_user_turn()
        is_new_turn = base is not None and last_user is not None and last_user > base.index
        return None if is_new_turn and self.rewrites(style) else base


class Assembly:
    """One prompt in the making."""

    def __init__(
        self,
        inputs: PromptInputs,
        scope: bytes,
        history: History,
        frame: Frame,
        image_source: ImageSource | None,
    ) -> None:
        self._inputs, self._scope, self._history = inputs, scope, history
        self._format, self._frame = inputs.format, frame
        self._messages = list(history.messages)
        self._parts: list[Tokens] = []
        self._flags: list[int] = []
        self._image_source = image_source
        self._image_starts: list[int] = []

    def build(
        self, prefill: Message | None = None, cut_off: Frontier | None = None, note: str = ""
    ) -> Assembled:
        """`cut_off` is the turn whose text the prefill is. `note` is said once in a tool loop."""
        base = self._inputs.continued_turn(self._history, self._frame.style)
        last_user = self._history.last_user_turn()
        self._flag(last_user)
        continued = 0
        text = None
        messages, note_digest = self._messages, digest(note.encode()) if note else b""
        if base is not None:
            is_in_loop = last_user is None or last_user < base.index
            is_known = is_in_loop and base.frontier.turn.note_digest == note_digest
            self._messages = messages if is_known else self._with_note(note)
            continued = self._continue(base)
            text = self._rest(base.index) if continued else None
        if text is None:
            continued = 0
            self._messages = messages
            self._parts.clear()
            self._flags.clear()
            self._image_starts.clear()
            first_user = next((i for i, m in enumerate(self._messages) if m.role == "user"), None)
            self._flag(None if first_user == last_user else first_user)
            self._messages = self._with_note(note)
            text = self._rest(None) or ""
        opening = self._format.opening(text, self._frame)
        if prefill is None:
            self._add(text)
        else:
            opening += self._add_with_prefill(text, opening, prefill, cut_off)
        flags = self._flags
        system_end = flags[0] if flags and not continued else None
        return Assembled(
            np.concatenate(self._parts),
            continued,
            opening,
            system_end,
            flags[-1] if flags else None,
            note_digest,
            tuple(sorted(self._image_starts)),
        )

    def _add_with_prefill(
        self, text: str, opening: str, prefill: Message, cut_off: Frontier | None
    ) -> str:
        """Returns what now follows the generation prompt."""
        dialect, escape = self._format.dialect, self._format.tokenizer.escape
        thinking, thinks = dialect.thinking, self._frame.style.thinks
        start, reasoning, text_before = "", "", text_opening(dialect, opening)
        if thinking and (thought := self._thought_of(cut_off, opening)) is not None:
            self._add(text)
            self._parts.append(thought)
            text, text_before = "", thinking.after_close + dialect.text_header
        elif thinking and thinks and prefill.reasoning and not thinking_is_closed(dialect, opening):
            start = "" if thinking_is_open(dialect, opening) else thinking.opening
            reasoning, text_before = prefill.reasoning, thinking.closing + dialect.text_header
        if prefill.text:
            reasoning = reasoning.strip()
        else:
            text_before = ""
        self._add(text + start + escape(reasoning) + text_before + escape(prefill.text))
        return start + reasoning + text_before + prefill.text

    def _with_note(self, note: str) -> list[Message]:
        """It is flagged, since a later rendering, which lacks it, differs from there on."""
        if not note:
            return self._messages
        if not self._messages:
            return [Message("user", note)]
        *earlier, last = self._messages
        note = self._format.tokenizer.flag(note)
        if last.role == "user":
            return [*earlier, replace(last, text=f"{last.text}\n\n{note}")]
        return [*earlier, last, Message("system", note)]

    def _thought_of(self, frontier: Frontier | None, opening: str) -> Tokens | None:
        """A turn's sampled thinking, if that was closed and follows this generation prompt."""
        if not frontier or frontier.turn.thinking != "closed" or frontier.turn.opening != opening:
            return None
        tokens, turn = self._inputs.records.tokens(frontier.id), frontier.turn
        return None if tokens is None else tokens[turn.reply_start : turn.thinking_end]

    def _continue(self, base: KnownTurn) -> int:
        """Start with the base turn, and say how many tokens its frontier gave; 0 if it cannot."""
        if (sampled := self._sampled(base, from_reply=False)) is None:
            return 0
        tokens, text = sampled
        self._parts.append(tokens)
        self._add(text)
        return len(tokens)

    def _sampled(self, known: KnownTurn, from_reply: bool) -> tuple[Tokens, str] | None:
        """A frontier's tokens as far as they stand, and the client's version of the rest."""
        turn = known.frontier.turn
        # A moved turn was found by its id alone, so it may be another model's.
        if known.relation == "moved" and turn.format_key != self._format.fingerprint:
            return None
        # Its tokens would bring back reasoning that `Resolver` has withheld.
        if self._messages[known.index].reasoning != turn.reasoning:
            return None
        start = turn.reply_start if from_reply else 0
        tokens = self._inputs.records.tokens(known.frontier.id, start)
        if tokens is None:
            return None
        if known.relation != "edited" and turn.whole:
            return tokens, ""
        text = self._format.visible_part(self._messages[known.index], turn.thinking, self._frame)
        return None if text is None else (tokens[: turn.thinking_end - start], text)

    def _rest(self, anchor: int | None) -> str | None:
        """The text after the turn at `anchor`, or from the top.

        Where the template would drop reasoning that must be kept, each moved turn on the way is
        added as it was sampled, and the text returned follows the last of them.
        """
        if self._inputs.keep_old_reasoning and self._frame.style.rewrites_history:
            turns = self._history.known
            ends = [*(turn.index for turn in turns[1:]), len(self._messages)]
            for known, end in zip(turns, ends, strict=False):
                if anchor is not None and known.index <= anchor:
                    continue
                sampled = self._sampled(known, from_reply=True)
                if sampled is None or self._render(self._messages[:end], known.index) is None:
                    continue
                text_before = self._render(self._messages[: known.index], anchor)
                if text_before is None or not text_before.endswith(known.frontier.turn.opening):
                    continue
                self._add(text_before)
                self._parts.append(sampled[0])
                self._add(sampled[1])
                anchor = known.index
        return self._render(self._messages, anchor)

    def _render(self, messages: Sequence[Message], anchor: int | None) -> str | None:
        if anchor is None:
            return self._format.whole(messages, self._frame)
        return self._format.tail(messages, anchor, self._frame)

    def _flag(self, index: int | None) -> None:
        if index is not None:
            message = self._messages[index]
            self._messages[index] = replace(message, text=self._format.tokenizer.flag(message.text))

    def _add(self, text: str) -> None:
        if not text:
            return
        vocabulary, tokenizer = self._inputs.vocabulary, self._format.tokenizer
        first = not self._parts
        if first and vocabulary.leading_token is not None:
            text = text.removeprefix(vocabulary.bos_text)
            self._parts.append(np.array([vocabulary.leading_token], np.int32))
        refuse_text(text, tokenizer, self._inputs.max_prompt_tokens)
        images = self._images_in(text)
        encoded = tokenizer.encode(
            text,
            mid_text=not first,
            cache_scope=self._scope if first else None,
            images=self._image_source if images else None,
        )
        start = sum(map(len, self._parts))
        self._flags += (start + position for position in encoded.flags)
        for ids in images.values():
            self._image_starts += (start + at for at in starts_of(ids, encoded.tokens))
        self._parts.append(encoded.tokens)

    def _images_in(self, text: str) -> dict[str, Tokens]:
        """Decoding stops as soon as they overflow the context."""
        if self._image_source is None:
            return {}
        digests, images, tokens = MARK.findall(text), {}, 0
        for count, name in enumerate(digests, 1):
            images[name] = self._image_source.ids(name)
            tokens += len(images[name])
            if tokens > (most := self._inputs.max_prompt_tokens):
                raise ContextOverflowError(tokens * len(digests) // count, most)
        return images
