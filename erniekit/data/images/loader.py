"""Find and check the images that rows name, and notice when their files change."""

import base64
import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import xxhash
from xxhash import xxh3_128_digest

from erniekit.config import DataArguments
from erniekit.data.images.files import ImageFile, UnusableImage, check_size, pixel_count, read_file
from erniekit.errors import DataError
from erniekit.utils.files import atomic_file, cache_folder, json_digest, settled_stamp
from erniekit.utils.process import usable_cores

# WAS-MODULE-DOC Images from the web, each fetched once into the cache.


_SILENT_SECONDS, _MOST_SECONDS = 20, 300
_PASSING_STATUSES = (408, 425, 429)


class Unreachable(UnusableImage):
    """Another try may fare better."""


def is_url(reference: object) -> bool:
    return isinstance(reference, str) and reference[:8].lower().startswith(("http://", "https://"))


def file_for(address: str, store: Path) -> Path:
    return store / f"web-{json_digest(address)}"


def fetch_image(address: str, store: Path) -> Path:
    if not (path := file_for(address, store)).exists():
        store_image(path, _download(address))
    return path


def store_image(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as partial:
        partial.write_bytes(content)


def _download(address: str) -> bytes:
    import requests

    content, deadline = bytearray(), time.monotonic() + _MOST_SECONDS
    try:
        with requests.get(address, stream=True, timeout=_SILENT_SECONDS) as response:
            if (status := response.status_code) >= 500 or status in _PASSING_STATUSES:
                raise Unreachable(f"is not served now: HTTP {status}. Try again later.")
            if not response.ok:
                raise UnusableImage(f"is not served: HTTP {status}. Fix the address.")
            for part in response.iter_content(1 << 16):
                content += part
                check_size(len(content))
                if time.monotonic() > deadline:
                    raise requests.Timeout
    except (requests.RequestException, ValueError) as error:
        raise Unreachable(
            f"could not be fetched: {type(error).__name__}. Check the address and the network."
        ) from None
    return bytes(content)


class WatchedFile(NamedTuple):
    """The other files that an index depends on, such as images, and whether they have changed."""

    #: A path, or an address that could not be reached.
    name: str
    #: While this stays the same, the file need not be read.
    stamp: list[int] | None
    #: None where it could not be read.
    digest: str | None


def watched_file(path: Path, digest: bytes | None) -> WatchedFile:
    return WatchedFile(str(path), _stamp(str(path)), digest.hex() if digest else None)


def rewatch_file(name: str, earlier: WatchedFile | None) -> WatchedFile:
    """The file is read only if it may have changed since `earlier`."""
    if earlier and earlier.stamp and earlier.stamp == _stamp(name):
        return earlier
    return WatchedFile(name, _stamp(name), _file_digest(Path(name)))


def watched_changes(listed: Path, store: Path) -> str | None:
    """A digest of how the files differ from a list of entries, if they do."""
    changed, is_same = xxhash.xxh3_128(), True
    with listed.open(encoding="utf-8") as lines:
        for name, stamp, digest in map(json.loads, lines):
            if (stamp is None or stamp != _stamp(name)) and (now := _digest(name, store)) != digest:
                changed.update(json.dumps([name, now]).encode())
                is_same = False
    return None if is_same else changed.hexdigest()


def _stamp(name: str) -> list[int] | None:
    with contextlib.suppress(OSError, ValueError):
        return settled_stamp(Path(name))
    return None


def _digest(name: str, store: Path) -> str | None:
    with contextlib.suppress(UnusableImage):
        path = fetch_image(name, store) if is_url(name) else Path(name)
        return _file_digest(path)
    return None


def _file_digest(path: Path) -> str | None:
    with contextlib.suppress(UnusableImage):
        return xxhash.xxh3_128_hexdigest(read_file(path))
    return None


#: A file, a web address or data URI, or a file's content.
ImageReference = Path | str | bytes

#: The cache's folder for images that have no file of their own.
STORE = "pictures"
_VIDEOS = (".mp4", ".avi", ".mov", ".mkv", ".webm")
_REMEMBERED = 1 << 16
_MOST_THREADS = 8


class ImageLoader:
    """From what a row says of an image to a checked image."""

    def __init__(self, settings: DataArguments) -> None:
        self._root, self.downloads = settings.image_root, settings.download_images
        self.store = cache_folder(settings.cache_dir).absolute() / STORE
        #: False where rows come from strangers, who must not name this machine's files.
        self.reads_outside = True
        #: While an index is built, the files that it depends on and does not list yet.
        self.watched: list[WatchedFile] | None = None
        self._known: dict[ImageReference, ImageFile | str] = {}
        self._lock = threading.Lock()

    def start_of(self, folder: Path) -> Path:
        """Where the relative paths of a data file in this folder start."""
        return Path(self._root or folder).expanduser().absolute()

    def anchored(self, given: ImageReference, folder: Path) -> ImageReference:
        if not isinstance(given, str) or is_url(given) or _is_data(given):
            return given
        if scheme := re.match("file://(localhost(?=/))?", given):
            given = unquote(given[scheme.end() :])
        return self.start_of(folder) / os.path.expanduser(given.replace("\\", "/"))

    def expect(self, references: Iterable[ImageReference]) -> None:
        """Check these side by side. Pillow lets other threads run while it decodes."""

        def check(reference: ImageReference) -> None:
            with contextlib.suppress(DataError):
                self.find(reference)

        with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as threads:
            list(threads.map(check, dict.fromkeys(references)))

    def check_pixels(self, references: Iterable[ImageReference], limit: float) -> None:
        """Of the data URIs together, before any is decoded."""
        uris = (one for one in references if isinstance(one, str) and _is_data(one))
        if (pixels := sum(pixel_count(_content_of(uri)) for uri in uris)) > limit:
            raise DataError(
                f"The images have {pixels:,} pixels, which is over the limit of {limit:,} for "
                "one request. Scale them down, or send fewer."
            )

    def find(self, reference: ImageReference) -> ImageFile:
        """Each is decoded once, until `forget`."""
        if isinstance(reference, str) and _is_data(reference):
            reference = _content_of(reference)
        is_inside = isinstance(reference, bytes)
        if not (is_inside or self.reads_outside):
            raise DataError("Give each image as a data URI: data:image/png;base64,...")
        key = xxh3_128_digest(reference) if isinstance(reference, bytes) else reference
        if (known := self._known.get(key)) is None:
            known = self._checked(reference)
            with self._lock:
                self._known[key] = known
                if len(self._known) > _REMEMBERED:
                    del self._known[next(iter(self._known))]
        if isinstance(known, str):
            raise DataError(f"The image {named(reference)} {known}")
        has_no_file = isinstance(reference, bytes) and not known.source
        return known._replace(source=reference) if has_no_file else known  # type: ignore[arg-type]

    def forget(self) -> None:
        self._known.clear()
        self.watched = None

    def _checked(self, reference: ImageReference) -> ImageFile | str:
        try:
            if isinstance(reference, bytes):
                return self._of_content(reference)
            if isinstance(reference, Path):
                return self._of_file(reference)
            return self._of_address(reference)
        except UnusableImage as problem:
            return str(problem)

    def _of_content(self, content: bytes) -> ImageFile:
        image = ImageFile.from_content(content, b"")
        if self.watched is None:
            return image
        path = self.store / image.digest.hex()
        store_image(path, content)
        self.watched.append(watched_file(path, image.digest))
        return image._replace(source=path)

    def _of_file(self, path: Path) -> ImageFile:
        if path.suffix.lower() in _VIDEOS:
            raise UnusableImage("is a video, and video is not read. Give frames of it as images.")
        digest = None
        try:
            digest = xxh3_128_digest(content := read_file(path))
        finally:
            if self.watched is not None:
                self.watched.append(watched_file(path, digest))
        return ImageFile.from_content(content, path)

    def _of_address(self, address: str) -> ImageFile:
        if not self.downloads:
            raise UnusableImage(
                "is on the web. Set download_images: true to fetch it into the cache."
            )
        try:
            return self._of_file(fetch_image(address, self.store))
        except Unreachable:
            if self.watched is not None:
                self.watched.append(WatchedFile(address, None, None))
            raise
        except UnusableImage as problem:
            raise UnusableImage(
                f"{problem} To fetch it anew, run `erniekit cache --clear`."
            ) from None


def named(reference: ImageReference) -> str:
    """In brackets, so that faults of one kind are listed as one."""
    return "(in the row itself)" if isinstance(reference, bytes) else f"({str(reference)[:300]})"


def _is_data(text: str) -> bool:
    return text[:5].lower() == "data:"


def _content_of(uri: str) -> bytes:
    head, _, text = uri.partition(",")
    if head.lower().startswith("data:video"):
        raise DataError("The row has a video, and video is not read. Give frames as images.")
    try:
        return base64.b64decode(text + "==")
    except ValueError:
        raise DataError("An image's data URI is not valid base64. Encode it again.") from None
