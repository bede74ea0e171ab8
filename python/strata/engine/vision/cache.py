"""The images of one request, and what is remembered of them from one request to the next."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, product
from math import ceil
from typing import Any

import numpy as np
from cachetools import LRUCache

from strata.errors import EngineError
from strata.images import pixels
from strata.images.ids import LEAST_CELLS, ImageKey, key_of, slice_ids, slice_named_by
from strata.llama.batch import Embedded
from strata.llama.projector import Projector, SliceSize
from strata.request import Omission
from strata.settings import MIB
from strata.system.pacing import pace
from strata.tokens import Tokens, Vocabulary

log = logging.getLogger(__name__)

_IDS_BYTES = 32 * MIB
# An image is prefilled again where the text before it has changed, but need not be encoded again.
_ROWS_BYTES = 256 * MIB
# Pixels wait here between a request's preparation and its turn in the engine.
_PIXELS_BYTES = 128 * MIB
# Decoding an image counts as tokenizing so many characters, which puts it in the slow lane.
_DECODING_CHARS = 200_001
_HALVINGS = range(8)

# Encoded slices, by their image and their number in it.
Parts = dict[tuple[ImageKey, int], Embedded]


class ImageCache:
    """One for the server. Each entry belongs to one scope."""

    def __init__(self, projector: Projector, vocabulary: Vocabulary, context_tokens: int) -> None:
        self.projector, self.vocabulary = projector, vocabulary
        # An image that filled the context would end its conversation.
        self.max_image_tokens = context_tokens // 2
        self.lock = threading.Lock()
        # Held while a file is unpacked, which may take hundreds of megabytes.
        self.decoding = threading.Lock()
        # An image's ids, or why it cannot be shown.
        self.ids: LRUCache[tuple[bytes, str], Tokens | str] = LRUCache(
            _IDS_BYTES, lambda ids: 4 * len(ids) + 512
        )
        self.pixels: LRUCache[tuple[bytes, str], pixels.Pixels] = LRUCache(
            _PIXELS_BYTES, lambda image: image.nbytes + 512
        )
        self.rows: LRUCache[tuple[bytes, ImageKey, int], Embedded] = LRUCache(
            _ROWS_BYTES, lambda part: part.rows.nbytes
        )

    def forget(self, scope: bytes) -> None:
        caches: list[LRUCache[Any, Any]] = [self.ids, self.pixels, self.rows]
        with self.lock:
            for entries in caches:
                for key in [key for key in entries if key[0] == scope]:
                    del entries[key]


@dataclass
class RequestImages:
    cache: ImageCache
    scope: bytes
    # In base64, by their digests.
    files: Mapping[str, str]
    omitted: list[Omission] = field(default_factory=list)

    @property
    def fingerprint(self) -> bytes:
        return self.cache.projector.fingerprint

    def ids(self, digest: str) -> Tokens:
        """With the model's markers around it; or those of a note, if it cannot be shown."""
        with self.cache.lock:
            ids = self.cache.ids.get((self.scope, digest))
        if ids is None:
            pace(_DECODING_CHARS)
            try:
                ids = self._fitted(digest)
            except pixels.UnusableImageError as error:
                log.warning("a note stands in for an image: %s", error.__cause__ or error)
                ids = str(error)
            with self.cache.lock:
                self.cache.ids[self.scope, digest] = ids
        if not isinstance(ids, str):
            return ids
        if (omission := Omission("image", "image", ids)) not in self.omitted:
            self.omitted.append(omission)
        return self.cache.vocabulary.tokenize(f"\n\n[image omitted: {ids}]\n\n", mid_text=True)

    def encoded(self, ids: Tokens) -> Embedded | None:
        """The slice with these ids, if it was encoded lately."""
        with self.cache.lock:
            return self.cache.rows.get((self.scope, *slice_named_by(ids)))

    def encode(self, ids: Tokens, is_wanted: Callable[[], bool]) -> Parts:
        """That slice and the rest of its image. It takes seconds."""
        (key, first), parts = slice_named_by(ids), {}
        if key not in self._sources:
            raise EngineError("the prompt has an image that the request lacks")
        digest, halvings = self._sources[key]
        image = pixels.halved(self._pixels(digest), halvings)
        with self.cache.lock:
            self.cache.pixels.pop((self.scope, digest), None)
        for number, part in enumerate(self.cache.projector.encode(image, first), first):
            parts[key, number] = part
            with self.cache.lock, suppress(ValueError):
                self.cache.rows[self.scope, key, number] = part
            if not is_wanted():
                break
        return parts

    @cached_property
    def _sources(self) -> dict[ImageKey, tuple[str, int]]:
        return {self._key(*source): source for source in product(self.files, _HALVINGS)}

    def _key(self, digest: str, halvings: int) -> ImageKey:
        """It tells the scale, so that recorded ids keep their meaning under other settings."""
        return key_of(digest + "/" * halvings, self.fingerprint)

    def _pixels(self, digest: str) -> pixels.Pixels:
        cache, name = self.cache, (self.scope, digest)
        with cache.decoding:
            with cache.lock:
                image = cache.pixels.get(name)
            if image is None:
                image = pixels.decode(self.files[digest])
                with cache.lock:
                    cache.pixels[name] = image
        return image

    def _fitted(self, digest: str) -> Tokens:
        """At the largest scale that the model can take."""
        # All of it is decoded, since only that shows damage.
        height, width, _ = self._pixels(digest).shape
        projector, error = self.cache.projector, None
        for halvings in _HALVINGS:
            try:
                parts = projector.layout(ceil(width / 2**halvings), ceil(height / 2**halvings))
            except EngineError as refusal:
                error = refusal
                continue
            cells = [part.cells for part in parts if isinstance(part, SliceSize)]
            if min(cells) < LEAST_CELLS:
                raise pixels.UnusableImageError("it is too small; see --image-min-tokens")
            # mtmd gives a thin image more cells than its own limit.
            fits_a_batch = max(cells) <= (projector.most_cells or max(cells))
            if fits_a_batch and sum(cells) <= self.cache.max_image_tokens:
                return _ids_of(parts, self._key(digest, halvings))
        raise pixels.UnusableImageError("it needs a larger --ctx-size or -ub") from error


def _ids_of(parts: list[Tokens | SliceSize], key: ImageKey) -> Tokens:
    numbers = count()
    return np.concatenate(
        [
            slice_ids(key, next(numbers), part.cells, part.positions)
            if isinstance(part, SliceSize)
            else part
            for part in parts
        ]
    )
