"""From a `data:` URL to the pixels that a viewer would show, within limits. Nothing is fetched."""

import binascii
import io
from urllib.parse import unquote

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

MOST_BYTES = 20 << 20
MOST_PIXELS = 64 << 20
LONGEST_SIDE = 1 << 15  # resizing takes memory for each pixel of a side
_MOST_SCANS = 1000  # of a progressive JPEG. Each takes a few bytes, and a pass over every pixel
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP"
_TOO_LARGE = f"the limits are {MOST_PIXELS:,} pixels and {LONGEST_SIDE:,} a side. Scale it down"


class BadImage(ValueError):
    """An image that cannot be used. Its message says what is wrong, but not which it is."""


def file_in(url: str) -> bytes:
    """The content of a `data:` URL. Its media type is ignored, as it is often wrong."""
    header, _, content = url.lstrip().partition(",")
    if not header.lower().startswith("data:"):
        raise BadImage("no URL or path is read. Send the file itself, as data:image/png;base64,...")
    if not header.lower().endswith(";base64"):
        raise BadImage("its data: URL must be in base64, as in data:image/png;base64,...")
    digits = "".join(unquote(content).split()).replace("-", "+").replace("_", "/").rstrip("=")
    if (size := len(digits) * 3 // 4) > MOST_BYTES:
        raise BadImage(f"it has {size:,} bytes, and the limit is {MOST_BYTES:,}. Scale it down")
    try:
        return binascii.a2b_base64(digits + "=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        raise BadImage("its base64 is damaged") from None


def decode(file: bytes) -> Image.Image:
    """An image's first frame: upright, in RGB, and on white where it is transparent."""
    try:
        picture = Image.open(io.BytesIO(file), formats=_FORMATS)  # this reads only the header
        width, height = picture.size
        if width * height > MOST_PIXELS or max(width, height) > LONGEST_SIDE:
            raise BadImage(f"it has {width:,} by {height:,} pixels, and {_TOO_LARGE}")
        if picture.format in ("JPEG", "MPO") and file.count(b"\xff\xda") > _MOST_SCANS:
            raise BadImage(f"it is a JPEG of over {_MOST_SCANS:,} scans. Save it again")
        ImageOps.exif_transpose(picture, in_place=True)
        return _on_white(_eight_bit(picture))
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"it has too many pixels: {_TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise BadImage("it is no JPEG, PNG, WebP, GIF or BMP file. Convert it to one") from None
    except Exception as error:  # a damaged file surfaces as many types
        raise BadImage(f"it is damaged ({error})") from None


def _eight_bit(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey, which leaves it almost all white."""
    if not picture.mode.startswith("I"):
        return picture
    values = np.asarray(picture)
    grey = (values >> 8).astype(np.uint8)
    grey[values == picture.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)


def _on_white(picture: Image.Image) -> Image.Image:
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    shown, layer = Image.new("RGB", picture.size, "white"), picture.convert("RGBA")
    shown.paste(layer, mask=layer)
    return shown
