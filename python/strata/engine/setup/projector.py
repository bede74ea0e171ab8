"""Loading the projector."""

import logging
from dataclasses import replace

from strata.errors import StartupError
from strata.llama.projector import Projector, SliceSize
from strata.llama.weights import Weights
from strata.settings import Settings

log = logging.getLogger(__name__)

_LARGE_SIDE = 4096


def open_projector(weights: Weights, settings: Settings, piece_tokens: int) -> Projector | None:
    if settings.mmproj is None:
        return None
    try:
        return _within_a_piece(weights, settings, piece_tokens)
    except StartupError as error:
        # The user has named it.
        if settings.mmproj_auto is False:
            raise
        log.warning("serving text only: %s", error)
        return None


def _within_a_piece(weights: Weights, settings: Settings, piece_tokens: int) -> Projector:
    """llama.cpp aborts on a slice without a causal mask that it would have to compute in pieces."""
    least = min(settings.image_min_tokens or 0, piece_tokens) or None
    for tried in (
        settings,
        replace(settings, image_min_tokens=least, image_max_tokens=piece_tokens),
    ):
        projector = Projector(weights, tried)
        parts = [] if projector.is_causal else projector.layout(_LARGE_SIDE, _LARGE_SIDE)
        cells = max((part.cells for part in parts if isinstance(part, SliceSize)), default=0)
        if cells <= piece_tokens:
            projector.most_cells = None if projector.is_causal else piece_tokens
            if tried is not settings:
                log.info("an image takes at most %d tokens; a larger -ub allows more", piece_tokens)
            return projector
        projector.close()
    raise StartupError(
        f"this model prefills an image in one piece, so it needs -ub {cells} or more"
    )
