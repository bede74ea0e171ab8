"""The tokens of one pass, as llama.cpp takes them."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llama_cpp

from strata.errors import EngineError
from strata.llama.binding import freer
from strata.tokens import Tokens


def _keeping_the_gil(function: Any) -> Any:
    """For a call made once a token. Beside a busy thread, getting the GIL back takes 5 ms."""
    address = ctypes.cast(function, ctypes.c_void_p).value
    assert address
    return ctypes.PYFUNCTYPE(function.restype, *function.argtypes)(address)


_clear = _keeping_the_gil(llama_cpp.llama_batch_ext_clear)
_add_token = _keeping_the_gil(llama_cpp.llama_batch_ext_add_token)
_set_position = _keeping_the_gil(llama_cpp.llama_batch_ext_set_pos)
_set_logits = _keeping_the_gil(llama_cpp.llama_batch_ext_set_output_logits)


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens of one sequence in a batch. Logits come for the last one, if at all."""

    sequence: int
    start: int
    tokens: Tokens
    wants_logits: bool


class Batch:
    def __init__(self, context: Any) -> None:
        self.handle: Any = llama_cpp.llama_batch_ext_init(context)
        freer(self, llama_cpp.llama_batch_ext_free, self.handle)

    def fill(self, spans: Sequence[Span]) -> list[int | None]:
        """Replace the batch's tokens. Gives the index of each span's row of logits."""
        _clear(self.handle)
        return [self._add(span) for span in spans]

    def _add(self, span: Span) -> int | None:
        position, index = ctypes.c_int32(), None
        for position.value, token in enumerate(span.tokens.tolist(), span.start):
            if (index := _add_token(self.handle, span.sequence, token)) < 0:
                raise EngineError(f"llama.cpp refused token {token} for a batch ({index})")
            _set_position(self.handle, index, position)
        if not span.wants_logits:
            return None
        _set_logits(self.handle, index, True)
        return index
