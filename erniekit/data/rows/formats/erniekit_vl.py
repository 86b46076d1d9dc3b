"""The `text_info` and `image_info` of Baidu's ERNIEKit."""

from erniekit.data.rows.conversation import Message, check_length, said
from erniekit.data.rows.fields import Fields
from erniekit.data.rows.pictures import mark_of
from erniekit.data.rows.row_format import RowFormat
from erniekit.data.rows.values import flag_of, list_of, text_of
from erniekit.errors import DataError
from erniekit.messages import excerpt

_ROLES = {"mask": "user", "no_mask": "assistant"}
_KNOWN = ("text", "tool_calls", "tool_response")


class ErnieKitVL(RowFormat):
    markers = sufficient = ("text_info",)
    fields = ("is_system",)

    def conversation(self, fields: Fields) -> list[Message]:
        texts = list_of(fields.structured("text_info"), "text_info")
        check_length(texts)
        turns = [_turn(fields.inner(text, "An item of 'text_info'")) for text in texts]
        # The system prompt is written as a question, with an answer that only fills its place.
        first = 2 * flag_of(fields.get("is_system") or 0, "is_system")
        for given in reversed(list_of(fields.get("image_info"), "image_info")):
            picture = fields.inner(given, "An item of 'image_info'")
            number = picture.get("matched_text_index", first)
            # pandas writes whole numbers with a point.
            if (digits := str(number).removesuffix(".0")) not in map(str, range(first, len(turns))):
                raise DataError(
                    f"'matched_text_index' is {excerpt(number)}. Give the number of the question "
                    f"that the picture stands before, from {first}."
                )
            turn = turns[int(digits)]
            turn.content = mark_of(picture.get("image_url"), fields, "image_info") + turn.content
            picture.settle((), "'image_info'")
        messages = [Message("system", turn.content) for turn in turns[:1] if first]
        for turn in turns[first:]:
            if not messages or messages[-1].role != turn.role:
                messages.append(turn)
            elif turn.role == "user":  # A question in parts, with pictures between them.
                messages[-1].content += turn.content
            else:
                raise DataError("'text_info' has two answers in a row. Join them, or ask between.")
        return messages


def _turn(item: Fields) -> Message:
    if (tag := str(item.get("tag")).strip().lower()) not in _ROLES:
        raise DataError(
            f"A 'tag' is {excerpt(tag)}. Give mask for a question, no_mask for an answer."
        )
    is_trained = flag_of(item.get("label", 1), "label")
    turn = said(_ROLES[tag], text_of(item.get("text"), "text").strip(), is_trained)
    item.settle(_KNOWN, "'text_info'")
    return turn
