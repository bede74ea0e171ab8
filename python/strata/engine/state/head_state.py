"""The draft head's part of a segment or checkpoint, which follows llama.cpp's own bytes.

    | the model's state | the head's | its length, 8 | the head's fingerprint, 16 | MAGIC |

So it is kept, evicted and checked with the model's, and either serves without the other.
"""

import numpy as np

from strata.store import Blob

_MAGIC = b"STRATA-MTP-HEAD1"
_FINGERPRINT_BYTES = 16
_TRAILER_BYTES = 8 + _FINGERPRINT_BYTES + len(_MAGIC)


def head_trailer(head_state: Blob, fingerprint: bytes) -> Blob:
    trailer = len(head_state).to_bytes(8, "little") + fingerprint + _MAGIC
    return np.concatenate([head_state, np.frombuffer(trailer, np.uint8)])


def split(blob: Blob, fingerprint: bytes | None) -> tuple[Blob, Blob | None]:
    """The model's state, and the head's if it is that head's."""
    trailer = blob[-_TRAILER_BYTES:].tobytes()
    if not trailer.endswith(_MAGIC):
        return blob, None
    end = len(blob) - _TRAILER_BYTES
    start = end - int.from_bytes(trailer[:8], "little")
    is_own = trailer[8 : 8 + _FINGERPRINT_BYTES] == fingerprint
    return blob[:start], blob[start:end] if is_own else None
