"""What the state store takes and gives."""

from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from strata.tokens import Logits

Blob = NDArray[np.uint8]


class Layout(Enum):
    """What it takes to restore a position. The values name folders of state files."""

    # Attention only: any position that segments cover.
    SEGMENTS = "layers"
    SEGMENTS_AND_CHECKPOINTS = "checkpoints"
    # No segments: a checkpoint is a snapshot of the whole sequence.
    WHOLE = "whole"


class CheckpointKind(Enum):
    """Why a checkpoint was taken. The values are bits, shared with the core and state files."""

    SYSTEM_END = 1
    USER_START = 2
    BRANCH = 4
    PERIODIC = 8
    PROMPT_END = 16
    THINKING_END = 32
    REPLY_END = 64


@dataclass(frozen=True, slots=True)
class Match:
    # The prefix that segments cover; without segments, the prefix shared with any snapshot.
    held_tokens: int
    # The deepest position that can be restored.
    position: int
    # Whether the checkpoint at `position` has its row of logits.
    has_logits: bool


@dataclass(frozen=True, slots=True)
class Segment:
    """The KV of positions `[start, end)`. The blob may hold more cells, on either side."""

    start: int
    end: int
    blob: Blob


@dataclass(frozen=True, slots=True)
class Body:
    """The bytes of one segment or checkpoint."""

    blob: Blob
    logits: Logits | None = None

    @property
    def size_bytes(self) -> int:
        return self.blob.nbytes + (0 if self.logits is None else self.logits.nbytes)
