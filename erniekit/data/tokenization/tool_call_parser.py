"""Parse a model's tool calls. Their syntax is learned by rendering probes with its template."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Sequence
from functools import reduce
from operator import getitem
from os.path import commonprefix
from typing import Any, NamedTuple

from erniekit.data.formats.conversation import THINK_CLOSE
from erniekit.data.sources.records import parse_json
from erniekit.data.tokenization.chat_template import ANSWER, QUESTION, TOOL
from erniekit.data.tokenization.renderer import TemplateTraits, format_call
from erniekit.errors import DataError

Call = dict[str, Any]

#: The names that a call can be read with.
NAME_PATTERN = r"[\w.:/-]+"

_FIRST: Call = {"name": "name_probe", "arguments": {"key_one": "value_one", "key_two": "value_two"}}
_SECOND: Call = {
    "name": "other_probe",
    "arguments": {"count": 2, "parts": [{"a": "b c"}], "on": True},
}
_WITHOUT_ARGUMENTS: Call = {"name": _FIRST["name"], "arguments": {}}
_WITH_ESCAPES: Call = {"name": _FIRST["name"], "arguments": {"text": "a\"b'c\\n\nd"}}
_HERMES = f"<tool_call>\n{json.dumps(_FIRST)}\n</tool_call>"
#: The start of another tag, at the end of what two texts have in common.
_PARTIAL_TAG = r"(?<=[>\]])\s*[<\[][^<>\[\]]*\Z"
#: The first probe, where its arguments are literals. `last` is the tag that ends the calls.
_LITERAL_CALL = re.compile(
    r'\s*(?P<first><.+)name_probe(?P<opening>[({])key_one(?P<assign>[=:])(?P<quote>"|<[^<>]+>)'
    r"value_one.+value_two(?P=quote)(?P<closing>[)}])(?P<last><[^<>]+>)"
)
_QUOTED_TEXT = re.compile(r"""\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')""")
_BARE_VALUE = re.compile(r"\s*([\w.+-]+)")
#: Where JSON spells the inside of a string unlike Python.
_JSON_ESCAPES = {"\\'": "'", '"': '\\"'}
_PYTHON_LITERALS = {"True": True, "False": False, "None": None}
_JSON_TYPES: dict[type, str] = {
    **{str: "string", int: "number", float: "number", bool: "boolean"},
    **{list: "array", dict: "object", type(None): "null"},
}
_OTHER_SPELLINGS = {"integer": "number", "str": "string"}
#: A limit on the schemas that are followed, since `$ref` may lead in a circle.
_MAX_SCHEMAS = 256


class TagSyntax(NamedTuple):
    """The text around tagged arguments, which goes:

    `first` KEY `after_key` VALUE `after_value` `between` KEY `after_key` VALUE `after_value`
    """

    first: str
    after_key: str
    after_value: str
    between: str
    #: What follows the name of a call that has no arguments, in place of `CallSyntax.end`.
    end_without_arguments: str


class CallSyntax(NamedTuple):
    """The text around tool calls, which goes:

    `first` NAME `middle` ARGUMENTS `end` `between` NAME `middle` ARGUMENTS `end` `last`
    """

    marker: str
    first: str
    middle: str
    end: str
    #: Empty if the template takes only one call.
    between: str
    last: str
    #: None where the arguments are a JSON object.
    tags: TagSyntax | None


