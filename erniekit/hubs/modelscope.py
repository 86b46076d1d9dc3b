"""ModelScope."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from erniekit.errors import ConfigError
from erniekit.hub import Hub, NotFetched, status_of


class ModelScope(Hub):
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
            raise NotFetched(status_of(first), type(first).__name__) from None
