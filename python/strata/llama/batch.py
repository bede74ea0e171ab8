"""The tokens of one pass, as llama.cpp takes them."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from strata.errors import EngineError
from strata.llama.binding import freer, keeping_the_gil, pointer_to
from strata.tokens import Tokens

_clear = keeping_the_gil(llama_cpp.llama_batch_ext_clear)
_add_token = keeping_the_gil(llama_cpp.llama_batch_ext_add_token)
_add_row = keeping_the_gil(llama_cpp.llama_batch_ext_add_embd)
_set_position = keeping_the_gil(llama_cpp.llama_batch_ext_set_pos)
_set_state = keeping_the_gil(llama_cpp.llama_batch_ext_set_embd_state)
_set_logits = keeping_the_gil(llama_cpp.llama_batch_ext_set_output_logits)

# The last layer's output: a row, or one for each of some tokens.
Hidden = NDArray[np.float32]


@dataclass(slots=True)
class Span:
    """Tokens of one sequence in a batch."""

    sequence: int
    start: int
    tokens: Tokens
    # So many of the last tokens get an output: a row of logits, or what pooling needs.
    outputs: int
    # For a draft head: the row before each token.
    states: Hidden | None = None


@dataclass(frozen=True, slots=True)
class Embedded:
    """A slice of an image, as the encoder gave it."""

    rows: NDArray[np.float32]
    # Each cell's four positions are `offsets + slopes * start`.
    offsets: NDArray[np.int32]
    slopes: NDArray[np.int32]
    is_causal: bool


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """Some cells of a slice that is at `start`. They take a batch of their own."""

    sequence: int
    start: int
    part: Embedded
    cells: range
    states: Hidden | None = None


def _row(values: NDArray[np.float32]) -> Any:
    return llama_cpp.llama_embd(pointer_to(values, ctypes.c_float), 1, len(values))


class Batch:
    def __init__(self, context: Any) -> None:
        self.handle: Any = llama_cpp.llama_batch_ext_init(context)
        freer(self, llama_cpp.llama_batch_ext_free, self.handle)

    def fill(self, spans: Sequence[Span]) -> list[int]:
        """Replace the batch's tokens. Gives the indices of those that get an output."""
        _clear(self.handle)
        outputs = [index for span in spans for index in self._add(span)]
        for index in outputs:
            _set_logits(self.handle, index, True)
        return outputs

    def fill_with_image(self, span: ImageSpan) -> None:
        _clear(self.handle)
        part = span.part
        positions = part.offsets + part.slopes * np.int32(span.start)
        for cell in span.cells:
            if (index := _add_row(self.handle, span.sequence, _row(part.rows[cell]))) < 0:
                raise EngineError(f"llama.cpp refused an image's cell for a batch ({index})")
            _set_position(self.handle, index, pointer_to(positions[cell], ctypes.c_int32))
            if span.states is not None:
                _set_state(self.handle, index, _row(span.states[cell - span.cells.start]))

    def _add(self, span: Span) -> range:
        position, index = ctypes.c_int32(), -1
        for position.value, token in enumerate(span.tokens.tolist(), span.start):
            if (index := _add_token(self.handle, span.sequence, token)) < 0:
                raise EngineError(f"llama.cpp refused token {token} for a batch ({index})")
            _set_position(self.handle, index, position)
            if span.states is not None:
                _set_state(self.handle, index, _row(span.states[position.value - span.start]))
        return range(index + 1 - span.outputs, index + 1)
