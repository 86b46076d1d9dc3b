"""From what a row says of a picture to a checked picture."""

import base64
import contextlib
import os
import re
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

from xxhash import xxh3_128_digest

from erniekit.config import DataArguments
from erniekit.data.pictures import downloads, watching
from erniekit.data.pictures.picture import Picture, Unusable, pixel_count, read_file
from erniekit.errors import DataError
from erniekit.files import cache_folder
from erniekit.processes import usable_cores

#: A file, a web address or data URI, or a file's content.
Reference = Path | str | bytes

#: The cache's folder for pictures that have no file of their own.
STORE = "pictures"
_VIDEOS = (".mp4", ".avi", ".mov", ".mkv", ".webm")
_REMEMBERED = 1 << 16
_MOST_THREADS = 8


class Finder:
    def __init__(self, settings: DataArguments) -> None:
        self._root, self.downloads = settings.image_root, settings.download_images
        self.store = cache_folder(settings.cache_dir).absolute() / STORE
        #: False where rows come from strangers, who must not name this machine's files.
        self.reads_outside = True
        #: While an index is built, the files that it depends on and does not list yet.
        self.watched: list[watching.Entry] | None = None
        self._known: dict[Reference, Picture | str] = {}
        self._lock = threading.Lock()

    def start_of(self, folder: Path) -> Path:
        """Where the relative paths of a data file in this folder start."""
        return Path(self._root or folder).expanduser().absolute()

    def anchored(self, given: Reference, folder: Path) -> Reference:
        if not isinstance(given, str) or downloads.is_address(given) or _is_data(given):
            return given
        if scheme := re.match("file://(localhost(?=/))?", given):
            given = unquote(given[scheme.end() :])
        return self.start_of(folder) / os.path.expanduser(given.replace("\\", "/"))

    def expect(self, references: Iterable[Reference]) -> None:
        """Check these side by side. Pillow lets other threads run while it decodes."""

        def check(reference: Reference) -> None:
            with contextlib.suppress(DataError):
                self.find(reference)

        with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as threads:
            list(threads.map(check, dict.fromkeys(references)))

    def check_pixels(self, references: Iterable[Reference], limit: float) -> None:
        """Of the data URIs together, before any is decoded."""
        uris = (one for one in references if isinstance(one, str) and _is_data(one))
        if (pixels := sum(pixel_count(_content_of(uri)) for uri in uris)) > limit:
            raise DataError(
                f"The pictures have {pixels:,} pixels, which is over the limit of {limit:,} for "
                "one request. Scale them down, or send fewer."
            )

    def find(self, reference: Reference) -> Picture:
        """Each is decoded once, until `forget`."""
        if isinstance(reference, str) and _is_data(reference):
            reference = _content_of(reference)
        is_inside = isinstance(reference, bytes)
        if not (is_inside or self.reads_outside):
            raise DataError("Give each picture as a data URI: data:image/png;base64,...")
        key = xxh3_128_digest(reference) if isinstance(reference, bytes) else reference
        if (known := self._known.get(key)) is None:
            known = self._checked(reference)
            with self._lock:
                self._known[key] = known
                if len(self._known) > _REMEMBERED:
                    del self._known[next(iter(self._known))]
        if isinstance(known, str):
            raise DataError(f"The picture {named(reference)} {known}")
        has_no_file = isinstance(reference, bytes) and not known.source
        return known._replace(source=reference) if has_no_file else known  # type: ignore[arg-type]

    def forget(self) -> None:
        self._known.clear()
        self.watched = None

    def _checked(self, reference: Reference) -> Picture | str:
        try:
            if isinstance(reference, bytes):
                return self._of_content(reference)
            if isinstance(reference, Path):
                return self._of_file(reference)
            return self._of_address(reference)
        except Unusable as problem:
            return str(problem)

    def _of_content(self, content: bytes) -> Picture:
        picture = Picture.from_content(content, b"")
        if self.watched is None:
            return picture
        path = self.store / picture.digest.hex()
        downloads.keep(path, content)
        self.watched.append(watching.entry(path, picture.digest))
        return picture._replace(source=path)

    def _of_file(self, path: Path) -> Picture:
        if path.suffix.lower() in _VIDEOS:
            raise Unusable("is a video, and video is not read. Give frames of it as pictures.")
        digest = None
        try:
            digest = xxh3_128_digest(content := read_file(path))
        finally:
            if self.watched is not None:
                self.watched.append(watching.entry(path, digest))
        return Picture.from_content(content, path)

    def _of_address(self, address: str) -> Picture:
        if not self.downloads:
            raise Unusable("is on the web. Set download_images: true to fetch it into the cache.")
        try:
            return self._of_file(downloads.fetched(address, self.store))
        except downloads.Unreachable:
            if self.watched is not None:
                self.watched.append(watching.Entry(address, None, None))
            raise
        except Unusable as problem:
            raise Unusable(f"{problem} To fetch it anew, run `erniekit cache --clear`.") from None


def named(reference: Reference) -> str:
    """In brackets, so that faults of one kind are listed as one."""
    return "(in the row itself)" if isinstance(reference, bytes) else f"({str(reference)[:300]})"


def _is_data(text: str) -> bool:
    return text[:5].lower() == "data:"


def _content_of(uri: str) -> bytes:
    head, _, text = uri.partition(",")
    if head.lower().startswith("data:video"):
        raise DataError("The row has a video, and video is not read. Give frames as pictures.")
    try:
        return base64.b64decode(text + "==")
    except ValueError:
        raise DataError("A picture's data URI is not valid base64. Encode it again.") from None
