"""How a chat template writes tool calls, learned from probes so that a model's can be read."""

import contextlib
import json
import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from erniekit.data.files.record import parse_json
from erniekit.data.rows.thinking import THINK_CLOSE
from erniekit.data.text.probes import ANSWER, QUESTION, TOOL, Probes, written_call
from erniekit.errors import DataError

Call = dict[str, Any]

_FIRST: Call = {"name": "name_probe", "arguments": {"key_one": "value_one", "key_two": "value_two"}}
_SECOND: Call = {
    "name": "other_probe",
    "arguments": {"count": 2, "parts": [{"a": "b c"}], "on": True},
}
_HERMES = f"<tool_call>\n{json.dumps(_FIRST)}\n</tool_call>"
_PYTHONS = {"True": True, "False": False, "None": None}


class CallSyntax:
    """A name, and then either a JSON object or a tag for each argument."""

    def __init__(self, one: str = _HERMES, two: str = "") -> None:
        """The probe's call as the template writes it, alone and with a second after it."""
        opening, _, rest = one.partition(_FIRST["name"])
        #: The calls begin with this.
        self.marker = opening.split()[0]
        self.example = one
        between = two.partition("value_two")[2].partition(_SECOND["name"])[0]
        start = _common_end(opening, between) if between else opening
        self._name = re.compile(rf"{_loosely(start)}\s*([\w.:/-]+)")
        before, _, rest = rest.partition("key_one")
        if json_start := re.search(r'\{\s*"$', before):
            self._object = re.compile(rf"\s*{_loosely(before[: json_start.start()])}\s*(?=\{{)")
            self._pair = None
        else:
            inner, between, _, after = re.split("value_one|key_two|value_two", rest)
            lead = _loosely(_common_end(before, between))
            trail = _loosely(commonprefix([_squeezed(between), _squeezed(after)]))
            self._pair = re.compile(rf"{lead}([\w.-]+){_loosely(inner)}(.*?)(?={trail})", re.DOTALL)

    @classmethod
    def of(cls, probes: Probes) -> "CallSyntax | None":
        """None for a way that is not understood. Without any, calls are read as Hermes has them."""
        if probes.call_style is None:
            return cls()
        one, two, second = (_written(probes, c) for c in ([_FIRST], [_FIRST, _SECOND], [_SECOND]))
        with contextlib.suppress(ValueError, IndexError):
            syntax = cls(one, two)
            trials = [(second, [_SECOND]), (two, [_FIRST, _SECOND]) if two else (one, [_FIRST])]
            if all(syntax.split(text)[1] == calls for text, calls in trials):
                return syntax
        return None

    def split(self, text: str, tools: Sequence[Any] = ()) -> tuple[str, list[Call]]:
        """The words and the calls. If any call is malformed, all of the text is words."""
        if (start := text.find(self.marker)) < 0:
            return text, []
        calls, position = [], start
        while named := self._name.search(text, position):
            try:
                arguments, position = self._arguments(text, named, tools)
            except (ValueError, RecursionError):
                return text, []
            calls.append({"name": named[1], "arguments": arguments})
        return (text[:start].rstrip(), calls) if calls else (text, [])

    def _arguments(self, text: str, named: re.Match[str], tools: Sequence[Any]) -> tuple[Any, int]:
        if self._pair is None:
            if not (before := self._object.match(text, named.end())):
                raise ValueError
            _, end = json.JSONDecoder().raw_decode(text, before.end())
            return parse_json(text[before.end() : end], "A call"), end
        following = self._name.search(text, named.end())
        end = following.start() if following else len(text)
        pairs = [m.groups() for m in self._pair.finditer(text, named.end()) if m.start() < end]
        texts = _text_parameters(tools, named[1])
        return {key: _typed(value.strip("\n"), key in texts) for key, value in pairs}, end


def _written(probes: Probes, calls: list[Any]) -> str:
    """From where the answer begins, to the end of the rendering."""
    assert probes.call_style is not None
    empty, as_text = probes.call_style
    prepared = [written_call(c | {"id": f"probe000{n}"}, as_text) for n, c in enumerate(calls)]
    calling = {"role": "assistant", "content": empty, "tool_calls": prepared}
    plain, text = (probes.render([QUESTION, answer], [TOOL]) for answer in (ANSWER, calling))
    return text[len(commonprefix([plain, text])) :].rpartition(THINK_CLOSE)[2]


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _common_end(first: str, second: str) -> str:
    return commonprefix([_squeezed(first)[::-1], _squeezed(second)[::-1]])[::-1]


def _loosely(text: str) -> str:
    """A pattern for it with any spacing."""
    return r"\s*".join(map(re.escape, _squeezed(text)))


def _text_parameters(tools: Sequence[Any], name: str) -> set[str]:
    for function in (tool["function"] for tool in tools if tool["function"].get("name") == name):
        with contextlib.suppress(KeyError, TypeError, AttributeError):
            properties = function["parameters"]["properties"].items()
            return {key for key, schema in properties if schema.get("type") == "string"}
    return set()


def _typed(value: str, is_text: bool) -> Any:
    """Between tags, only the tool's schema can tell the text 7 from the number."""
    if is_text:
        return value
    try:
        return parse_json(value, "A value")
    except DataError:
        return _PYTHONS.get(value, value)
