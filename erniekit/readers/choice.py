"""The reader class of a stage."""

from erniekit import hub, registry
from erniekit.data.pictures.processor import has_tower
from erniekit.readers.base import BaseReader, chosen_class


def reader_class(stage: str, own_reader: str | None, model: str) -> type[BaseReader]:
    reader, _, for_vision = registry.STAGES[stage]
    if for_vision and not own_reader and has_tower(hub.tokenizer_folder(model)):
        reader = for_vision
    return chosen_class(registry.load(reader), own_reader)
