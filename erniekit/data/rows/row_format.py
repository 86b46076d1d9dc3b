"""What a row format is. Each has a file in formats/, and a line in registry.py."""

from typing import Any

from erniekit.data.rows.calls import tools_of
from erniekit.data.rows.conversation import Document, Message
from erniekit.data.rows.fields import Fields
from erniekit.errors import DataError


class RowFormat:
    """Reads the fields of a row, by their lower-case names. Raises DataError for a faulty one.

    The system prompt, labels and template arguments are read for every format.
    """

    #: A row that has one of these fields has this format.
    markers: tuple[str, ...] = ()
    #: The other fields that it reads. Left over in any row, these and the markers are a fault.
    fields: tuple[str, ...] = ()
    #: Fields that it reads, whose names are too common to be a fault in other rows.
    loose: tuple[str, ...] = ()
    #: Fields that make a whole row by themselves, and so a table's header.
    sufficient: tuple[str, ...] = ()
    #: Formats whose rows a dataset of this type may have too.
    relatives: tuple[str, ...] = ()

    def recognises(self, fields: Fields) -> bool:
        return not fields.keys().isdisjoint(self.markers)

    def prompt(self, fields: Fields) -> list[Message]:
        """The messages that `chosen` and `rejected` answer, in a preference row."""
        return self.conversation(fields)

    def unanswered(self, fields: Fields) -> list[Message]:
        """The messages of a row that is to be predicted, and has no last answer."""
        return self.prompt(fields)

    def conversation(self, fields: Fields) -> list[Message]:
        """All messages, with the answers."""
        raise NotImplementedError

    def tools(self, fields: Fields) -> list[dict[str, Any]]:
        return tools_of(fields)

    def document(self, fields: Fields) -> Document:
        """The row as text without a template."""
        raise DataError("This is a conversation, not one text. Set stage: SFT, or use SFTReader.")

    def is_preference(self, fields: Fields) -> bool:
        """Whether the row ranks two answers in this format's own way."""
        return False

    def candidates(self, fields: Fields) -> list[list[Message]]:
        """For such a row, the better answer and the worse."""
        raise NotImplementedError
