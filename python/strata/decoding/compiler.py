"""Compiles what a request allows into a token mask, with llguidance."""

import threading
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from strata.decoding.marker_tokens import MarkerTokens
from strata.decoding.masks import GrammarMask
from strata.dialects.grammar.answer import Allowed, Shape, reply_grammar
from strata.dialects.grammar.lark import SchemaError, reason_in
from strata.dialects.grammar.loosen import loosened, pointer
from strata.dialects.grammar.size import TooLargeError, check_finite, check_size
from strata.dialects.schema import Schema
from strata.errors import InvalidRequestError
from strata.events import Unenforced
from strata.system.pacing import pace

# Each value of an enum and each optional property is an item, and the default allows 2,000.
# A mask counts them again for each token that spans punctuation, so its need depends on the
# vocabulary: the widest object allowed takes up to 100,000, and the default allows 50,000.
_LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=1_000_000)
_TRIAL_LIMITS = LLParserLimits(max_items_in_row=50_000, precompute_large_lexemes=False)
# Even a strict schema may lose these: a format only annotates, and `oneOf` still holds as `anyOf`.
_TOLERATED = ("format", "oneOf")
# llguidance lets no text match a token whose bytes start with this.
_NEVER_TEXT = b"\xff"


class _Pieces:
    """The vocabulary as llguidance wants it. A dialect's markers count as text."""

    bos_token_id = None

    def __init__(self, markers: MarkerTokens) -> None:
        vocabulary, spelled = markers.vocabulary, markers.dialect.markers
        self._markers = markers
        self.eos_token_id = min(markers.end_tokens)
        self.tokens = [vocabulary.piece(token) for token in range(vocabulary.size)]
        controls = {t for text, t in vocabulary.control_tokens.items() if text not in spelled}
        self._hidden = controls | markers.end_tokens
        for token in self._hidden:
            self.tokens[token] = _NEVER_TEXT + self.tokens[token]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize text that the grammar forces, which may spell a control token."""
        decoded = text.decode(errors="replace")
        tokens = self._markers.tokenize(decoded)
        if self._hidden.isdisjoint(tokens):
            return tokens
        return [token for char in decoded for token in self._markers.tokenize(char)]


class Compiler:
    """Safe to use from any thread. Builds nothing until a request needs it."""

    def __init__(self, markers: MarkerTokens) -> None:
        self.markers = markers
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def token_mask(self, allowed: Allowed) -> tuple[GrammarMask, list[Unenforced]]:
        """A strict schema that cannot be held is refused. Of another, all is held that can be.

        The answer's schema has passed `refuse_oversized`.
        """
        for shape in allowed.tools:
            refuse_oversized(shape, "tools")
        with suppress(SchemaError):
            return self._compile(allowed), []
        unenforced: list[Unenforced] = []
        tools = [self._held(tool, unenforced, is_tool=True) for tool in allowed.tools]
        answer = allowed.answer and self._held(allowed.answer, unenforced, is_tool=False)
        try:
            mask = self._compile(replace(allowed, tools=tools, answer=answer))
        except SchemaError as error:
            message = f"the request's schemas cannot be enforced together: {error}"
            raise InvalidRequestError(message, "tools" if tools else "response_format") from None
        return mask, unenforced

    def gbnf(self, grammar: str) -> GrammarMask:
        """A client's own grammar, in llama.cpp's notation."""
        try:
            return self._matcher(gbnf_to_lark(grammar))
        except CancelledError:
            raise
        # The converter raises plain exceptions, and recurses as deep as the grammar nests.
        except Exception as error:
            reason = reason_in(str(error))
            raise InvalidRequestError(f"grammar is not usable GBNF: {reason}", "grammar") from None

    def _held(self, shape: Shape, unenforced: list[Unenforced], *, is_tool: bool) -> Shape:
        """Without the keywords that it adds to `unenforced`."""

        def check(schema: Schema) -> None:
            trial = replace(shape, schema=schema)
            alone = Allowed([trial]) if is_tool else Allowed(answer=trial)
            self._compile(alone, _TRIAL_LIMITS)

        schema, failures = loosened(shape.schema, check)
        for path, error in failures.items():
            if shape.strict and path[-1] not in _TOLERATED:
                message = f"the schema of {shape.name!r} cannot be enforced at {pointer(path)}"
                param = "tools" if is_tool else "response_format"
                raise InvalidRequestError(f"{message}: {error}", param)
            unenforced.append(Unenforced(shape.name, pointer(path), str(error)))
        return replace(shape, schema=schema)

    def _compile(self, allowed: Allowed, limits: LLParserLimits = _LIMITS) -> GrammarMask:
        for shape in filter(None, (*allowed.tools, allowed.answer)):
            check_finite(shape.schema)
        return self._matcher(reply_grammar(self.markers.dialect, allowed), limits)

    def _matcher(self, grammar: str, limits: LLParserLimits = _LIMITS) -> GrammarMask:
        """Anew for each request: copies of a matcher share a lexer, and fail when it does."""
        tokenizer = self._shared_tokenizer()
        pace(len(grammar))
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise SchemaError(reason_in(matcher.get_error()))
        return GrammarMask(matcher, tokenizer, self.markers)

    def _shared_tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = LLTokenizer(TokenizerWrapper(_Pieces(self.markers)))
            return self._tokenizer


def refuse_oversized(shape: Shape, param: str) -> None:
    try:
        check_size(shape.schema)
    except TooLargeError as error:
        message = f"the schema of {shape.name!r:.100} is past a limit: {error}"
        raise InvalidRequestError(message, param) from None
