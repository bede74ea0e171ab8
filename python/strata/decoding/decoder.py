"""One reply, a row of logits at a time.

Strata may add tokens of its own to the live reply: to close the thinking when its budget is spent
or when the model ends its turn inside it, to go on where it ends with nothing said, and to open a
call that the request demands. They are evaluated like sampled ones, so nothing is prefilled.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from strata.decoding.logprobs import LogprobLabeller, token_logprobs
from strata.decoding.marker_tokens import MarkerTokens, Mask
from strata.decoding.masks import ClosingMask, GrammarMask, TokenMask
from strata.decoding.output import Sampled
from strata.decoding.partial import PartialReply
from strata.dialects.dialect import Tagged
from strata.dialects.parsing.parser import Phase
from strata.events import Repair, StopReason
from strata.tokens import Logits, Step

# How much white space may come before the thinking in a reply that is held to a grammar.
_MAX_SPACE_CHARS = 2
# White space that may follow an argument beyond what its grammar has.
_MAX_GAP_BYTES = 16
# Enough for a closing tag in single bytes, and that white space.
_TAG_TOKENS = 64


class Sampler(Protocol):
    def sample(self, logits: Logits, allowed: Mask | None = None) -> int: ...

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Rules:
    max_tokens: int
    budget_tokens: int | None = None
    # Ends the thinking when the budget is spent.
    budget_message: str = ""
    top_logprobs: int | None = None
    # Holds what follows the thinking.
    grammar: GrammarMask | None = None
    # The grammar is the client's own, and knows nothing of the dialect's framing.
    is_exact: bool = False
    # What Strata then writes before the text.
    header: str = ""
    force_call: bool = False
    one_call: bool = False


class ReplyDecoder:
    def __init__(
        self,
        reply: PartialReply,
        rules: Rules,
        markers: MarkerTokens,
        sampler: Sampler,
        labeller: LogprobLabeller,
    ) -> None:
        self._reply = reply
        self._parser = reply.parser
        self._rules = rules
        self._markers = markers
        self._dialect = markers.dialect
        self._sampler = sampler
        self._labeller = labeller
        self._token_mask: TokenMask | None = None
        self._queued: deque[int] = deque()
        self._cut_reason: StopReason = "cancelled" if rules.max_tokens else "length"
        self._is_over = not rules.max_tokens
        self._has_closed_thinking = self._has_gone_on = False
        # How many of the queued tokens are framing that the mask knows nothing of.
        self._unmasked_tokens = 0
        # Where the run of tokens began that the mask has left to the model.
        self._free_from = 0
        self._checkpoint_at: int | None = None
        self._sampled: Sampled | None = None
        phase = self._parser.phase
        may_open = phase is Phase.UNDECIDED and markers.can_open_thinking
        self.may_think = may_open or phase is Phase.THINKING
        if phase is Phase.ANSWERING:
            self._begin_answer("")

    def advance(self, logits: Logits) -> Step:
        ids = self._reply.ids
        start, self._checkpoint_at = len(ids), None
        if not (self._queued or self._is_over):
            self._choose(logits)
        while self._queued and not self._is_over:
            self._take(self._queued.popleft(), logits)
            # Each token's log-probabilities need a row of their own.
            if self._rules.top_logprobs is not None:
                break
        if self._is_over:
            return Step()
        return Step(
            ids[start:], None if self._checkpoint_at is None else self._checkpoint_at - start
        )

    def forced(self) -> Sequence[int]:
        """What is bound to come next."""
        return list(self._queued) or (self._token_mask.forced() if self._token_mask else ())

    def finish(self) -> Sampled:
        """Flush what is held back. A reply that `advance` never ended was cancelled."""
        if self._sampled is None:
            self._sampled = self._reply.finish(self._cut_reason)
            self._labeller.flush()
        return self._sampled

    def _choose(self, logits: Logits) -> None:
        """Queue what comes next."""
        phase, budget = self._parser.phase, self._rules.budget_tokens
        is_spent = budget is not None and len(self._reply.ids) >= budget and phase is Phase.THINKING
        if is_spent and self._reply.at_whole_character:
            self._parser.interrupt()
            self._close_thinking(self._rules.budget_message)
            return
        token = self._sampler.sample(logits)
        is_end = token in self._markers.end_tokens
        if is_end and phase is Phase.THINKING:
            if not self._parser.interrupt(self._may_stand):
                self._note_early_end()
                self._close_thinking("")
                return
        elif is_end and not self._has_gone_on and self._go_on(logits):
            return
        elif self._rules.grammar and phase is Phase.UNDECIDED and self._must_answer(token):
            self._begin_answer(self._reply.undecided_text)
            if self._queued:
                return
        self._queued.append(
            self._masked(token, logits, self._token_mask) if self._token_mask else token
        )

    def _go_on(self, logits: Logits) -> bool:
        """Queue something in place of an end token that would leave the answer empty."""
        thinking, written = self._dialect.thinking, self._reply.empty_answer()
        if (
            not thinking
            or written is None
            or (self._token_mask and not self._token_mask.is_complete)
        ):
            return False
        allowed = ~self._markers.end_mask
        if self._token_mask:
            allowed &= self._token_mask.mask()
        elif written != thinking.after_close and thinking.after_close.startswith(written):
            self._append(thinking.after_close.removeprefix(written))
        if not self._queued and allowed.any():
            self._queued.append(self._sampler.sample(logits, allowed))
        if self._queued:
            self._note_early_end()
        return bool(self._queued)

    def _note_early_end(self) -> None:
        self._has_gone_on = True
        self._reply.output.add_slip(Repair("early_end"))

    def _masked(self, token: int, logits: Logits, token_mask: TokenMask) -> int:
        """Sampling again under the mask, only after a miss, gives the masked distribution."""
        is_end = token in self._markers.end_tokens
        if token_mask.is_complete if is_end else token_mask.allows(token):
            return token
        after_close = None if is_end else self._after_closing_tag(token)
        if after_close and after_close.isspace() and len(after_close) <= _MAX_GAP_BYTES:
            # Only what follows it shows whether the string has ended.
            self._unmasked_tokens = 1
            return token
        if after_close and after_close.lstrip()[:1] not in b"<":
            # The mask would cut the string short. The parser finds its end, or breaks the call.
            self._token_mask = None
            self._reply.output.add_unenforced("a string in the call holds its own closing tag")
            return token
        self._free_from = len(self._reply.ids) + 1
        # A model that strays after its calls must not be pushed into one more.
        is_done = self._reply.output.unclosed is not None and token_mask.is_complete
        return self._sampler.sample(
            logits, self._markers.end_mask if is_done else token_mask.mask()
        )

    def _after_closing_tag(self, token: int) -> bytes | None:
        """What this token would make of the text after a closing tag that the model just chose."""
        ids, syntax = self._reply.ids, self._dialect.calls.arguments
        if not isinstance(syntax, Tagged) or not self._reply.output.is_in_a_call:
            return None
        free = ids[max(self._free_from, len(ids) - _TAG_TOKENS) :]
        written = b"".join(map(self._markers.piece, [*free, token]))
        _, close, after = written.rpartition(syntax.close.encode())
        return after if close else None

    def _take(self, token: int, logits: Logits) -> None:
        reply, parser, rules = self._reply, self._parser, self._rules
        if rules.top_logprobs is not None:
            vocabulary = self._markers.vocabulary
            self._labeller.put(token_logprobs(logits, token, rules.top_logprobs, vocabulary))
        if token in self._markers.end_tokens:
            reply.add_end(token)
            self._is_over = True
            return
        self._sampler.accept(token)
        if self._unmasked_tokens:
            self._unmasked_tokens -= 1
        elif self._token_mask:
            self._token_mask.accept(token)
        phase, held_call = parser.phase, parser.holds_call
        reply.add(token)
        if parser.phase is not phase:
            self._change_phase(phase)
        elif not held_call and parser.holds_call:
            self._ask_for_checkpoint(len(reply.ids) - 1)
        if rules.one_call and not self._token_mask and reply.output.unclosed is not None:
            may_go_on = not reply.output.calls
            self._token_mask = ClosingMask(reply.output.unclosed, self._markers, may_go_on)
        if reply.output.has_stopped or len(reply.ids) >= rules.max_tokens:
            self._cut_reason, self._is_over = "length", True

    def _change_phase(self, before: Phase) -> None:
        parser, position = self._parser, len(self._reply.ids)
        if parser.phase is Phase.THINKING:
            self._token_mask = None
            if parser.holds_call:
                self._ask_for_checkpoint(position - 1)
        elif before is Phase.THINKING:
            self._ask_for_checkpoint(position)
            self._begin_answer(parser.after_thinking, self._after_close())

    def _ask_for_checkpoint(self, position: int) -> None:
        if self._checkpoint_at is None:
            self._checkpoint_at = position

    def _close_thinking(self, last_words: str) -> None:
        assert self._dialect.thinking
        self._has_closed_thinking = True
        self._ask_for_checkpoint(len(self._reply.ids))
        # The words may be a client's, and must not become a marker.
        if self._markers.is_plain(last_words):
            self._append(last_words + self._dialect.thinking.closing)
        else:
            for text in (*last_words, self._dialect.thinking.closing):
                self._append(text)

    def _after_close(self) -> str:
        """What the template writes after the closing marker, unless it is on its way."""
        thinking = self._dialect.thinking
        return thinking.after_close if thinking and not self._has_closed_thinking else ""

    def _begin_answer(self, written: str, text_before: str = "") -> None:
        """Start holding the reply to its grammar. `written` is what it has after any thinking."""
        grammar = self._rules.grammar
        if grammar is None:
            return
        if self._rules.is_exact:
            self._token_mask = grammar.after("")
            self._complete(written, text_before, self._rules.header)
            self._unmasked_tokens = len(self._queued)
            return
        self._token_mask = grammar.after(written) or grammar
        if self._rules.force_call:
            self._complete(written, text_before, self._dialect.calls.opening)

    def _complete(self, written: str, text_before: str, opening: str) -> None:
        """Append the rest of an opening, unless the reply has gone another way."""
        if not written:
            self._append(text_before + opening)
        elif opening.lstrip().startswith(written.lstrip()):
            self._append(opening.lstrip().removeprefix(written.lstrip()))

    def _append(self, text: str) -> None:
        self._queued.extend(self._markers.tokenize(text))

    def _must_answer(self, token: int) -> bool:
        """Whether a grammar takes over from here, in a reply that could have begun by thinking."""
        return not self._token_mask and not self._opens_thinking(token)

    def _opens_thinking(self, token: int) -> bool:
        thinking = self._dialect.thinking
        if not thinking or not self._markers.can_open_thinking:
            return False
        text = self._reply.undecided_text + self._markers.piece(token).decode(errors="replace")
        text = text.removeprefix(self._dialect.message_start)
        words, opener, markers = text.lstrip(), thinking.open.lstrip(), self._dialect.markers
        # White space that no thinking follows would break a grammar of the client's.
        most = len(thinking.open) - len(opener) if self._rules.is_exact else _MAX_SPACE_CHARS
        if len(text) - len(words) > most or token in self._markers.end_tokens:
            return False
        is_marker_first = not words or words.startswith(markers) or not opener.startswith(markers)
        return is_marker_first and opener.startswith(words[: len(opener)])

    def _may_stand(self, calls: str) -> bool:
        """Whether calls written inside the thinking, with no mask, are ones that it allows."""
        if self._rules.grammar is None:
            return True
        token_mask = self._rules.grammar.after(calls.rstrip())
        return token_mask is not None and token_mask.is_complete
