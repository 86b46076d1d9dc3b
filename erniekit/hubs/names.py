"""A model on a hub, written in one word as `[hub:]organisation/name[@revision]`."""

import os
import re
from typing import NamedTuple

from erniekit import registry

DEFAULT_HUB = "huggingface"
REVISION = r"\w[\w.-]*(?:/\w[\w.-]*)*"
_NAME = re.compile(
    rf"(?:(?P<hub>{'|'.join(registry.HUBS)}):)?"
    rf"(?P<repository>\w[\w.-]*(?:/[\w.-]+)?)(?:@(?P<revision>{REVISION}))?"
)


class HubName(NamedTuple):
    hub: str
    repository: str
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> "HubName | None":
        """None for a folder, which always wins, and for what is no name."""
        found = None if os.path.isdir(os.path.expanduser(text)) else _NAME.fullmatch(text)
        return cls(found["hub"] or DEFAULT_HUB, *found.groups()[1:]) if found else None

    def __str__(self) -> str:
        prefix = "" if self.hub == DEFAULT_HUB else f"{self.hub}:"
        return prefix + self.repository + (f"@{self.revision}" if self.revision else "")


def qualified(text: str, hub: str | None, revision: str | None) -> str:
    """A hub name with this hub and revision, where they are given. Anything else is unchanged."""
    name = HubName.parse(text)
    if name is None:
        return text
    return str(HubName(hub or name.hub, name.repository, revision or name.revision))
