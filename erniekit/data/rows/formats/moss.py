"""MOSS's `chat`: numbered turns, in which each text is wrapped in its speaker's tags."""

import re

from erniekit.data.rows.conversation import Message, said
from erniekit.data.rows.fields import Fields
from erniekit.data.rows.row_format import RowFormat
from erniekit.data.rows.values import structure_of, text_of
from erniekit.errors import DataError

_TAGS = re.compile(r"\A\s*<\|[\w ]+\|>:|<eo[a-z]>\s*\Z")


class Moss(RowFormat):
    loose = ("chat", "meta_instruction")

    def recognises(self, fields: Fields) -> bool:
        chat = structure_of(fields.peek("chat"))
        return isinstance(chat, dict) and "turn_1" in chat

    def conversation(self, fields: Fields) -> list[Message]:
        system = text_of(fields.get("meta_instruction", ""), "meta_instruction").strip()
        messages = [said("system", system)] if system else []
        turns = structure_of(fields["chat"])
        for name in sorted(turns, key=lambda name: (len(name), name)):
            turn = fields.inner(turns[name], f"'{name}'")
            if _bare(turn, "commands", "None") or _bare(turn, "tool responses", "None"):
                raise DataError(
                    f"'{name}' uses MOSS's plug-ins, which are not read. Convert the row with "
                    "reader=my_reader.py:MyReader, or remove it."
                )
            answer = said("assistant", _bare(turn, "moss"))
            answer.reasoning = _bare(turn, "inner thoughts", "None") or answer.reasoning
            messages += [said("user", _bare(turn, "human")), answer]
            turn.settle((), "a turn")
        return messages


def _bare(turn: Fields, key: str, nothing: str | None = None) -> str:
    text = _TAGS.sub("", text_of(turn.get(key, nothing), key)).strip()
    return "" if text == nothing else text
