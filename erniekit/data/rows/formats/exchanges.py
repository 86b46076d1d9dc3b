"""A `conversation` of objects that each hold a question and its answer.

Qianfan writes such a list as the whole row. Firefly and XTuner have other names for the two.
"""

from typing import Any

from erniekit.data.rows.common import labels_of
from erniekit.data.rows.conversation import Message, check_length, said
from erniekit.data.rows.fields import Fields
from erniekit.data.rows.messages import are_messages, read_messages
from erniekit.data.rows.recognition import known_fields
from erniekit.data.rows.row_format import RowFormat
from erniekit.data.rows.values import structure_of, text_of
from erniekit.errors import DataError

_QUESTIONS = ("prompt", "human", "user", "input")
_ANSWERS = ("response", "assistant", "output")


class Exchanges(RowFormat):
    loose = sufficient = ("conversation",)

    def recognises(self, fields: Fields) -> bool:
        given = structure_of(fields.peek("conversation"))
        return isinstance(given, list) and bool(given) and isinstance(given[0], dict)

    def conversation(self, fields: Fields) -> list[Message]:
        if are_messages(structure_of(fields["conversation"])):
            return read_messages(fields, "conversation")
        return [message for one in _exchanges(fields) for message in _read(one)]

    def unanswered(self, fields: Fields) -> list[Message]:
        *earlier, last = _exchanges(fields)
        prompt = [message for one in earlier for message in _read(one)] + _question(last)
        last.settle(known_fields().union(_ANSWERS), "an exchange")
        return prompt

    def is_preference(self, fields: Fields) -> bool:
        last = _exchanges(fields)[-1]
        return "chosen" in last or len(_responses(last.peek("response"))) > 1

    def candidates(self, fields: Fields) -> list[list[Message]]:
        """Whole conversations. Of ranked responses, the first is the best."""
        *earlier, last = _exchanges(fields)
        prompt = [message for one in earlier for message in _read(one)] + _question(last)
        if "chosen" in last:
            answers = [last.get("chosen"), last.get("rejected")]
        elif len(answers := _responses(last["response"])) > 2:
            raise DataError(
                f"'response' ranks {len(answers)} answers. Give the better and the worse."
            )
        last.settle(known_fields(), "an exchange")
        return [[*prompt, said("assistant", text_of(answer, "response"))] for answer in answers]


def _exchanges(fields: Fields) -> list[Fields]:
    check_length(given := structure_of(fields["conversation"]))
    return [fields.inner(one, f"Exchange {number}") for number, one in enumerate(given, 1)]


def _responses(value: Any) -> list[Any]:
    """Qianfan wraps each of them in a list of its own."""
    answers = value if isinstance(value, list) else [value]
    return [one[0] if isinstance(one, list) and len(one) == 1 else one for one in answers]


def _question(exchange: Fields) -> list[Message]:
    if exchange.name_among(_QUESTIONS) is None:
        raise DataError(
            f"An item of the list has {exchange.names()}. Give it 'role' and 'content', or "
            "'prompt' and 'response'."
        )
    system = text_of(exchange.get("system", ""), "system")
    question = said("user", text_of(exchange.first(_QUESTIONS), "prompt"))
    return [said("system", system), question] if system.strip() else [question]


def _read(exchange: Fields) -> list[Message]:
    question, answers = _question(exchange), _responses(exchange.first(_ANSWERS))
    if len(answers) != 1:
        raise DataError(f"An exchange has {len(answers)} responses. Give one.")
    answer = said("assistant", text_of(answers[0], "response"), *labels_of(exchange, 1))
    exchange.settle(known_fields().union(_QUESTIONS, _ANSWERS), "an exchange")
    return [*question, answer]
