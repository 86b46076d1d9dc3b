"""Baidu's AI Studio.

Its library lists no files, and writes each straight to its final name, where a broken download
would pass for a whole one. So it gets a scratch cache, and finished files move to our own folder.
"""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from aistudio_sdk.hub import download

from erniekit.hub import Hub, NotFetched
from erniekit.utils.files import try_lock

_CACHE_VARIABLE = "AISTUDIO_CACHE_HOME"


class AIStudio(Hub):
    title = "AI Studio"
    token_variable = "AISTUDIO_ACCESS_TOKEN"

    def cached(self) -> Path:
        home = Path(os.getenv(_CACHE_VARIABLE, "~")).expanduser()
        revision = (self.name.revision or "master").replace("/", "--")
        return (
            home / ".cache/aistudio/erniekit" / self.name.repository.replace("/", "--") / revision
        )

    def fetch(self, patterns: list[str]) -> Path:
        folder = self.cached()
        with _scratch_cache(folder), contextlib.redirect_stdout(sys.stderr):
            for file in patterns:
                if "*" not in file and not (folder / file).is_file():
                    self._download(file, folder)
        if not any(folder.iterdir()):
            raise NotFetched(404, "no file of a model")
        return folder

    def _download(self, file: str, folder: Path) -> None:
        given = {"revision": self.name.revision, "token": os.getenv(self.token_variable)}
        try:
            reply = download(
                repo_id=self.name.repository, filename=file, **{k: v for k, v in given.items() if v}
            )
        except (OSError, KeyError) as error:  # KeyError: an answer that the library cannot read.
            raise NotFetched(None, type(error).__name__) from None
        if "path" in reply:
            Path(reply["path"]).resolve().rename(folder / file)
        elif (status := reply["biz_code"]) != 404:
            # Its own codes, which are no HTTP statuses, refuse a name or a token.
            raise NotFetched(status if status in range(400, 600) else 403, reply["error_msg"])


@contextlib.contextmanager
def _scratch_cache(folder: Path) -> Iterator[None]:
    """Waits until no other process is fetching into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        with try_lock(folder.with_name(f".{folder.name}.lock")) as held:
            if held is not False:
                scratch = folder.with_name(f".{folder.name}.{'scratch' if held else os.getpid()}")
                shutil.rmtree(scratch, ignore_errors=True)
                users = os.environ.get(_CACHE_VARIABLE)
                os.environ[_CACHE_VARIABLE] = str(scratch)
                try:
                    yield
                finally:
                    del os.environ[_CACHE_VARIABLE]
                    os.environ.update({_CACHE_VARIABLE: users} if users else {})
                    shutil.rmtree(scratch, ignore_errors=True)
                return
        time.sleep(0.2)