class ToolCallParser:
    """Parses calls that are a name, and then either a JSON object or a tag for each argument."""

    def __init__(
        self,
        one_call: str = _HERMES,
        two_calls: str = "",
        closing: str = "",
        bare_call: str = "",
        header_end: str = "",
    ) -> None:
        """Learn the syntax from the probe call as the template writes it, alone and in a pair.

        `closing` is what the template writes after any answer. `bare_call` has no arguments.
        With `header_end`, the name is in a header, whose other fields may come in any order.
        """
        opening, _, rest = one_call.partition(_FIRST["name"])
        #: The calls begin with this.
        self.marker = opening.split()[0]
        self.example, self._two_calls, self._bare_call = one_call, two_calls, bare_call
        #: Whether the template may write values as Python prints them, such as True and None.
        self._writes_python = "True" in two_calls or not two_calls
        between = two_calls.partition("value_two")[2].partition(_SECOND["name"])[0]
        start = _common_end(opening, between) if between else opening
        self._name = re.compile(rf"{_any_spacing(start)}\s*({NAME_PATTERN})")
        before, _, rest = rest.partition("key_one")
        self._tags = None
        if json_start := re.search(r'\{\s*"$', before):
            middle = _any_spacing(before[: json_start.start()])
            if header_end:
                middle = rf"[^{{\n]{{0,80}}?{re.escape(header_end)}"
            self._object = re.compile(rf"\s*{middle}\s*(?=\{{)")
        else:
            inner, joint, _, after = re.split("value_one|key_two|value_two", rest)
            after = after.rstrip().removesuffix(closing.strip())
            self._tags = _TaggedArguments(before, inner, joint, after, between)

    def syntax(self, as_generated: Callable[[str], str]) -> CallSyntax:
        """Cut the probes into their fixed parts. `as_generated` drops what replies hide."""
        first, _, rest = as_generated(self.example).partition(_FIRST["name"])
        before, after_key, joint, _, after = re.split("key_one|value_one|key_two|value_two", rest)
        two_calls = as_generated(self._two_calls).partition("value_two")[2]
        to_next = two_calls.partition(_SECOND["name"])[0]
        if self._tags:
            middle, after_value = "", re.sub(_PARTIAL_TAG, "", commonprefix([joint, after]))
            after_value = after_value.rstrip()
        else:
            middle, after_value = before[: before.rindex("{")], after[: after.index("}") + 1]
        after, to_next = after.removeprefix(after_value), to_next.removeprefix(after_value)
        end = re.sub(_PARTIAL_TAG, "", commonprefix([after, to_next or after]))
        last, tags = after.removeprefix(end), None
        if self._tags:
            bare_end = as_generated(self._bare_call).partition(_FIRST["name"])[2]
            between = joint.removeprefix(after_value)
            tags = TagSyntax(before, after_key, after_value, between, bare_end.removesuffix(last))
        return CallSyntax(self.marker, first, middle, end, to_next.removeprefix(end), last, tags)

    def split(self, text: str, tools: Sequence[Any] = ()) -> tuple[str, list[Call]]:
        """Split text into content and calls. If any call is malformed, all of it is content."""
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
        if self._tags is None:
            if not (before := self._object.match(text, named.end())):
                raise ValueError
            _, end = json.JSONDecoder().raw_decode(text, before.end())
            return parse_json(text[before.end() : end], "A call"), end
        values, end = self._tags.read(text, named.end())
        schema = _find_parameters(tools, named[1])
        arguments = {
            key: _parse_value(value, _schema_types(key, schema), writes_python=self._writes_python)
            for key, value in values.items()
        }
        return arguments, end


class _TaggedArguments:
    """Parses arguments that each have a tag, as in <parameter=key>value</parameter>.

    Values are not escaped, so a value ends only at the next argument or at the call's end.
    """

    def __init__(self, before: str, inner: str, joint: str, after: str, between: str) -> None:
        """Take the text before the first key, after a key, before the next key, and at the end."""
        key = rf"\s*(?P<key>[^\n<>]+?)\s*{_any_spacing(inner)}"
        ending = commonprefix([_without_spaces(after), _without_spaces(between or after)])
        ending = re.sub(_PARTIAL_TAG, "", ending)
        self._first = re.compile(rf"\s*{_any_spacing(before)}{key}")
        self._next = re.compile(rf"{_any_spacing(joint)}{key}|{_any_spacing(ending)}")
        self._any_key = re.compile(rf"\s*{_any_spacing(before)}")
        #: The template's own white space around a value.
        self._spacing = inner[len(inner.rstrip()) :], joint[: len(joint) - len(joint.lstrip())]

    def read(self, text: str, position: int) -> tuple[dict[str, str], int]:
        """Return the values as text, and where they end. Raises ValueError if malformed."""
        values, found = {}, self._first.match(text, position)
        if not found and self._any_key.match(text, position):
            raise ValueError
        while found and found["key"]:
            key, start = found["key"], found.end()
            if not (found := self._next.search(text, start)):
                raise ValueError
            value, position = text[start : found.start()], found.end()
            values[key] = value.removeprefix(self._spacing[0]).removesuffix(self._spacing[1])
        return values, position


