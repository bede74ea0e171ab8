"""Files as people save them."""

import subprocess
import sys
from base64 import b64encode

import numpy as np
import pytest
from PIL import Image, ImageOps

from strata.images import pixels
from tests.support.images import noise, saved

PICTURE = noise(0)
GREY = PICTURE.convert("L")
TURNED = PICTURE.transpose(Image.Transpose.ROTATE_90)
# Two entries: a sound orientation, and text where the resolution's fraction belongs.
HALF_DAMAGED = b"Exif\0\0" + bytes.fromhex(
    "4d4d002a00000008 0002 0112000300000001 00060000 011a000200000004 61626300 00000000"
)
pytestmark = pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Image size")
FINE = {"quality": 100, "subsampling": 0}


def decoded(data):
    return pixels.decode(b64encode(data).decode().rstrip("="))


def sideways(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(TURNED, format, exif=exif, **FINE)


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
    "rotated tiff": (saved(TURNED, "TIFF", tiffinfo={0x0112: 6}), PICTURE),
    "bmp": (saved(PICTURE, "BMP"), PICTURE),
    "ppm": (saved(PICTURE, "PPM"), PICTURE),
    "tga": (saved(PICTURE, "TGA"), PICTURE),
    "jpeg, damaged exif": (saved(PICTURE, "JPEG", exif=b"Exif\0\0MM\0*junk", **FINE), PICTURE),
    "png, damaged exif": (saved(PICTURE, exif=b"Exif\0\0junk"), PICTURE),
    "rotated, half the exif damaged": (saved(TURNED, exif=HALF_DAMAGED), PICTURE),
}


@pytest.mark.parametrize("name", FILES)
def test_it_gives_what_a_viewer_shows(name):
    data, shown = FILES[name]
    assert np.abs(decoded(data) - np.asarray(shown.convert("RGB"), int)).max() <= 4


@pytest.mark.parametrize("data", [b"", b"<svg/>", saved(PICTURE)[:-60], saved(PICTURE, "EPS")])
def test_what_cannot_be_read_is_told_apart(data):
    with pytest.raises(pixels.UnusableImageError, match="damaged"):
        decoded(data)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_a_large_one_is_scaled_down_whole(format, monkeypatch):
    monkeypatch.setattr(pixels, "MAX_PIXELS", 600 * 300)
    large = noise(0, 2304, 1088)
    error = np.abs(decoded(saved(large, format, **FINE)) - np.asarray(large.reduce(4), int))
    assert error.max() <= 4


@pytest.mark.parametrize("size", [(12000, 12000), (17000, 17000), (1, 20_000_000)])
def test_the_header_alone_stops_one_that_is_too_large_to_unpack(size):
    header = b"P4 %d %d " % size
    with pytest.raises(pixels.UnusableImageError, match="over 128,000,000 pixels"):
        decoded(header)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_unpacking_takes_little_more_memory_than_the_pixels():
    program = """
import re, sys
from strata.images import pixels
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
pixels.decode(sys.stdin.read())
print(peak() - before)
"""
    data = b64encode(saved(Image.new("LA", (5000, 5000)), compress_level=1))
    done = subprocess.run([sys.executable, "-c", program], input=data, capture_output=True)
    assert int(done.stdout) < 9 * 25_000_000
