"""Write what a request allows as a grammar, in the Lark syntax of `llguidance`.

The grammar covers the whole answer: free reasoning, the tags that the template puts around an
answer, and then the constrained text or the tool calls.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import getitem
from typing import Any, Literal, NamedTuple

from llguidance import regex_to_lark

from erniekit.config.validators import InvalidSettings, SettingError
from erniekit.data.tokenization.renderer import THINK_TAGS, ReasoningTags
from erniekit.data.tokenization.tool_call_parser import NAME_PATTERN, CallSyntax, TagSyntax
from erniekit.inference.sampling_params import MAX_CONSTRAINT_CHARS, TOO_LARGE, SamplingParams
from erniekit.inference.schemas import enforceable
from erniekit.utils.text import did_you_mean, excerpt, some_of

#: Between two JSON tokens: a space, or a line break and its indentation. Without a bound, a model
#: that would rather write something else writes white space until it is cut off.
_JSON_WHITESPACE = r" |\n[ \t]{0,32}"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
#: Keywords that do not restrict a value.
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$id", "$comment", "$defs", "definitions", "nullable"),
}
#: A limit on the alternatives that are followed, since `$ref` may lead in a circle.
_MAX_ALTERNATIVES = 256


class AnswerFrame(NamedTuple):
    """What surrounds an answer's own text, for one model and prompt."""

    #: `open` if the prompt has opened a think block, and `optional` if the model may open one.
    reasoning: Literal["none", "optional", "open"] = "none"
    #: What comes first in an answer, unless the prompt has opened a think block.
    spacing: str = ""
    #: Whether the tokenizer drops a space at the start of a text, as SentencePiece does.
    drops_space: bool = False
    opening: str = ""
    closing: str = ""
    #: What comes before the <think> of optional reasoning.
    reasoning_spacing: str = ""
    reasoning_tags: ReasoningTags = THINK_TAGS


def refuse(key: str, problem: str) -> InvalidSettings:
    """Build the error for a constraint that cannot be enforced."""
    return InvalidSettings([SettingError(key, problem)])


def is_strict(tool: dict[str, Any]) -> bool:
    return bool(tool["function"].get("strict") or tool.get("strict"))


def allowed_tools(sampling: SamplingParams, tools: Sequence[Any]) -> list[Any]:
    """Return the tools that the answer may call."""
    if sampling.tool_choice == "auto":
        return list(tools)
    if not tools:
        raise refuse("tool_choice", "A call is required, and there are no tools. Give some.")
    if not isinstance(sampling.tool_choice, dict):
        return list(tools)
    name, names = sampling.tool_choice["name"], [str(t["function"].get("name")) for t in tools]
    if name not in names:
        hint = did_you_mean(name, names) or f" There are {some_of(map(excerpt, names))}."
        raise refuse("tool_choice", f"No tool is named {excerpt(name)}.{hint}")
    return [tools[names.index(name)]]


def build_grammar(
    sampling: SamplingParams, tools: Sequence[Any], frame: AnswerFrame, syntax: CallSyntax | None
) -> str:
    """Return the grammar of the answers that are allowed. `tools` are from `allowed_tools`."""
    grammar, answers = _Grammar(sampling.text_constraint or "tools"), []
    is_forced = sampling.tool_choice != "auto"
    has_text_constraint = sampling.text_constraint is not None
    if has_text_constraint and not is_forced:
        marker = syntax.marker if syntax and tools else None
        answers.append(_constrained_text(grammar, sampling, frame, marker))
    if tools:
        if syntax is None:
            raise refuse(
                "tool_choice" if is_forced else "tools",
                "This chat template does not write a call's arguments as JSON or in tags, so a "
                "call cannot be constrained. Use tools with tool_choice auto, and without strict "
                "or a constraint on the text.",
            )
        if answers and sampling.json_schema is not None and syntax.first.startswith("{"):
            raise refuse(
                "json_schema",
                "This chat template writes a tool call as bare JSON, which cannot be told from a "
                "JSON answer. Leave out either the tools or the schema.",
            )
        calls = _calls(grammar, sampling, tools, syntax)
        if is_forced or has_text_constraint:
            answers.append(f"{_literal(syntax.first)} {calls}")
        else:  # Any text, in which the first marker begins the calls.
            marker = syntax.marker
            before = grammar.lazy(f"({_outside_reasoning(frame, 'ANY')}) {_literal(marker)}")
            rest = _literal(syntax.first.partition(marker)[2])
            answers += [
                grammar.terminal(_outside_reasoning(frame, "ANY")),
                f"{before} {rest} {calls}",
            ]
    answer = grammar.rule(*answers)
    until_closed = f"ANY {_literal(frame.reasoning_tags.closing)}"
    after_reasoning = rf"/\n{{1,2}}/? {answer}"
    if frame.reasoning == "open":
        return grammar.text(f"{grammar.lazy(until_closed)} {after_reasoning}")
    if frame.reasoning == "optional":
        opening = _literal(frame.reasoning_spacing + frame.reasoning_tags.opening)
        reasoning = grammar.lazy(f"{opening} {until_closed}")
        answer = grammar.rule(answer, f"{reasoning} {after_reasoning}")
    spacing = '" "?' if frame.drops_space and not frame.spacing else _literal(frame.spacing)
    return grammar.text(f"{spacing} {answer}")