class LiteralCallParser:
    """Parses calls whose arguments are literals in brackets, which no grammar here can write.

    OLMo 3 writes `find(what="cat")`, and Gemma 4 `call:find{what:<|"|>cat<|"|>}`.
    """

    def __init__(self, one_call: str, two_calls: str) -> None:
        """Learn the syntax from the probes. Raises ValueError if it is of another kind."""
        found = _LITERAL_CALL.match(one_call)
        if not found:
            raise ValueError
        #: The calls begin with this.
        self.marker, self.example = found["first"].split()[0], one_call
        self._assign, self._quote = found["assign"], found["quote"]
        self._closing, self._last = found["closing"], found["last"]
        first, last = _any_spacing(found["first"]), re.escape(self._last)
        between = two_calls.partition("value_two" + self._quote + self._closing)[2]
        between = _any_spacing(between.partition(_SECOND["name"])[0])
        name = rf"\s*({NAME_PATTERN}){re.escape(found['opening'])}"
        self._first = re.compile(first + name)
        self._next = re.compile(rf"\s*(?:{last}\s*{first}|{between}){name}")

    def split(self, text: str, tools: Sequence[Any] = ()) -> tuple[str, list[Call]]:
        """Split text into content and calls. If any call is malformed, all of it is content."""
        if (start := text.find(self.marker)) < 0:
            return text, []
        calls, reader = [], _LiteralReader(text, start, self._quote)
        try:
            named = reader.take(self._first)
            while named:
                arguments = reader.members(self._assign, self._closing)
                calls.append({"name": named[1], "arguments": arguments})
                named = reader.take(self._next)
            reader.expect(self._last)
        except (ValueError, RecursionError):
            return text, []
        # Gemma 4 writes an answer's words after its calls.
        content = (text[:start] + text[reader.position :]).rstrip()
        return (content, calls) if calls else (text, [])


