"""A chat template, rendered in Jinja's sandbox with the conventions of `transformers`."""

import json
import re
import threading
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension

from erniekit.data.rows.thinking import THINK_OPEN
from erniekit.data.text.encoder import QUOTE_MARK
from erniekit.data.text.sandbox import OverLimit, Sandbox
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.errors import ConfigError, DataError
from erniekit.files import json_digest

# Some templates print the date. A run must not depend on the day on which it starts.
FROZEN_DATE = datetime(2024, 7, 26)
RESERVED = frozenset(("messages", "tools", "add_generation_prompt"))
_BUILT_IN = {"chatml": Path(__file__).with_name("chatml.jinja")}


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        choice: str | None,
        variables: Iterable[tuple[str, Any]] = (),
    ) -> None:
        """`choice` is a file, a built-in name, a name among the model's, or None for its own."""
        self._tokenizer = tokenizer
        self.name = choice or f"of {tokenizer.name}"
        self.sources = (
            {"default": _read(choice, tokenizer)} if choice else tokenizer.chat_templates()
        )
        if "default" not in self.sources:
            named = "".join(f"to its {name}, " for name in self.sources)
            raise ConfigError(
                f"{tokenizer.name} has no chat template{' named default' * bool(named)}. Set "
                f"chat_template {named}to chatml, or to a Jinja file. "
                "For plain text, set stage: PT."
            )
        self.fingerprint = json_digest(self.sources)
        #: By template, for rows without variables of their own. Rendering changes a context.
        self._contexts = threading.local()
        #: `chat_template_kwargs`. A row's own win over them.
        self.variables = dict(variables)
        if reserved := RESERVED & self.variables.keys():
            raise ConfigError(f"chat_template_kwargs: {min(reserved)} is ours to set. Remove it.")

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any],
        variables: Mapping[str, Any] | None = None,
        *,
        prompt: bool,
    ) -> str:
        """Render the messages, followed by the generation prompt if `prompt` is set."""
        if self._needs_parts:
            messages = list(map(_in_parts, messages))
        text = self._render(messages, tools, variables, prompt)
        if not prompt and self.trailing_prompt and self.trailing_prompt in text:
            return text.rpartition(self.trailing_prompt)[0]
        return text

    def _render(
        self,
        messages: list[Any],
        tools: list[Any],
        variables: Mapping[str, Any] | None,
        prompt: bool,
    ) -> str:
        name = "tool_use" if tools and "tool_use" in self.sources else "default"
        template = self._compiled[name]
        context = None if variables else getattr(self._contexts, name, None)
        if context is None:
            context = template.new_context({**self._constants, **(variables or {})}, shared=True)
            if not variables:
                setattr(self._contexts, name, context)
        given: Any = context.parent
        given["messages"], given["tools"] = messages, tools or None
        given["add_generation_prompt"] = prompt
        try:
            return self._sandbox.render(template, context)
        except (OverLimit, MemoryError) as error:
            raise ConfigError(
                f"The chat template {self.name} {str(error) or 'runs out of memory'}. "
                "Mend it, or set chat_template to chatml or to another file."
            ) from None
        except Exception as error:  # A template is a program, and can raise anything.
            # A fault is stored in the index, so it does not name a path.
            raise DataError(
                f"The chat template refuses this row: {str(error)[:200].rstrip('.')}. "
                "Change the row, or set chat_template to chatml or to a file."
            ) from None

    @cached_property
    def names_read(self) -> set[str]:
        """The variables that it looks at."""
        trees = map(self._sandbox.parse, self.sources.values())
        return {name.name for tree in trees for name in tree.find_all(jinja2.nodes.Name)}

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates show content only if it is a list of parts."""

        def shows(message: dict[str, Any]) -> bool:
            try:
                return "PartsProbe" in self._render([message], [], None, False)
            except DataError:
                return False

        question = {"role": "user", "content": "PartsProbe"}
        return not shows(question) and shows(_in_parts(question))

    @cached_property
    def trailing_prompt(self) -> str:
        """How the generation prompt begins, if the template writes it after a last answer too.

        ERNIE's Thinking template does. Left there, it would be trained as the answer's end.
        """
        question, answer = (
            {"role": role, "content": f"{role}Probe"} for role in ("user", "assistant")
        )
        if self._needs_parts:
            question, answer = _in_parts(question), _in_parts(answer)
        try:
            asked, answered, followed = (
                self._render(messages, [], None, False)
                for messages in ([question], [question, answer], [question, answer, question])
            )
        except DataError:
            return ""
        ending = answered.partition("assistantProbe")[2]
        between = followed.partition("assistantProbe")[2].partition("userProbe")[0]
        # The two part where one opens the assistant's turn, and the other the user's.
        closing = re.sub(r"[<\[][^\s<>\[\]]*\Z", "", commonprefix([ending, between]))
        last_tag = re.search(r"<[^<>]*>\Z", closing)
        if last_tag and last_tag[0] in re.findall(r"\A(?:\s*<[^<>]*>)*", asked)[0]:
            closing = closing[: last_tag.start()]  # It opens every turn, as <|im_start|> does.
        prompt = ending[len(closing) :]
        is_trailing = closing.strip() and prompt.strip() and asked.endswith(prompt)
        is_trailing = is_trailing and self._render([question], [], None, True).startswith(asked)
        return prompt.partition(THINK_OPEN)[0] if is_trailing else ""

    @cached_property
    def _constants(self) -> dict[str, Any]:
        return {
            **self._compiled["default"].globals,
            **self._tokenizer.named_tokens,
            "documents": None,
            "raise_exception": _raise_exception,
            "strftime_now": FROZEN_DATE.strftime,
            **self.variables,
        }

    @cached_property
    def _sandbox(self) -> Sandbox:
        sandbox = Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        sandbox.filters["tojson"] = _to_json
        return sandbox

    @cached_property
    def _compiled(self) -> dict[str, jinja2.Template]:
        try:
            return {name: self._sandbox.limited(text) for name, text in self.sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template {self.name} is not valid Jinja, line {error.lineno}: "
                f"{error.message} Mend it, or set chat_template."
            ) from None
        except (RecursionError, SyntaxError):  # Python's own, of the code that Jinja makes.
            raise ConfigError(
                f"The chat template {self.name} nests too deeply. Mend it, or set chat_template."
            ) from None


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    is_text = isinstance(text := message.get("content"), str)
    return message | {"content": [{"type": "text", "text": text}]} if is_text else message


def _read(choice: str, tokenizer: Tokenizer) -> str:
    path = _BUILT_IN.get(choice.lower(), Path(choice).expanduser())
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        if choice in (named := tokenizer.chat_templates()):
            return named[choice]
        own = f", one of the model's ({', '.join(named)})" * (len(named) > 1)
        raise ConfigError(
            f"chat_template: {choice[:100]!r} is no readable UTF-8 file. "
            f"Name a Jinja file{own}, or chatml for the built-in template."
        ) from None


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
