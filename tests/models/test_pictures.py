"""Pictures as people save them, and files that must be refused."""

import base64
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from draftloop.models.vision import pictures
from draftloop.models.vision.pictures import BadImage, decode, file_in
from tests.vision import picture, saved, url

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def halves(left, right, mode="RGB"):
    image = Image.new(mode, (64, 32), right)
    image.paste(Image.new(mode, (32, 32), left))
    return image


def on_its_side(kind):
    (exif := Image.Exif())[0x0112] = 6  # a viewer turns it clockwise
    return saved(halves(RED, BLUE).rotate(90, expand=True), kind, exif=exif)


def paletted():
    (image := halves(0, 1, "P")).putpalette([*RED, *BLUE])
    return image


def deep_grey():
    return Image.fromarray(np.repeat([[0x4000] * 32 + [0xC000] * 32], 32, 0).astype(np.uint16))


def claiming(width, height):
    """A small PNG whose header states this size."""
    file, header = (
        saved(Image.new("1", (1, 1))),
        b"IHDR" + struct.pack(">II5B", width, height, 1, 0, 0, 0, 0),
    )
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


SAVED = {
    **{x: (saved(halves(RED, BLUE), x), RED, BLUE) for x in ("JPEG", "PNG", "WEBP", "GIF", "BMP")},
    **{f"{x}, turned": (on_its_side(x), RED, BLUE) for x in ("JPEG", "PNG", "WEBP")},
    "progressive": (saved(halves(RED, BLUE), "JPEG", progressive=True), RED, BLUE),
    "CMYK": (saved(halves(RED, BLUE).convert("CMYK"), "JPEG"), RED, BLUE),
    "alpha": (saved(halves((*RED, 128), (0, 0, 0, 0), "RGBA")), (255, 127, 127), WHITE),
    "grey with alpha": (saved(halves((0, 255), (0, 0), "LA")), (0, 0, 0), WHITE),
    "palette": (saved(paletted()), RED, BLUE),
    "palette with a clear colour": (saved(paletted(), "GIF", transparency=1), RED, WHITE),
    "one bit": (saved(halves(0, 1, "1")), (0, 0, 0), WHITE),
    "16 bits": (saved(deep_grey()), (64,) * 3, (192,) * 3),
    "16 bits with a clear grey": (saved(deep_grey(), transparency=0xC000), (64,) * 3, WHITE),
    "animated": (
        saved(halves(RED, BLUE), "GIF", save_all=True, append_images=[halves(BLUE, RED)]),
        RED,
        BLUE,
    ),
}
REFUSED = {
    "empty": (b"", "no JPEG, PNG"),
    "SVG": (b'<svg xmlns="http://www.w3.org/2000/svg"/>', "no JPEG, PNG"),
    "TIFF": (saved(picture(0), "TIFF"), "no JPEG, PNG"),
    "half a PNG": (saved(picture(0))[:900], "damaged"),
    "half a JPEG": (saved(picture(0), "JPEG")[:900], "damaged"),
    "many pixels": (claiming(9000, 9000), "9,000 by 9,000 pixels"),
    "a bomb": (claiming(100_000, 100_000), "too many pixels"),
    "a thread": (claiming(1, 1_000_000), "32,768 a side"),
    "many scans": (saved(picture(0), "JPEG") + b"\xff\xda" * 1001, "scans"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_picture_is_read_as_a_viewer_shows_it(name):
    file, left, right = SAVED[name]
    shown = decode(file)
    assert (shown.mode, shown.size) == ("RGB", (64, 32))
    np.testing.assert_allclose([shown.getpixel((x, 16)) for x in (8, 56)], [left, right], atol=4)


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(name):
    file, cause = REFUSED[name]
    with pytest.raises(BadImage, match=cause):
        decode(file)


@pytest.mark.filterwarnings("ignore")
def test_whatever_is_damaged_in_a_file_gives_a_picture_or_a_refusal():
    chooser, refused = random.Random(0), 0
    for file, *_ in [*SAVED.values()] * 10:
        damaged = bytearray(file)
        damaged[chooser.randrange(min(len(file), 200))] ^= 1 << chooser.randrange(8)
        try:
            assert decode(bytes(damaged)).mode == "RGB"
        except BadImage:
            refused += 1
    assert 0 < refused < 10 * len(SAVED)


def test_base64_is_read_in_each_common_spelling():
    file = bytes(range(256))
    plain = base64.b64encode(file).decode()
    wrapped, safe = base64.encodebytes(file).decode(), base64.urlsafe_b64encode(file).decode()
    for digits in plain, wrapped, safe.rstrip("="), quote(plain, safe=""):
        assert file_in(f"DATA:image/jpg;base64,{digits}") == file


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("https://example.invalid/a.png", "no URL or path is read"),
        ("pictures/a.png", "no URL or path is read"),
        ("data:image/svg+xml,<svg/>", "must be in base64"),
        ("data:image/png;base64,b'AAAA'", "base64 is damaged"),
        ("data:image/png;base64,\N{SNOWMAN}", "base64 is damaged"),
        (url(bytes(101)), "101 bytes, and the limit is 100"),
    ],
)
def test_only_a_data_url_within_the_limit_is_read(given, cause, monkeypatch):
    monkeypatch.setattr(pictures, "MOST_BYTES", 100)
    with pytest.raises(BadImage, match=cause):
        file_in(given)