class _LiteralReader:
    """Reads values as JSON or Python spell them, with bare keys. Raises ValueError if malformed."""

    def __init__(self, text: str, position: int, quote: str) -> None:
        """Text between two `quote` tags has no escapes, unless that is a quotation mark."""
        self._text, self.position = text, position
        tag = "(?!)" if quote == '"' else re.escape(quote)
        self._raw_text = re.compile(rf"\s*{tag}(.*?){tag}(?=\s*[,:)\]}}])", re.DOTALL)

    def take(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        """Move past a match, if there is one here. A string is literal text after white space."""
        if isinstance(pattern, str):
            pattern = re.compile(rf"\s*{re.escape(pattern)}")
        if found := pattern.match(self._text, self.position):
            self.position = found.end()
        return found

    def expect(self, text: str) -> None:
        if not self.take(text):
            raise ValueError

    def members(self, assign: str, closing: str) -> dict[str, Any]:
        """Read keys and their values, up to the closing bracket."""
        members: dict[str, Any] = {}
        bare_key = re.compile(rf"[^{assign},(){{}}\[\]]+")
        while not self.take(closing):
            if members:
                self.expect(",")
            if (key := self._string()) is None:
                if not (found := self.take(bare_key)):
                    raise ValueError
                key = found[0].strip()
            self.expect(assign)
            members[key] = self._value()
        return members

    def _value(self) -> Any:
        if (text := self._string()) is not None:
            return text
        if self.take("{"):
            return self.members(":", "}")
        if self.take("["):
            items: list[Any] = []
            while not self.take("]"):
                if items:
                    self.expect(",")
                items.append(self._value())
            return items
        if not (word := self.take(_BARE_VALUE)):
            raise ValueError
        if word[1] in _PYTHON_LITERALS:
            return _PYTHON_LITERALS[word[1]]
        return parse_json(word[1], "A value")

    def _string(self) -> str | None:
        if raw := self.take(self._raw_text):
            return raw[1]
        if quoted := self.take(_QUOTED_TEXT):
            as_json = re.sub(r'\\.|"', lambda m: _JSON_ESCAPES.get(m[0], m[0]), quoted[1][1:-1])
            return str(parse_json(f'"{as_json}"', "A value"))
        return None


def learn_call_parser(traits: TemplateTraits) -> ToolCallParser | LiteralCallParser | None:
    """Build the parser for a template, or return None if its syntax is not understood.

    If the template renders no calls at all, they are parsed in the Hermes format.
    """
    if traits.call_style is None:
        return ToolCallParser()
    probes = [_FIRST], [_FIRST, _SECOND], [_SECOND], [_WITHOUT_ARGUMENTS]
    one_call, two_calls, second, bare_call = (_render_calls(traits, c) for c in probes)
    if two_calls == one_call:  # gpt-oss renders only the first.
        two_calls = ""
    trials = [
        (second, [_SECOND]),
        (two_calls, [_FIRST, _SECOND]) if two_calls else (one_call, [_FIRST]),
    ]
    closing = traits.exchange.rpartition(ANSWER["content"])[2].removeprefix(traits.wrapper[1])
    with contextlib.suppress(ValueError, IndexError):
        parser = ToolCallParser(one_call, two_calls, closing, bare_call, traits.header[1])
        if all(parser.split(text)[1] == calls for text, calls in trials):
            return parser
    with contextlib.suppress(ValueError):
        literal_parser = LiteralCallParser(one_call, two_calls)
        trials.append((_render_calls(traits, [_WITH_ESCAPES]), [_WITH_ESCAPES]))
        if all(literal_parser.split(text)[1] == calls for text, calls in trials):
            return literal_parser
    return None


def _render_calls(traits: TemplateTraits, calls: list[Any]) -> str:
    """Render an answer with these calls, and return the text from where the answer begins."""
    assert traits.call_style is not None
    empty, as_text = traits.call_style
    prepared = [format_call(c | {"id": f"probe000{n}"}, as_text) for n, c in enumerate(calls)]
    calling = {"role": "assistant", "content": empty, "tool_calls": prepared}
    plain, text = (traits.render([QUESTION, answer], [TOOL]) for answer in (ANSWER, calling))
    opening, closing = traits.wrapper
    history = plain.rpartition(opening + ANSWER["content"])[0]
    written = text[len(commonprefix([history, text])) :].rpartition(THINK_CLOSE)[2]
    return written.rpartition(closing.strip())[2] if closing else written


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _common_end(first: str, second: str) -> str:
    return commonprefix([_without_spaces(first)[::-1], _without_spaces(second)[::-1]])[::-1]


def _any_spacing(text: str) -> str:
    """Build a pattern that matches the text with any white space in it."""
    return r"\s*".join(map(re.escape, _without_spaces(text)))


def _find_parameters(tools: Sequence[Any], name: str) -> Any:
    for tool in tools:
        if tool["function"].get("name") == name:
            return tool["function"].get("parameters")
    return None


def _schema_types(key: str, parameters: Any) -> set[str]:
    """The JSON types that an argument's schema names. Empty where it says nothing."""
    types: set[str] = set()
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        properties = parameters.get("properties", {})
        schemas = [properties[key] if key in properties else parameters["additionalProperties"]]
        for schema in itertools.islice(schemas, _MAX_SCHEMAS):  # The list grows meanwhile.
            named = schema.get("type", [])
            # xlam spells a type as in "str, optional".
            types.update([named.partition(",")[0]] if isinstance(named, str) else named)
            if not named and schema.keys() & {"pattern", "minLength", "maxLength"}:
                types.add("string")
            options = schema.get("enum", [schema["const"]] if "const" in schema else [])
            types.update(_JSON_TYPES[type(option)] for option in options)
            if schema.get("nullable"):
                types.add("null")
            schemas += [part for key in ("anyOf", "oneOf", "allOf") for part in schema.get(key, ())]
            if "$ref" in schema:
                schemas.append(reduce(getitem, schema["$ref"].split("/")[1:], parameters))
    return {_OTHER_SPELLINGS.get(name, name) for name in map(str.lower, map(str, types))}


def _parse_value(value: str, types: set[str], *, writes_python: bool) -> Any:
    """Convert a tagged value. Only the tool's schema can tell the text 7 from the number."""
    try:
        parsed = parse_json(value, "A value")
    except DataError:
        may_be_text = not types or "string" in types
        parsed = value if may_be_text and not writes_python else _PYTHON_LITERALS.get(value, value)
    # A template writes text bare, and no other value with white space around it.
    is_text = isinstance(parsed, str) or (value != value.strip() and not types)
    if is_text or ("string" in types and _JSON_TYPES[type(parsed)] not in types):
        return value
    return parsed
