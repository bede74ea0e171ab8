"""A request's images, as the code that does not import llama.cpp sees them."""

from typing import Protocol

from strata.tokens import Tokens


class ImageSource(Protocol):
    @property
    def fingerprint(self) -> bytes:
        """Of the projector and its settings, which decide an image's ids."""

    def ids(self, digest: str) -> Tokens:
        """What stands for an image in the prompt."""
