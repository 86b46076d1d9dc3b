"""The `src` and `tgt` of Baidu's ERNIEKit and PaddleNLP, and ERNIEKit's ranked `response`."""

import re

from erniekit.data.rows.common import LABELS, labels_of, turns_of
from erniekit.data.rows.conversation import Document, Message, alternating, said
from erniekit.data.rows.fields import Fields
from erniekit.data.rows.formats.text import NO_CONVERSATION
from erniekit.data.rows.recognition import known_fields
from erniekit.data.rows.row_format import RowFormat
from erniekit.data.rows.values import flag_of, list_of, structure_of, text_of
from erniekit.errors import DataError

_KNOWLEDGE = re.compile(r"\[<(search|kg|prompt|compute|citation|retrieve)(-res|-ref)?>\]")


class ErnieKit(RowFormat):
    markers = ("src", "tgt")
    fields = ("is_system", "response", "context")
    loose = ("sort",)
    sufficient = ("tgt",)
    relatives = ("erniekit_vl",)

    def prompt(self, fields: Fields) -> list[Message]:
        return _messages(fields, answered=False)

    def conversation(self, fields: Fields) -> list[Message]:
        if "src" not in fields:
            raise DataError(NO_CONVERSATION)
        return _messages(fields, answered=True)

    def document(self, fields: Fields) -> Document:
        prompts, texts = _turns(fields)
        if len(texts) == 1 and len(prompts) == ("src" in fields):
            return Document(texts[0], prompts[0] if prompts else None)
        return super().document(fields)

    def is_preference(self, fields: Fields) -> bool:
        return "src" in fields and isinstance(structure_of(fields.peek("response")), list)

    def candidates(self, fields: Fields) -> list[list[Message]]:
        responses, ranks = (list_of(fields.get(key), key) for key in ("response", "sort"))
        if len(responses) != 2 or [isinstance(rank, int | float) for rank in ranks] != [True] * 2:
            raise DataError("'response' needs two candidates, and 'sort' a number for each.")
        if ranks[0] == ranks[1]:
            raise DataError(
                "'sort' ranks both candidates the same. Give the better a higher number."
            )
        sides = []
        for response in responses if ranks[0] > ranks[1] else reversed(responses):
            turns = [turn.strip() for turn in turns_of(response, "response")]
            if len(turns) % 2 == 0:
                raise DataError("A candidate has an even number of turns. End it with an answer.")
            sides.append(alternating(turns, first="assistant"))
        return sides


def _turns(fields: Fields) -> list[list[str]]:
    """Of `src` and `tgt`. In a table, both are the JSON text of their lists, or neither is."""
    given = [fields.get(key, []) for key in ("src", "tgt")]
    lists = list(map(structure_of, given))
    are_turns = (isinstance(one, list) and all(isinstance(t, str) for t in one) for one in lists)
    if fields.are_cells and all(are_turns):
        given = lists
    return list(map(turns_of, given, ("src", "tgt")))


def _messages(fields: Fields, *, answered: bool) -> list[Message]:
    questions, answers = ([turn.strip() for turn in turns] for turns in _turns(fields))
    if len(questions) != len(answers) + (not answered):
        rule = "equally many" if answered else "'src' one more"
        raise DataError(f"'src' has {len(questions)} turns and 'tgt' {len(answers)}. Give {rule}.")
    if markup := _KNOWLEDGE.search("".join(questions)):
        fields.notes.refused["markup"] = (
            f"'src' has the markup {markup[0]}, which ERNIEKit expands into another prompt, and "
            "erniekit does not. Write the expanded prompt into 'src'. If the field 'markup' is "
            "left out, 'src' is trained as it is."
        )
    messages = []
    labels = labels_of(fields, len(answers)) if answered else [False] * len(answers)
    for name in LABELS:  # Ours count a turn that `is_system` drops, so they are used up here.
        if answered:
            fields.pop(name, None)
        fields.hide(name)
    for question, answer, trained in zip(questions, answers, labels):
        messages += [said("user", question), said("assistant", answer, trained)]
    if not answered:
        messages.append(said("user", questions[-1]))
    if messages and flag_of(fields.get("is_system") or 0, "is_system"):
        messages[:2] = [Message("system", questions[0])]
    if isinstance(given := structure_of(fields.peek("context")), dict):
        context = fields.inner(given, "'context'")
        if (system := text_of(context.get("system", ""), "system")).strip():
            messages.insert(0, said("system", system))
        context.settle(known_fields(), "'context'")
        fields.get("context")
    return messages
