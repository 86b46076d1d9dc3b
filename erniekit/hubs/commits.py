"""Which commit a hub name means. A process asks once, so that all of a model's files agree."""

import contextlib
import re
from collections.abc import Iterator

from erniekit import registry
from erniekit.hubs.base import Hub
from erniekit.hubs.names import HubName

#: What the hub or its cache has said, and what a run that goes on holds on to instead.
_newest: dict[HubName, str | None] = {}
_pinned: dict[HubName, str] = {}


def hub_of(name: HubName) -> Hub:
    return registry.load(registry.HUBS[name.hub])(name)


def commit_of(text: str) -> str | None:
    """The newest, or without a network the cache's. None for a folder, or a hub without commits."""
    if (name := HubName.parse(text)) is None:
        return None
    if re.fullmatch("[0-9a-f]{40}", name.revision or ""):
        return name.revision
    if name not in _pinned and name not in _newest:
        _newest[name] = hub_of(name).newest_commit() or hub_of(name).cached_commit()
    return _pinned.get(name) or _newest[name]


def remember(name: HubName, *, has_weights: bool) -> None:
    """After a fetch. Until the newest commit has its weights, the cache keeps to the one before."""
    commit, hub = _newest.get(name), hub_of(name)
    if commit and _pinned.get(name, commit) == commit and (has_weights or not hub.cached_commit()):
        hub.remember(commit)


def earliest_commit(text: str) -> str | None:
    """The one that an earlier release used, which never looked beyond the cache."""
    name = HubName.parse(text)
    return hub_of(name).cached_commit(earliest=True) if name else None


def at_commit(text: str, commit: str | None) -> str:
    name = HubName.parse(text)
    return str(name._replace(revision=commit)) if name and commit else text


@contextlib.contextmanager
def pinned(text: str, commit: str | None) -> Iterator[None]:
    """Meanwhile, the name means this commit."""
    if not (commit and (name := HubName.parse(text))):
        yield
        return
    _pinned[name] = commit
    try:
        yield
    finally:
        _pinned.pop(name, None)
