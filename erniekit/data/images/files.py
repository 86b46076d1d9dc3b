"""An image file: its digest and size, safe decoding, and thumbnails."""

import base64
import contextlib
import io
import math
import os
import stat
import threading
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from erniekit.errors import DataError

# WAS-MODULE-DOC An image: what is known of it without its pixels, and decoding it as a person
# would see it.


#: Where Pillow begins to suspect a decompression bomb.
MAX_PIXELS = 89_478_485
MAX_BYTES = 256 << 20
# Some of Pillow's other formats start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_TOO_MANY_PIXELS = f"is over the limit of {MAX_PIXELS:,} pixels. Scale it down."
#: The colours that a transparent image may be put on, in order of preference, with their greys.
_GROUNDS = {"white": 255, "black": 0, "gray": 128, "#404040": 64, "silver": 192}
_LEAST_CONTRAST = 32
_WARNINGS = threading.Lock()


class UnusableImage(Exception):
    """The argument completes "The image ...", and ends with the remedy."""


class ImageFile(NamedTuple):
    #: Of the encoded file.
    digest: bytes
    #: Upright.
    width: int
    height: int
    #: Its file, or that file's content.
    source: Path | bytes
    #: The same for one image in two lossless formats, or with other metadata.
    pixel_digest: int

    @classmethod
    def from_content(cls, content: bytes, source: Path | bytes) -> "ImageFile":
        image = decode_image(content)
        pixel_digest = xxh3_64_intdigest(image.tobytes(), image.width)
        return cls(xxh3_128_digest(content), *image.size, source, pixel_digest)

    def load(self, place: str = "") -> Image.Image:
        """`place` is the row that has it."""
        try:
            content = self.source if isinstance(self.source, bytes) else read_file(self.source)
            if xxh3_128_digest(content) == self.digest:
                return decode_image(content)
            what = "has changed"
        except UnusableImage:
            what = "has gone or become unreadable"
        raise DataError(
            f"{place + ': ' if place else ''}The image {self.source!s} {what} since the data was "
            "read. Put it back, and run the same command again. To use the images as they are "
            "now, start a new run."
        )


def read_file(path: Path) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise UnusableImage("is a folder or a device. Name the image's own file.")
        check_size(status.st_size)
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise UnusableImage(
            "does not exist. Relative paths start at the data file's folder, or at image_root."
        ) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UnusableImage(f"cannot be read: {cause}. Fix the path or the file.") from None


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UnusableImage(f"is over the limit of {MAX_BYTES >> 20} MiB. Save it smaller.")


def pixel_count(content: bytes) -> int:
    """From the header alone. 0 where that cannot be read, which `decoded` then explains."""
    with contextlib.suppress(Exception):
        return math.prod(_opened(content).size)
    return 0


def _opened(content: bytes) -> Image.Image:
    with _WARNINGS, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Image.open(io.BytesIO(content), formats=_FORMATS)


def decode_image(content: bytes) -> Image.Image:
    """Upright, in 8-bit RGB, and on a plain ground where it is transparent."""
    try:
        image = _opened(content)
        if image.width * image.height > MAX_PIXELS:
            raise UnusableImage(_TOO_MANY_PIXELS)
        # A camera's MPO is a JPEG with a second view.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise UnusableImage("has several frames or pages. Save each that you want as an image.")
        # Pillow holds the 16 bits of a PGM or PNG in 32.
        if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
            raise UnusableImage("has values of no known range. Save it with 8 or 16 unsigned bits.")
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)
    except Image.DecompressionBombError:
        raise UnusableImage(_TOO_MANY_PIXELS) from None
    except Image.UnidentifiedImageError:
        raise UnusableImage("is in no known format. Save it as PNG, JPEG, WebP or TIFF.") from None
    except (UnusableImage, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise UnusableImage(f"is damaged or cut short: {str(error)[:80]}. Copy it again.") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would make all from 255 up white.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, _ground_for(image)), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _ground_for(image: Image.Image) -> str:
    """White, as in `transformers`, unless what is drawn would vanish on that."""
    alpha = np.asarray(image.getchannel("A"))
    is_drawn = alpha > alpha.max() // 2
    if not is_drawn.any():
        return "white"
    tones = np.asarray(image.convert("L"))
    is_of_one_tone = np.ptp(tones[is_drawn]) < _LEAST_CONTRAST
    if is_drawn.mean() > 0.9 and not is_of_one_tone:  # A page with round corners, for example.
        return "white"
    # Only what borders on the ground can blend into it.
    padded = np.pad(is_drawn, 1, constant_values=True)
    is_inside = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    border = tones[is_drawn & ~is_inside].astype(np.int16)
    vanishing = {
        ground: np.count_nonzero(abs(border - tone) < _LEAST_CONTRAST)
        for ground, tone in _GROUNDS.items()
    }
    if vanishing["white"] <= len(border) / 10:
        return "white"
    return min(vanishing, key=vanishing.__getitem__)


# WAS-MODULE-DOC Small copies of images, for pages that hold all they show.


_SIDE = 480


def thumbnail(path: Path | str) -> str:
    """As a data URI. Empty for an image that has gone, which is not worth a page."""
    try:
        image, file = decode_image(read_file(Path(path))), io.BytesIO()
    except UnusableImage:
        return ""
    image.thumbnail((_SIDE, _SIDE))
    image.save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
