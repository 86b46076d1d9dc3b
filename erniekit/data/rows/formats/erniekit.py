"""The `src` and `tgt` of Baidu's ERNIEKit, and its ranked `response`."""

from erniekit.data.rows.conversation import Document, Message, flag_of, list_of, said
from erniekit.data.rows.fields import Fields, alternating, labels_of, turns_of
from erniekit.data.rows.formats.text import NO_CONVERSATION
from erniekit.data.rows.row_format import RowFormat
from erniekit.errors import DataError


class ErnieKit(RowFormat):
    markers = ("src", "tgt")
    fields = ("label", "is_system", "response", "sort")
    sufficient = ("tgt",)

    def prompt(self, fields: Fields) -> list[Message]:
        return _messages(fields, answered=False)

    def conversation(self, fields: Fields) -> list[Message]:
        if "src" not in fields:
            raise DataError(NO_CONVERSATION)
        return _messages(fields, answered=True)

    def document(self, fields: Fields) -> Document:
        prompts, texts = turns_of(fields, "src"), turns_of(fields, "tgt")
        if len(texts) == 1 and len(prompts) == ("src" in fields):
            return Document(*texts, *prompts)
        return super().document(fields)

    def candidates(self, fields: Fields) -> list[list[Message]] | None:
        return _ranked_responses(fields) if "src" in fields and "response" in fields else None


def _messages(fields: Fields, *, answered: bool) -> list[Message]:
    questions, answers = (
        [turn.strip() for turn in turns_of(fields, key)] for key in ("src", "tgt")
    )
    if len(questions) != len(answers) + (not answered):
        rule = "equally many" if answered else "'src' one more"
        raise DataError(f"'src' has {len(questions)} turns and 'tgt' {len(answers)}. Give {rule}.")
    messages = []
    labels = labels_of(fields, len(answers)) if answered else [False] * len(answers)
    for question, answer, trained in zip(questions, answers, labels):
        messages += [said("user", question), said("assistant", answer, trained)]
    if not answered:
        messages.append(said("user", questions[-1]))
    if messages and flag_of(fields.get("is_system") or 0, "is_system"):
        messages[:2] = [Message("system", questions[0])]
    return messages


def _ranked_responses(fields: Fields) -> list[list[Message]]:
    responses, ranks = (list_of(fields.get(key), key) for key in ("response", "sort"))
    if len(responses) != 2 or len(ranks) != 2 or not all(isinstance(r, int | float) for r in ranks):
        raise DataError("'response' needs two candidates, and 'sort' a number for each.")
    if ranks[0] == ranks[1]:
        raise DataError("'sort' ranks both candidates the same. Give the better a higher number.")
    sides = []
    for response in responses if ranks[0] > ranks[1] else reversed(responses):
        turns = [turn.strip() for turn in turns_of({"response": response}, "response")]
        if len(turns) % 2 == 0:
            raise DataError("A candidate has an even number of turns. End it with an answer.")
        sides.append(alternating(turns, first="assistant"))
    return sides
