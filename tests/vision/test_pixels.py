"""Files as people save them."""

from base64 import b64encode

import numpy as np
import pytest
from PIL import Image, ImageOps

from strata.errors import InvalidRequestError
from strata.images import pixels
from tests.support.images import noise, saved

PICTURE = noise(0)
GREY = PICTURE.convert("L")
FINE = {"quality": 100, "subsampling": 0}


def decoded(data):
    return pixels.decode(b64encode(data).decode().rstrip("="))


def sideways(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(PICTURE.transpose(Image.Transpose.ROTATE_90), format, exif=exif, **FINE)


def with_a_hole():
    """Black where it is transparent, as most programs save it."""
    image, shown = PICTURE.convert("RGBA"), PICTURE.copy()
    image.paste((0, 0, 0, 0), (0, 0, 24, 16))
    shown.paste("white", (0, 0, 24, 16))
    return image, shown


HOLED, SHOWN = with_a_hole()
FILES = {
    "png": (saved(PICTURE), PICTURE),
    "jpeg": (saved(PICTURE, "JPEG", progressive=True, **FINE), PICTURE),
    "webp": (saved(PICTURE, "WEBP", lossless=True), PICTURE),
    "animated gif": (saved(PICTURE, "GIF", save_all=True, append_images=[noise(1)]), PICTURE),
    "palette": (saved(PICTURE.quantize()), PICTURE),
    "transparent png": (saved(HOLED), SHOWN),
    "transparent webp": (saved(HOLED, "WEBP", lossless=True), SHOWN),
    "transparent gif": (saved(HOLED, "GIF"), SHOWN),
    "cmyk": (saved(PICTURE.convert("CMYK"), "JPEG", **FINE), PICTURE),
    "16 bits": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "1 bit": (saved(GREY.convert("1")), GREY.convert("1")),
    "grey with alpha": (saved(ImageOps.grayscale(PICTURE).convert("LA")), GREY),
    "rotated jpeg": (sideways("JPEG"), PICTURE),
    "rotated png": (sideways("PNG"), PICTURE),
}


@pytest.mark.parametrize("name", FILES)
def test_it_gives_what_a_viewer_shows(name):
    data, shown = FILES[name]
    assert np.abs(decoded(data) - np.asarray(shown.convert("RGB"), int)).max() <= 4


@pytest.mark.parametrize("data", [b"", b"<svg/>", saved(PICTURE)[:-60], saved(PICTURE, "TIFF")])
def test_damage_is_told_from_a_refusal(data):
    with pytest.raises(pixels.DamagedImageError):
        decoded(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(8001, 8000), (12000, 12000), (15000, 15000), (40000, 1)])
def test_the_header_alone_gets_a_large_one_refused(size):
    with pytest.raises(InvalidRequestError, match="past the limit of 64,000,000 pixels"):
        pixels.check_size(b64encode(saved(Image.new("1", size))[:100]).decode())
