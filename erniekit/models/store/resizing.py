"""A model's files, seen with another size of vocabulary or with a head of its own."""

import dataclasses
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from erniekit.models.store.files import ModelFiles
from erniekit.models.store.stored import Resized, Source, Stored
from erniekit.models.tuning import Tables

_HEAD = "lm_head.weight"


def with_tables(files: ModelFiles, tables: Tables) -> ModelFiles:
    return files if tables == Tables.of(files.shape) else _WithTables(files, tables)


class _WithTables(ModelFiles):
    """Its identity stays the base's."""

    def __init__(self, base: ModelFiles, tables: Tables) -> None:
        vars(self).update({k: v for k, v in vars(base).items() if not hasattr(ModelFiles, k)})
        self._base, self.shape = base, dataclasses.replace(base.shape, **tables._asdict())
        changes = {k: v for k, v in tables._asdict().items() if v != getattr(base.shape, k)}
        self.settings = base.settings | changes
        if decoder := base.settings.get("text_config"):
            self.settings["text_config"] = decoder | changes

    @cached_property
    def stored(self) -> dict[str, Source]:
        stored = dict(self._base.stored)
        tables = [path for path in stored if path.endswith("embed_tokens.weight")]
        if not self.shape.tie_word_embeddings:
            if self._base.shape.tie_word_embeddings:
                stored.update((_HEAD, stored[path]) for path in tables)
            tables += {_HEAD} & stored.keys()
        size = [self.shape.vocab_size, self.shape.hidden_size]
        return stored | {path: Resized(stored[path], size) for path in tables}

    @cached_property
    def identity(self) -> dict[str, Any]:
        return self._base.identity

    def layout(self, paths: Iterable[str]) -> dict[str, Source]:
        paths = list(paths)
        layout = self._base.layout(path for path in paths if path in self._base.stored)
        is_flipped = any(part.flipped for source in layout.values() for part in source.parts)
        for path in paths:
            if isinstance(table := self.stored[path], Resized):
                head = Stored(table.parts[0].file, _HEAD, [], is_flipped)
                own = layout.get(path, head).parts[0]
                layout[path] = own._replace(shape=table.upright_shape[:: -1 if own.flipped else 1])
        return layout
