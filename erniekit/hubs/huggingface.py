"""The Hugging Face hub, or the mirror that HF_ENDPOINT names."""

from pathlib import Path

from huggingface_hub import errors, hf_hub_download, model_info, snapshot_download
from huggingface_hub.utils import filter_repo_objects
from tqdm.contrib.concurrent import thread_map

from erniekit.hubs.base import Hub, NotFetched, status_of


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