def build_call_check(sampling: SamplingParams, tools: Sequence[Any]) -> str:
    """Return the grammar of a valid call, written as its name and its arguments in JSON."""
    grammar, calls = _Grammar("tools"), []
    for tool in tools:
        arguments = grammar.json(_enforced_parameters(sampling, tool) | {"type": "object"})
        calls.append(f"{_literal(tool['function']['name'])} {arguments}")
    return grammar.text(grammar.rule(*calls))


def _enforced_parameters(sampling: SamplingParams, tool: dict[str, Any]) -> Any:
    if sampling.tool_choice == "auto" and not is_strict(tool):
        return {}
    return tool["function"].get("parameters") or _NO_ARGUMENTS


class _Grammar:
    """The definitions of a grammar. Each method adds one, and returns its name.

    A terminal is matched as one regular expression, greedily and without backtracking. A rule is a
    sequence of them.
    """

    def __init__(self, key: str) -> None:
        """`key` is the parameter that is named if the grammar gets too large."""
        self._key, self._size = key, 0
        # Forced text is sampled like any other. Computing it ahead has no limit on its cost.
        self._lines = ['%llguidance {"no_forcing": true}', "ANY: /(?s:.*)/"]

    def rule(self, *alternatives: str) -> str:
        return self._add(
            f"rule_{len(self._lines)}", " | ".join(a.strip() or '""' for a in alternatives)
        )

    def terminal(self, expression: str) -> str:
        return self._add(f"TERMINAL_{len(self._lines)}", expression)

    def lazy(self, expression: str) -> str:
        """Add a terminal that ends as early as it can."""
        name = f"lazy_{len(self._lines)}"
        self._add(f"{name}[lazy]", expression)
        return name

    def json(self, schema: dict[str, Any]) -> str:
        # This replaces the schema's own options, which could switch keywords off.
        options = {"x-guidance": {"whitespace_pattern": _JSON_WHITESPACE}}
        try:
            schema = enforceable(schema) | options
        except ValueError as error:
            raise refuse(self._key, str(error)) from None
        return self.rule(f"%json {json.dumps(schema, ensure_ascii=False)}")

    def text(self, start: str) -> str:
        return "\n".join([*self._lines, f"start: {start}"])

    def _add(self, name: str, definition: str) -> str:
        self._size += len(definition)
        if self._size > 2 * MAX_CONSTRAINT_CHARS:  # Quoting makes a text longer.
            raise refuse(self._key, TOO_LARGE)
        self._lines.append(f"{name}: {definition}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def _outside_reasoning(frame: AnswerFrame, expression: str) -> str:
    """Keep an expression from matching what would be read as reasoning."""
    if frame.reasoning != "optional":
        return expression
    return f"({expression}) & ~(/\\s*/ {_literal(frame.reasoning_tags.opening)} ANY)"


def _constrained_text(
    grammar: _Grammar, sampling: SamplingParams, frame: AnswerFrame, call_marker: str | None
) -> str:
    opening, closing = _literal(frame.opening), _literal(frame.closing)
    if sampling.json_schema is not None:
        return f"{opening} {grammar.json(sampling.json_schema)} {closing}"
    if sampling.choices:
        text = grammar.terminal(" | ".join(map(_literal, sampling.choices)))
    else:
        regex = sampling.regex or "(?:)"
        if (len(regex) - len(regex.rstrip("\\"))) % 2:  # `regex_to_lark` would drop it.
            raise refuse("regex", "It ends in a backslash. Remove that, or double it.")
        text = grammar.terminal(f"/{regex_to_lark(regex, 'd')}/")
    if call_marker:  # Such a text would be read as a call, whatever its arguments.
        text = grammar.terminal(f"{text} & ~(ANY {_literal(call_marker)} ANY)")
    # As one terminal, or a greedy expression would swallow the start of the closing tag.
    return grammar.terminal(_outside_reasoning(frame, f"{opening} {text} {closing}"))


def _calls(
    grammar: _Grammar, sampling: SamplingParams, tools: Sequence[Any], syntax: CallSyntax
) -> str:
    """Return the calls, from the first one's name on."""
    alternatives = []
    for tool in tools:
        name = tool["function"].get("name")
        if not (isinstance(name, str) and re.fullmatch(NAME_PATTERN, name)):
            raise refuse("tools", f"{excerpt(name)}: Name it with letters, digits and _ . : / -")
        schema = _enforced_parameters(sampling, tool)
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise refuse("tools", f"{name}: Give its parameters as a schema of the type object.")
        if syntax.tags:
            arguments = _TaggedArgumentRules(grammar, name, schema, syntax.tags).rule(syntax.end)
            alternatives.append(f"{_literal(name)} {arguments}")
        else:
            arguments = grammar.json(schema | {"type": "object"})
            alternatives.append(
                f"{_literal(name + syntax.middle)} {arguments} {_literal(syntax.end)}"
            )
    call = grammar.rule(*alternatives)
    takes_several = sampling.parallel_tool_calls and not isinstance(sampling.tool_choice, dict)
    more = f"({_literal(syntax.between)} {call})*" if takes_several and syntax.between else ""
    last = grammar.rule(_literal(syntax.last), _literal(syntax.last.rstrip()))
    return f"{call} {more} {last}"


class _TaggedArgumentRules:
    """The arguments of one tool, for a template that writes a tag for each, and text unquoted."""

    def __init__(self, grammar: _Grammar, name: str, schema: Any, tags: TagSyntax) -> None:
        self._grammar, self._name, self._schema, self._tags = grammar, name, schema, tags
        self._definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}

    def rule(self, end: str) -> str:
        """Return the rule for the arguments in the schema's order. `end` follows the last."""
        try:
            return self._arguments(end)
        except (KeyError, TypeError, AttributeError):
            raise refuse("tools", f"{self._name}: Its parameters are no valid schema.") from None

    def _arguments(self, end: str) -> str:
        grammar, schema, tags = self._grammar, self._schema, self._tags
        self._check_keywords(schema, "type", "properties", "required", "additionalProperties")
        required = schema.get("required", [])
        others = schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {key: others for key in required if key not in properties}
        # Built from the last argument backwards. Both are rules for the arguments that remain:
        # `first` where none has been written yet, and `later` where one has.
        first, later = _literal(tags.end_without_arguments), _literal(end)
        if not properties and others is not False:
            pair = f"/[\\w.-]+/ {_literal(tags.after_key)} {self._value(others)}"
            pairs = f"{_literal(tags.first)} {pair} ({_literal(tags.between)} {pair})* {later}"
            return grammar.rule(first, pairs)
        for key, value in reversed(properties.items()):
            rest = f"{self._value(value)} {later}"
            with_argument = (
                f"{_literal(s + key + tags.after_key)} {rest}" for s in (tags.first, tags.between)
            )
            first, later = (
                grammar.rule(written) if key in required else grammar.rule(written, skipped)
                for written, skipped in zip(with_argument, (first, later))
            )
        return first

    def _value(self, schema: Any) -> str:
        """Return the rule for a value and its closing tag."""
        closing, forms = _literal(self._tags.after_value), []
        for option in self._alternatives({} if schema is True else schema):
            if "enum" in option or "const" in option:
                self._check_keywords(option, "type", "enum", "const")
                values = [option["const"]] if "const" in option else option["enum"]
                texts = (
                    v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values
                )
                forms += [_literal(text + self._tags.after_value) for text in texts]
            elif option.get("type", "string") == "string":
                self._check_keywords(option, "type", "minLength", "maxLength")
                length = f"{option.get('minLength', 0):d},{option.get('maxLength', '')}"
                if not re.fullmatch(r"\d+,\d*", length):
                    raise TypeError
                tag = _literal(self._tags.after_value.strip())
                text = f"(/(?s:.{{{length}}})/ & ~(ANY {tag} ANY))"
                forms.append(self._grammar.terminal(f"{text} {closing}"))
            else:
                forms.append(f"{self._grammar.json(option | self._definitions)} {closing}")
        return self._grammar.rule(*forms)

    def _alternatives(self, schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Split a schema into those of one type each, since text is written unlike the others."""
        options = [schema]
        for option in options:  # The list grows meanwhile.
            if len(options) > _MAX_ALTERNATIVES:
                raise refuse("tools", f"{self._name}: An argument has too many alternatives.")
            if "$ref" in option:
                self._check_keywords(option, "$ref")
                options.append(reduce(getitem, option["$ref"].split("/")[1:], self._schema))
            elif "anyOf" in option:
                self._check_keywords(option, "anyOf")
                options += option["anyOf"]
            elif isinstance(option.get("type"), list) and "enum" not in option:
                options += [option | {"type": kind} for kind in option["type"]]
            elif "properties" in option:
                yield {"type": "object"} | option
            else:
                yield option

    def _check_keywords(self, schema: dict[str, Any], *known: str) -> None:
        if unknown := sorted(schema.keys() - _ANNOTATIONS - {*known}):
            raise refuse(
                "tools",
                f"{self._name}: {some_of(map(excerpt, unknown))} cannot be enforced there, since "
                "this chat template writes arguments in tags. Remove that from the schema.",
            )
