"""An image's file, in base64, as the pixels that a viewer would show."""

import warnings
from base64 import b64decode
from contextlib import suppress
from io import BytesIO
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

# Height, width, and red, green and blue.
Pixels = NDArray[np.uint8]

# A file is unpacked whole, at up to four bytes a pixel. A JPEG can be unpacked at a smaller scale.
MAX_UNPACKED_PIXELS = 128_000_000
# A larger image is halved until it fits. Projectors scale it down further themselves.
MAX_PIXELS = 4096 * 4096
MAX_SIDE = 32_768
_TILE_SIDE = 1024

Image.init()
# EPS runs Ghostscript, and an IPTC file may hold an EPS.
_FORMATS = [name for name in Image.ID if name not in ("EPS", "IPTC")]
# Pillow refuses twice this number, also for an image inside another.
Image.MAX_IMAGE_PIXELS = MAX_UNPACKED_PIXELS
warnings.filterwarnings("ignore", module=r"PIL\.")


class UnusableImageError(Exception):
    """It becomes a note, since a refusal would block its conversation for good."""


def decode(base64_text: str) -> Pixels:
    """Its first frame, upright, and within the limits."""
    try:
        with Image.open(BytesIO(b64decode(base64_text + "==")), formats=_FORMATS) as image:
            if (factor := _factor(image)) > 1:
                image.draft(None, (image.width // factor or 1, image.height // factor or 1))
            # A row costs as much as a few pixels, however narrow it is.
            if max(image.width, 8) * image.height > MAX_UNPACKED_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            shown = _reduced(image)
            # Only the orientation is taken, and damaged metadata is no reason to lose the picture.
            with suppress(Exception):
                tag = ExifTags.Base.Orientation
                shown.getexif()[tag] = image.getexif()[tag]
                ImageOps.exif_transpose(shown, in_place=True)
    except Image.DecompressionBombError:
        raise UnusableImageError(f"it has over {MAX_UNPACKED_PIXELS:,} pixels") from None
    # Pillow's decoders raise many kinds.
    except Exception as error:
        raise UnusableImageError("it is damaged, or its format cannot be read") from error
    return np.asarray(shown)


def halved(pixels: Pixels, times: int) -> Pixels:
    return np.asarray(Image.fromarray(pixels).reduce(2**times)) if times else pixels


def _factor(image: Image.Image) -> int:
    factor = 1
    while (
        image.width * image.height > MAX_PIXELS * factor**2 or max(image.size) > MAX_SIDE * factor
    ):
        factor *= 2
    return factor


def _reduced(image: Image.Image) -> Image.Image:
    """A tile at a time, since each conversion copies what it is given."""
    factor, (width, height) = _factor(image), image.size
    side = max(_TILE_SIDE, factor)
    reduced = Image.new("RGB", (-(-width // factor), -(-height // factor)))
    for left, top in product(range(0, width, side), range(0, height, side)):
        tile = image.crop((left, top, min(left + side, width), min(top + side, height)))
        reduced.paste(_in_rgb(tile).reduce(factor), (left // factor, top // factor))
    return reduced


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
