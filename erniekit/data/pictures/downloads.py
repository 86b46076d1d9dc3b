"""Pictures from the web, each fetched once into the cache."""

import time
from pathlib import Path

from erniekit.data.pictures.picture import Unusable, check_size
from erniekit.files import atomic_file, json_digest

_SILENT_SECONDS, _MOST_SECONDS = 20, 300
_PASSING_STATUSES = (408, 425, 429)


class Unreachable(Unusable):
    """Another try may fare better."""


def is_address(reference: object) -> bool:
    return isinstance(reference, str) and reference[:8].lower().startswith(("http://", "https://"))


def file_for(address: str, store: Path) -> Path:
    return store / f"web-{json_digest(address)}"


def fetched(address: str, store: Path) -> Path:
    if not (path := file_for(address, store)).exists():
        keep(path, _download(address))
    return path


def keep(path: Path, content: bytes) -> None:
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
                raise Unusable(f"is not served: HTTP {status}. Mend the address.")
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
