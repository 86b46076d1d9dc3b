"""The Python files that a run's stored settings name. A folder may come from anyone."""

import shlex
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from erniekit import registry
from erniekit.config.arguments import SECTIONS
from erniekit.config.section import Mark, marked
from erniekit.config.values import NO_METRICS
from erniekit.errors import ConfigError

_CODE_KEYS = marked(Mark.CODE, *SECTIONS)
_BUILT_IN = {*registry.METRICS, NO_METRICS}


class StoredCode(NamedTuple):
    """Settings that were taken out of a config, since the user has not allowed them."""

    folder: str = ""
    #: By key, each `file.py:name`.
    names: Mapping[str, list[str]] = {}

    @classmethod
    def of(cls, folder: str, settings: Mapping[str, Any], given: Collection[str]) -> "StoredCode":
        """`given` are the keys that the user has set, and that so win over the folder's."""
        names = {}
        for key in (key for key in _CODE_KEYS if key not in given):
            value = settings.get(key) or []
            items = map(str, value if isinstance(value, list) else [value])
            if own := [item for item in items if item not in _BUILT_IN]:
                names[key] = own
        return cls(folder, names)

    def check_not_needed(self, *keys: str) -> None:
        """Raise if the command would have used one of these settings. Without keys, any."""
        needed = {key: own for key, own in self.names.items() if key in keys or not keys}
        if not needed:
            return
        files = dict.fromkeys(
            name.rpartition(":")[0] or name for own in needed.values() for name in own
        )
        raise ConfigError(
            f"The run in {self.folder} needs {' and '.join(map(shlex.quote, files))} for "
            f"{' and '.join(needed)}, and a run's folder does not run code by itself. If you trust "
            "that code, add --allow-code. To do without it, add "
            f"{' '.join(f'{key}=null' for key in needed)}."
        )
