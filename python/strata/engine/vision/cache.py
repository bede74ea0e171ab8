"""The images of one request, and what is remembered of them from one request to the next."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from cachetools import LRUCache

from strata.errors import EngineError
from strata.images import pixels
from strata.images.ids import LEAST_CELLS, ImageKey, key_of, slice_ids, slice_named_by
from strata.llama.batch import Embedded
from strata.llama.projector import Projector, SliceSize
from strata.settings import MIB
from strata.system.pacing import pace
from strata.tokens import Tokens, Vocabulary

log = logging.getLogger(__name__)

_IDS_BYTES = 32 * MIB
# An image is read again where the text before it has changed, but need not be encoded again.
_ROWS_BYTES = 256 * MIB
# Decoding an image counts as tokenizing so many characters, which puts it in the slow lane.
_DECODING_CHARS = 200_001

# Encoded slices, by their image and their number in it.
Parts = dict[tuple[ImageKey, int], Embedded]


class ImageCache:
    """One for the server. Each entry belongs to one scope."""

    def __init__(self, projector: Projector, vocabulary: Vocabulary) -> None:
        self.projector, self.vocabulary = projector, vocabulary
        self.lock = threading.Lock()
        self.ids: LRUCache[tuple[bytes, str], Tokens] = LRUCache(
            _IDS_BYTES, lambda ids: ids.nbytes + 512
        )
        self.rows: LRUCache[tuple[bytes, ImageKey, int], Embedded] = LRUCache(
            _ROWS_BYTES, lambda part: part.rows.nbytes
        )


@dataclass
class RequestImages:
    cache: ImageCache
    scope: bytes
    # In base64, by their digests.
    files: Mapping[str, str]

    @property
    def fingerprint(self) -> bytes:
        return self.cache.projector.fingerprint

    def check_sizes(self, digests: Iterable[str]) -> None:
        """Before any of them is decoded."""
        for digest in digests:
            if self._known_ids(digest) is None:
                pace()
                with suppress(pixels.DamagedImageError):
                    pixels.check_size(self.files[digest])

    def ids(self, digest: str) -> Tokens:
        """With the model's markers around it; or those of a note, if it cannot be shown."""
        if (ids := self._known_ids(digest)) is None:
            pace(_DECODING_CHARS)
            try:
                ids = self._lay_out(digest)
            except (pixels.DamagedImageError, EngineError) as error:
                log.warning("a note stands in for an image: %s", error)
                note = (
                    "\n\n[image omitted: it is damaged, or its format or shape cannot be read]\n\n"
                )
                ids = self.cache.vocabulary.tokenize(note, mid_text=True)
            with self.cache.lock:
                self.cache.ids[self.scope, digest] = ids
        return ids

    def encoded(self, ids: Tokens) -> Embedded | None:
        """The slice with these ids, if it was encoded lately."""
        with self.cache.lock:
            return self.cache.rows.get((self.scope, *slice_named_by(ids)))

    def encode(self, ids: Tokens, is_wanted: Callable[[], bool]) -> Parts:
        """That slice and the rest of its image. It takes seconds."""
        (key, first), parts = slice_named_by(ids), {}
        if key not in self._digests:
            raise EngineError("the prompt has an image that the request lacks")
        image = pixels.decode(self.files[self._digests[key]])
        for number, part in enumerate(self.cache.projector.encode(image, first), first):
            parts[key, number] = part
            with self.cache.lock, suppress(ValueError):
                self.cache.rows[self.scope, key, number] = part
            if not is_wanted():
                break
        return parts

    @cached_property
    def _digests(self) -> dict[ImageKey, str]:
        return {key_of(digest, self.fingerprint): digest for digest in self.files}

    def _known_ids(self, digest: str) -> Tokens | None:
        with self.cache.lock:
            return self.cache.ids.get((self.scope, digest))

    def _lay_out(self, digest: str) -> Tokens:
        # All of it is decoded, since only that shows damage.
        height, width, _ = pixels.decode(self.files[digest]).shape
        key, parts, slices = key_of(digest, self.fingerprint), [], 0
        for part in self.cache.projector.layout(width, height):
            if not isinstance(part, SliceSize):
                parts.append(part)
            elif part.cells < LEAST_CELLS:
                raise pixels.DamagedImageError("it is too small; see --image-min-tokens")
            elif part.cells > (self.cache.projector.most_cells or part.cells):
                # mtmd gives a thin image more than its own limit.
                raise pixels.DamagedImageError(f"its shape needs -ub {part.cells} or more")
            else:
                parts.append(slice_ids(key, slices, part.cells, part.positions))
                slices += 1
        return np.concatenate(parts)
