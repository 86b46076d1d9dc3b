"""The Hugging Face hub, or the mirror that HF_ENDPOINT names."""

import contextlib
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, model_info, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import filter_repo_objects
from tqdm.contrib.concurrent import thread_map

from erniekit.hub import Hub, NotFetched, status_of
from erniekit.utils.files import write_text

_ASKING_SECONDS = 3


class HuggingFace(Hub):
    title = "the Hugging Face hub"
    token_variable = "HF_TOKEN"
    other_ways = (
        "Where that hub is out of reach, set download_hub to modelscope or aistudio, or name a "
        "mirror in HF_ENDPOINT. Otherwise check the network and HF_HUB_OFFLINE"
    )

    def cached(self) -> Path | None:
        _, repository, revision = self.name
        try:
            return Path(snapshot_download(repository, revision=revision, local_files_only=True))
        except (OSError, ValueError):
            return None

    def newest_commit(self) -> str | None:
        _, repository, revision = self.name
        with contextlib.suppress(OSError, ValueError):
            return model_info(repository, revision=revision, timeout=_ASKING_SECONDS).sha
        return None

    def cached_commit(self, *, earliest: bool = False) -> str | None:
        for ref in self._refs()[not earliest :]:
            with contextlib.suppress(OSError):
                return ref.read_text().strip()
        return None

    def remember(self, commit: str) -> None:
        first, current = self._refs()
        known = self.cached_commit()
        with contextlib.suppress(OSError):  # A cache may be shared, and read-only.
            # Runs from before commits were recorded began on what the cache had then.
            for ref, content in ((first, known), (current, commit)) if known != commit else ():
                if content and not (ref is first and ref.exists()):
                    ref.parent.mkdir(parents=True, exist_ok=True)
                    write_text(ref, content)

    def _refs(self) -> tuple[Path, Path]:
        """The files of the library's cache that have the earliest commit, and the current one."""
        folder = repo_folder_name(repo_id=self.name.repository, repo_type="model")
        refs, revision = Path(constants.HF_HUB_CACHE, folder, "refs"), self.name.revision or "main"
        return refs / "erniekit-earliest" / revision, refs / revision

    def fetch(self, patterns: list[str]) -> Path:
        _, repository, revision = self.name
        try:
            # A snapshot whose listing fails is not refused: it is whatever the cache holds.
            listed = model_info(repository, revision=revision).siblings or []
            names = filter_repo_objects(
                (file.rfilename for file in listed), allow_patterns=patterns
            )
            thread_map(
                lambda file: hf_hub_download(repository, file, revision=revision),
                list(names),
                max_workers=8,
                disable=True,
            )
        except errors.HFValidationError as error:
            raise NotFetched(404, type(error).__name__) from None
        except (OSError, ValueError) as error:
            raise NotFetched(status_of(error), type(error.__cause__ or error).__name__) from None
        if (folder := self.cached()) is None:
            raise NotFetched(404, "no file of a model")
        return folder
