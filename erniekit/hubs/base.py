"""What a hub has to do."""

from pathlib import Path

from erniekit.hubs.names import HubName


class NotFetched(Exception):
    """`status` is the hub's HTTP status, or None if it gave no answer."""

    def __init__(self, status: int | None, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class Hub:
    title: str
    #: The variable that holds the user's token.
    token_variable: str
    #: What else to try where the hub cannot be reached.
    other_ways = "Check the network"

    def __init__(self, name: HubName) -> None:
        self.name = name

    def cached(self) -> Path | None:
        """The folder of what has been fetched so far. Needs no network."""
        raise NotImplementedError

    def newest_commit(self) -> str | None:
        """What the name means on the hub now. None if it does not say, or cannot be reached."""
        return None

    def cached_commit(self, *, earliest: bool = False) -> str | None:
        """What it means in the cache, or with `earliest` what it meant before any `remember`."""
        return None

    def remember(self, commit: str) -> None:
        """Have the name mean this commit in the cache, and so without a network."""

    def fetch(self, patterns: list[str]) -> Path:
        """Add the files that match to that folder, each whole or not at all. Raises NotFetched."""
        raise NotImplementedError


def status_of(error: BaseException | None) -> int | None:
    """From a library's error, or from those that caused it."""
    while error is not None:
        for holder in (error, getattr(error, "response", None)):
            if status := getattr(holder, "status_code", None):
                return int(status)
        error = error.__cause__
    return None
