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

#: Where Pillow begins to suspect a decompression bomb.
MAX_PIXELS = 89_478_485
MAX_BYTES = 256 << 20
# Some of Pillow's other formats start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_TOO_MANY_PIXELS = f"is over the limit of {MAX_PIXELS:,} pixels. Scale it down."
#: The colours that a transparent image may be put on, in order of preference, with their greys.
_BACKGROUNDS = {"white": 255, "black": 0, "gray": 128, "#404040": 64, "silver": 192}
_LEAST_CONTRAST = 32
_WARNINGS_LOCK = threading.Lock()

_THUMBNAIL_SIDE = 480


class UnusableImage(Exception):
    """An image cannot be used. The argument completes "The image ...", and ends with a hint."""


class ImageFile(NamedTuple):
    """What is known of a checked image without holding its pixels."""

    #: A digest of the encoded file.
    digest: bytes
    #: The size after EXIF rotation.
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
        """Decode the image, unless it has changed. `place` is its row's `file:line`, for errors."""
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
    """Count pixels from the header alone. Returns 0 for a file that `decode_image` will refuse."""
    with contextlib.suppress(Exception):
        return math.prod(_open_lazily(content).size)
    return 0


def _open_lazily(content: bytes) -> Image.Image:
    with _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Image.open(io.BytesIO(content), formats=_FORMATS)


def decode_image(content: bytes) -> Image.Image:
    """Decode an image as a person sees it: upright, in 8-bit RGB, and on a plain background."""
    try:
        image = _open_lazily(content)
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
        background = Image.new("RGBA", image.size, _choose_background(image))
        image = Image.alpha_composite(background, image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _choose_background(image: Image.Image) -> str:
    """Choose white, as `transformers` does, unless what is drawn would vanish on it."""
    alpha = np.asarray(image.getchannel("A"))
    is_drawn = alpha > alpha.max() // 2
    if not is_drawn.any():
        return "white"
    tones = np.asarray(image.convert("L"))
    is_of_one_tone = np.ptp(tones[is_drawn]) < _LEAST_CONTRAST
    if is_drawn.mean() > 0.9 and not is_of_one_tone:  # A page with round corners, for example.
        return "white"
    # Only what borders on the background can blend into it.
    padded = np.pad(is_drawn, 1, constant_values=True)
    is_inside = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    border = tones[is_drawn & ~is_inside].astype(np.int16)
    vanishing = {
        background: np.count_nonzero(abs(border - tone) < _LEAST_CONTRAST)
        for background, tone in _BACKGROUNDS.items()
    }
    if vanishing["white"] <= len(border) / 10:
        return "white"
    return min(vanishing, key=vanishing.__getitem__)


def thumbnail(path: Path | str) -> str:
    """Return a small copy as a data URI for an HTML page, or "" if the image is unusable now."""
    try:
        image = decode_image(read_file(Path(path)))
    except UnusableImage:
        return ""
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
