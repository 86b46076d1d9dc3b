"""Download clients for the Hugging Face hub, ModelScope and Baidu's AI Studio.

Each wraps that hub's library, and imports it only when it is used.
"""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from erniekit.errors import ConfigError
from erniekit.hub import HubClient, NotFetched
from erniekit.utils.files import try_lock, write_text

_COMMIT_TIMEOUT_SECONDS = 3
_AISTUDIO_CACHE = "AISTUDIO_CACHE_HOME"


class HuggingFace(HubClient):
    """The Hugging Face hub, or the mirror that HF_ENDPOINT names."""

    title = "the Hugging Face hub"
    token_variable = "HF_TOKEN"
    offline_hint = (
        "Where that hub is out of reach, set download_hub to modelscope or aistudio, or name a "
        "mirror in HF_ENDPOINT. Otherwise check the network and HF_HUB_OFFLINE"
    )

    def cached(self) -> Path | None:
        from huggingface_hub import snapshot_download

        _, repository, revision = self.name
        try:
            # Without patterns, newer releases refuse a folder that lacks any file, even the README.
            folder = snapshot_download(
                repository, revision=revision, local_files_only=True, allow_patterns=[]
            )
        except (OSError, ValueError):
            return None
        return Path(folder)

    def newest_commit(self) -> str | None:
        from huggingface_hub import model_info

        _, repository, revision = self.name
        with contextlib.suppress(Exception):  # Its releases use different HTTP libraries.
            return model_info(repository, revision=revision, timeout=_COMMIT_TIMEOUT_SECONDS).sha
        return None

    def cached_commit(self, *, earliest: bool = False) -> str | None:
        first, current = self._refs()
        refs = [first, current] if earliest else [current]
        for ref in refs:
            with contextlib.suppress(OSError):
                return ref.read_text().strip()
        return None

    def remember(self, commit: str) -> None:
        first, current = self._refs()
        known = self.cached_commit()
        if known == commit:
            return
        with contextlib.suppress(OSError):  # A cache may be shared, and read-only.
            # A run that recorded no commit began on what the cache had before its first update.
            if known and not first.exists():
                first.parent.mkdir(parents=True, exist_ok=True)
                write_text(first, known)
            current.parent.mkdir(parents=True, exist_ok=True)
            write_text(current, commit)

    def _refs(self) -> tuple[Path, Path]:
        """Return the cache's ref files for the earliest commit and for the current one."""
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        folder = repo_folder_name(repo_id=self.name.repository, repo_type="model")
        refs = Path(constants.HF_HUB_CACHE, folder, "refs")
        revision = self.name.revision or "main"
        return refs / "erniekit-earliest" / revision, refs / revision

    def fetch(self, patterns: list[str]) -> Path:
        from huggingface_hub import errors, hf_hub_download, model_info
        from huggingface_hub.utils import filter_repo_objects
        from tqdm.contrib.concurrent import thread_map

        _, repository, revision = self.name
        try:
            # Not `snapshot_download`: if its listing fails, it returns whatever the cache holds.
            files = model_info(repository, revision=revision).siblings or []
            listed = [file.rfilename for file in files]
            names = filter_repo_objects(listed, allow_patterns=patterns)
            download = partial(hf_hub_download, repository, revision=revision)
            thread_map(download, list(names), max_workers=8, disable=True)
        except errors.HFValidationError as error:
            raise NotFetched(404, type(error).__name__) from None
        except Exception as error:  # Its releases use different HTTP libraries.
            raise NotFetched(_http_status(error), type(error.__cause__ or error).__name__) from None
        if (folder := self.cached()) is None:
            raise NotFetched(404, "no file of a model")
        return folder


