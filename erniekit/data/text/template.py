"""A chat template, rendered in Jinja's sandbox with the conventions of `transformers`."""

import json
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from erniekit.data.text.encoder import QUOTE_MARK
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.errors import ConfigError, DataError
from erniekit.files import json_digest

# Some templates print the date. A run must not depend on the day on which it starts.
FROZEN_DATE = datetime(2024, 7, 26)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(("first", "last", "index", "index0"))
_BUILT_IN = {"chatml": Path(__file__).with_name("chatml.jinja")}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, choice: str | None) -> None:
        """`choice` is a file, a built-in name, or None for the model's own template."""
        self._tokenizer = tokenizer
        self.name = choice or f"of {tokenizer.name}"
        self.sources = {"default": _read(choice)} if choice else tokenizer.chat_templates()
        if "default" not in self.sources:
            raise ConfigError(
                f"{tokenizer.name} has no chat template. Set chat_template to chatml, or to a "
                "Jinja file. For plain text, set stage: PT."
            )
        self.fingerprint = json_digest(self.sources)

    def render(self, messages: list[dict[str, Any]], tools: list[Any], *, prompt: bool) -> str:
        """Render the messages, followed by the generation prompt if `prompt` is set."""
        compiled = self._compiled
        template = compiled["tool_use" if tools and "tool_use" in compiled else "default"]
        variables = {
            **self._constants,
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": prompt,
        }
        try:
            # Template.render, less its copying of the globals, which is a third of its time.
            return "".join(template.root_render_func(template.new_context(variables, shared=True)))
        except Exception as error:  # A template is a program, and can raise anything.
            raise DataError(
                f"The chat template {self.name} refuses this row: {str(error)[:200]}. "
                "Change the row, or set chat_template to chatml or to a file."
            ) from None

    @cached_property
    def _constants(self) -> dict[str, Any]:
        return {
            **self._compiled["default"].globals,
            **self._tokenizer.named_tokens,
            "documents": None,
            "raise_exception": _raise_exception,
            "strftime_now": FROZEN_DATE.strftime,
        }

    @cached_property
    def _compiled(self) -> dict[str, jinja2.Template]:
        environment = _Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = _to_json
        try:
            compiled = {name: environment.from_string(text) for name, text in self.sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template {self.name} is not valid Jinja, line {error.lineno}: "
                f"{error.message} Mend it, or set chat_template."
            ) from None
        for template in compiled.values():
            template.globals = dict(template.globals)  # A ChainMap is slow to walk.
        return compiled


def _read(choice: str) -> str:
    path = _BUILT_IN.get(choice.lower(), Path(choice).expanduser())
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise ConfigError(
            f"chat_template: {choice[:100]!r} is no readable UTF-8 file. "
            "Name a Jinja file, or chatml for the built-in template."
        ) from None


class _Sandbox(ImmutableSandboxedEnvironment):
    """The same rules, with short cuts for the look-ups that templates spend their time on."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:  # As in `message.role`.
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """Templates written for TRL mark answers with {% generation %}. We need only its body."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return text.replace("\\ud800", QUOTE_MARK) if ensure_ascii else text


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
