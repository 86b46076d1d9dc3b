"""The reader class of a stage."""

from erniekit import registry
from erniekit.readers.base import BaseReader, chosen_class


def reader_class(stage: str, own_reader: str | None) -> type[BaseReader]:
    return chosen_class(registry.load(registry.STAGES[stage].reader), own_reader)
