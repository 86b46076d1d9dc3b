"""What a row format is. Each has a file in formats/, and a line in registry.py."""

from erniekit.data.rows.conversation import Document, Message
from erniekit.data.rows.fields import Fields
from erniekit.errors import DataError


class RowFormat:
    """Reads the fields of a row, by their lower-case names. Raises DataError for a faulty one."""

    #: A row that has one of these fields has this format.
    markers: tuple[str, ...]
    #: The other fields that it reads. `system` and `tools` are read for every format.
    fields: tuple[str, ...] = ()
    #: Fields that make a whole row by themselves, and so a table's header.
    sufficient: tuple[str, ...] = ()

    def prompt(self, fields: Fields) -> list[Message]:
        """The messages that `chosen` and `rejected` answer, in a preference row."""
        raise NotImplementedError

    def conversation(self, fields: Fields) -> list[Message]:
        """All messages, with the answers."""
        raise NotImplementedError

    def document(self, fields: Fields) -> Document:
        """The row as text without a template."""
        raise DataError("This is a conversation, not one text. Set stage: SFT, or use SFTReader.")

    def candidates(self, fields: Fields) -> list[list[Message]] | None:
        """The better answer and the worse, if the row ranks them in this format's own way."""
        return None
