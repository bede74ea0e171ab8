"""An image's file, in base64, as the pixels that a viewer would show."""

import warnings
from base64 import b64decode
from io import BytesIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from strata.errors import InvalidRequestError

# Height, width, and red, green and blue.
Pixels = NDArray[np.uint8]

# Above an 8K screenshot and a 48-megapixel photo.
MAX_PIXELS = 64_000_000
MAX_SIDE = 32_768
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class DamagedImageError(Exception):
    """It becomes a note, since a refusal would block its conversation for good."""


def check_size(base64_text: str) -> None:
    """Refuse an image past the limits, from its header alone."""
    _opened(base64_text).close()


def decode(base64_text: str) -> Pixels:
    """Its first frame, upright."""
    with _opened(base64_text) as image:
        try:
            return _in_rgb(ImageOps.exif_transpose(image))
        # Pillow's decoders raise many kinds.
        except Exception as error:
            raise DamagedImageError(f"it is damaged: {error}") from error


def _opened(base64_text: str) -> Image.Image:
    too_large = f"an image is past the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} a side"
    try:
        image = Image.open(BytesIO(b64decode(base64_text + "==")), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise InvalidRequestError(too_large) from None
    except Exception as error:
        raise DamagedImageError("it is not a PNG, JPEG, WebP or GIF file") from error
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise InvalidRequestError(too_large)
    return image


def _in_rgb(image: Image.Image) -> Pixels:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.ascontiguousarray(image.convert("RGB"))
