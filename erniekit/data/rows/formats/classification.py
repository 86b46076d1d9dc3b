"""A `text` and its `label`, which is the answer whatever it says, also if that is 0 or no."""

from erniekit.data.rows.common import PAIR_FIELDS
from erniekit.data.rows.conversation import Message, said
from erniekit.data.rows.fields import Fields
from erniekit.data.rows.formats.text import Text
from erniekit.data.rows.values import text_of
from erniekit.errors import DataError

_, _ANSWERS = PAIR_FIELDS


class Classification(Text):
    loose = ("label",)

    def recognises(self, fields: Fields) -> bool:
        """A label that is null counts, so that its row is not taken for plain text."""
        is_labelled = "text" in fields and "label" in fields.spelled
        return is_labelled and fields.keys().isdisjoint(_ANSWERS)

    def conversation(self, fields: Fields) -> list[Message]:
        if (label := fields.peek("label")) is None:
            label = ""
        text = str(label).lower() if isinstance(label, bool) else text_of(label, "label").strip()
        if not text:
            raise DataError("'label' is empty. Give the row's class, or remove the row.")
        fields.get("label")
        fields.unread()  # Two spellings of the name that disagree are a fault.
        del fields["label"]  # In other formats, it says whether the row is trained.
        return [*self.unanswered(fields), said("assistant", text)]