class ModelScope(HubClient):
    """The ModelScope hub, whose library is an optional dependency."""

    title = "ModelScope"
    token_variable = "MODELSCOPE_API_TOKEN"

    def cached(self) -> Path | None:
        try:
            return self._snapshot(local_files_only=True)
        except NotFetched:
            return None

    def fetch(self, patterns: list[str]) -> Path:
        return self._snapshot(allow_patterns=patterns)

    def _snapshot(self, **options: Any) -> Path:
        try:
            from modelscope import snapshot_download
        except ModuleNotFoundError:
            raise ConfigError(
                "Downloading from ModelScope needs its library: pip install modelscope"
            ) from None
        _, repository, revision = self.name
        if revision:  # The library's older caches have one folder for all of a model's revisions.
            cache = Path(os.getenv("MODELSCOPE_CACHE", "~/.cache/modelscope")).expanduser()
            options["cache_dir"] = str(cache / "revisions" / revision)
        try:
            with contextlib.redirect_stdout(sys.stderr):
                return Path(snapshot_download(repository, revision=revision, **options))
        except Exception as error:  # Its releases have no base class in common.
            first = next(iter(getattr(error, "failed_files", {}).values()), error)
            raise NotFetched(_http_status(first), type(first).__name__) from None


class AIStudio(HubClient):
    """Baidu's AI Studio.

    Its library cannot list files, and writes each straight to its final name, where a broken
    download would look complete. So it gets a scratch cache, and finished files move to our folder.
    """

    title = "AI Studio"
    token_variable = "AISTUDIO_ACCESS_TOKEN"

    def cached(self) -> Path:
        home = Path(os.getenv(_AISTUDIO_CACHE, "~")).expanduser()
        revision = (self.name.revision or "master").replace("/", "--")
        repository = self.name.repository.replace("/", "--")
        return home / ".cache/aistudio/erniekit" / repository / revision

    def fetch(self, patterns: list[str]) -> Path:
        try:
            from aistudio_sdk.hub import download  # Before its cache and stdout are redirected.
        except ModuleNotFoundError:
            raise ConfigError(
                "Downloading from AI Studio needs its library: pip install aistudio-sdk==0.2.6"
            ) from None

        folder = self.cached()
        with _scratch_cache(folder), contextlib.redirect_stdout(sys.stderr):
            for file in patterns:
                if "*" not in file and not (folder / file).is_file():
                    self._download(download, file, folder)
        if not any(folder.iterdir()):
            raise NotFetched(404, "no file of a model")
        return folder

    def _download(self, download: Callable[..., Any], file: str, folder: Path) -> None:
        """Move one file into `folder`. A file that the repository lacks is skipped."""
        given = {"revision": self.name.revision, "token": os.getenv(self.token_variable)}
        options = {key: value for key, value in given.items() if value}
        try:
            reply = download(repo_id=self.name.repository, filename=file, **options)
        except (OSError, KeyError) as error:  # KeyError: an answer that the library cannot read.
            raise NotFetched(None, type(error).__name__) from None
        if "path" in reply:
            Path(reply["path"]).resolve().rename(folder / file)
        elif (status := reply["biz_code"]) != 404:
            # Its own codes, which are no HTTP statuses, refuse a name or a token.
            raise NotFetched(status if status in range(400, 600) else 403, reply["error_msg"])


@contextlib.contextmanager
def _scratch_cache(folder: Path) -> Iterator[None]:
    """Lock `folder`, and point AI Studio's library at a temporary cache beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        with try_lock(folder.with_name(f".{folder.name}.lock")) as held:
            if held is not False:
                scratch = folder.with_name(f".{folder.name}.{'scratch' if held else os.getpid()}")
                shutil.rmtree(scratch, ignore_errors=True)
                previous = os.environ.get(_AISTUDIO_CACHE)
                os.environ[_AISTUDIO_CACHE] = str(scratch)
                try:
                    yield
                finally:
                    del os.environ[_AISTUDIO_CACHE]
                    if previous:
                        os.environ[_AISTUDIO_CACHE] = previous
                    shutil.rmtree(scratch, ignore_errors=True)
                return
        time.sleep(0.2)


def _http_status(error: BaseException | None) -> int | None:
    """Find the HTTP status in a library's error, or in the errors that caused it."""
    while error is not None:
        for holder in (error, getattr(error, "response", None)):
            if status := getattr(holder, "status_code", None):
                return int(status)
        error = error.__cause__
    return None
