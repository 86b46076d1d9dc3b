"""Constrained decoding: which tokens an answer may go on with, as `llguidance` computes it."""

import copy
import dataclasses
import json
import re
import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from erniekit.data.formats.conversation import THINK_CLOSE, THINK_OPEN
from erniekit.data.processor import Processor
from erniekit.data.tokenization.renderer import THINK_TAGS
from erniekit.data.tokenization.replies import PROMPT_TAIL_TOKENS, Reply, ReplyParser
from erniekit.data.tokenization.vocabulary import Place, as_list
from erniekit.inference.grammar import (
    AnswerFrame,
    allowed_tools,
    build_call_check,
    build_grammar,
    is_strict,
    refuse,
)
from erniekit.inference.grammar_trial import find_problem, new_matcher
from erniekit.inference.sampling_params import SamplingParams
from erniekit.inference.schemas import find_quoted
from erniekit.utils.text import excerpt

_CACHED_GRAMMARS = 32


class Constraint:
    """One answer's progress through a grammar."""

    def __init__(
        self,
        compiler: "ConstraintCompiler",
        compiled: llguidance.LLMatcher,
        sampling: SamplingParams,
        frame: AnswerFrame,
        call_marker: str | None,
        call_check: llguidance.LLMatcher | None,
    ) -> None:
        """`call_marker` is None without tools. `call_check` is for arguments in tags."""
        self._compiler, self._compiled = compiler, compiled
        self._call_marker, self._call_check = call_marker, call_check
        self._has_json_answers = sampling.json_schema is not None
        self._choices, self._frame = sampling.choices or (), frame
        self._is_only_on_calls = sampling.text_constraint is None and sampling.tool_choice == "auto"

    def restarted(self) -> "Constraint":
        """Return the same constraint for another answer."""
        fresh = copy.copy(self)
        vars(fresh).pop("_matcher", None)
        return fresh

    def allowed_tokens(self) -> NDArray[np.uint8]:
        """Return the bitmask of the tokens that may come next, the lowest bit first."""
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8)

    def accept(self, token: int) -> bool:
        """Move on by a token. False means that the grammar has reached a limit of `llguidance`."""
        # After an error it allows the stop token alone, and takes that as if all were well.
        return self._matcher.consume_token(token) and not self._matcher.is_error()

    def may_be_cut(self, reply: Reply) -> bool:
        """Whether an answer still follows the constraint, although a stop string has ended it."""
        return self._is_only_on_calls and (self._call_marker or "") not in reply.text

    def has_valid_calls(self, reply: Reply) -> bool:
        """Whether the calls of a finished answer were read back, and as valid ones.

        The grammar cannot rule out a repeated key, or a tagged text that is read as a number.
        """
        if not self._call_marker or self._call_marker not in reply.text:
            return True
        if not reply.tool_calls:  # A JSON answer may have the marker in a string.
            return self._has_json_answers and not reply.text.lstrip().startswith(self._call_marker)
        return all(map(self._is_valid_call, reply.tool_calls))

    def _is_valid_call(self, call: dict[str, Any]) -> bool:
        try:
            text = call["name"] + json.dumps(call["arguments"], ensure_ascii=False, allow_nan=False)
        except ValueError:  # A number such as 1e999.
            return False
        if not self._call_check:
            return True
        matcher = self._call_check.deep_copy()
        text = text.replace("\x7f", r"\u007f")  # `llguidance` wants it escaped.
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    def choice_tokens(self, previous_token: int, lead: str | None) -> list[list[int]]:
        """Return the tokens that training would give each choice, with the stop token.

        `lead` is the text between `previous_token` and the answer. Right after the prompt, None
        stands for what the template writes there.
        """
        if lead is None:
            lead = self._frame.spacing + self._frame.opening
        return self._compiler.encode_answers(
            previous_token, lead, self._choices, self._frame.closing
        )

    @cached_property
    def _matcher(self) -> llguidance.LLMatcher:
        """Made at the first token, so that a waiting request holds none."""
        return self._compiled.deep_copy()


class ConstraintCompiler:
    """Compiles requests' constraints for one tokenizer and chat template. Threads may share it."""

    def __init__(
        self, processor: Processor, parser: ReplyParser, *, trained_to_reason: bool
    ) -> None:
        """`trained_to_reason` is for a model whose tokenizer and template do not show that."""
        self._processor, self._parser = processor, parser
        self._trained_to_reason = trained_to_reason
        self._lock = threading.Lock()
        self._find_problem = lru_cache(_CACHED_GRAMMARS)(find_problem)
        self._compile = lru_cache(_CACHED_GRAMMARS)(self._new_matcher)
        for_bytes = partial(new_matcher, llguidance.LLTokenizer("byte"))
        self._compile_for_bytes = lru_cache(_CACHED_GRAMMARS)(for_bytes)
        self._encode_cached = lru_cache(_CACHED_GRAMMARS)(self._encode)

    @staticmethod
    def is_needed(sampling: SamplingParams, tools: Sequence[Any]) -> bool:
        is_forced = sampling.tool_choice != "auto"
        return sampling.text_constraint is not None or is_forced or any(map(is_strict, tools))

    def compile(
        self, sampling: SamplingParams, prompt: Sequence[int], tools: Sequence[Any]
    ) -> Constraint | None:
        """Return the constraint on an answer to this prompt. Raises InvalidSettings."""
        if not self.is_needed(sampling, tools):
            return None
        tools, frame = allowed_tools(sampling, tools), self._frame(prompt)
        if tools:
            self._parser.check_parses_tool_calls()
        grammar = build_grammar(sampling, tools, frame, self._parser.call_syntax)
        if problem := self._find_problem(grammar):
            raise self._explain(problem, sampling, tools)
        syntax, call_check = self._parser.call_syntax if tools else None, None
        if syntax and syntax.tags:
            check = build_call_check(sampling, tools)
            if problem := self._find_problem(check):
                raise self._explain(problem, sampling, tools)
            call_check = self._compile_for_bytes(check)
        marker = syntax.marker if syntax else None
        return Constraint(self, self._compile(grammar), sampling, frame, marker, call_check)

    def encode_answers(
        self, previous_token: int, lead: str, texts: tuple[str, ...], closing: str
    ) -> list[list[int]]:
        """Tokenize each text between `lead` and `closing`, and add the stop token."""
        follows_control = previous_token in self._control_ids
        place = Place.AFTER_CONTROL if follows_control else Place.MID_TEXT
        return self._encode_cached(place, lead, texts, closing)

    def _encode(self, place: Place, lead: str, texts: tuple[str, ...], closing: str) -> Any:
        encoder, stop = self._processor.encoder, self._parser.trained_stop_id
        encoded = (encoder.encode(lead + encoder.quote(text) + closing, place) for text in texts)
        return [[*as_list(ids), stop] for ids in encoded]

    def _frame(self, prompt: Sequence[int]) -> AnswerFrame:
        parser = self._parser
        frame = AnswerFrame("none", parser.spacing, self._drops_space, *parser.around_answer)
        frame = frame._replace(reasoning_tags=parser.reasoning_tags)
        if parser.opens_reasoning(prompt):
            return frame._replace(reasoning="open")
        if self._may_reason:
            ending = parser.tokenizer.decode([*prompt[-PROMPT_TAIL_TOKENS:]])
            traits = self._processor.renderer.traits
            if not traits.closes_reasoning(ending):
                return frame._replace(
                    reasoning="optional", reasoning_spacing=traits.reasoning_spacing
                )
        return frame

    @cached_property
    def _may_reason(self) -> bool:
        """Whether the model may open a think block. Any other would write nonsense in one."""
        template = self._processor.template
        if not (template and self._parser.has_template):
            return False
        if self._parser.reasoning_tags != THINK_TAGS:  # The template has tags of its own.
            return True
        has_tokens = THINK_OPEN in self._parser.tokenizer.added_tokens
        knows_tags = any(THINK_CLOSE in source for source in template.sources.values())
        return self._trained_to_reason or (has_tokens and knows_tags)

    @cached_property
    def _drops_space(self) -> bool:
        ids = as_list(self._processor.encoder.encode(" a", Place.MID_TEXT))
        return not self._parser.continues_prompt and self._parser.tokenizer.decode(ids) == "a"

    @cached_property
    def _control_ids(self) -> set[int]:
        return {token.id for token in self._processor.encoder.controls.values()}

    def _new_matcher(self, grammar: str) -> llguidance.LLMatcher:
        with self._lock:
            tokenizer = self._tokenizer
        return new_matcher(tokenizer, grammar)

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        wrapper = llguidance.TokenizerWrapper(_TokenTable(self._processor, self._parser))
        return llguidance.LLTokenizer(wrapper, eos_token=sorted(self._parser.stop_ids))

    def _explain(self, problem: str, sampling: SamplingParams, tools: Sequence[Any]) -> Exception:
        """Find which parameter `problem` is about, and say it without the grammar's own lines."""
        key = sampling.text_constraint or "tools"
        if key != "tools" and tools:
            alone = dataclasses.replace(sampling, tool_choice="auto")
            if not self._find_problem(build_grammar(alone, [], AnswerFrame(), None)):
                key = "tools"
        schemas = [tool["function"].get("parameters") for tool in tools]
        path = find_quoted(schemas if key == "tools" else sampling.json_schema, _cause(problem))
        place = f", at {excerpt(path)}" if path else ""
        return refuse(key, f"It cannot be enforced. {_cause(problem)}{place}. Change that.")


def _cause(problem: str) -> str:
    """Take the cause out of a message of `llguidance`."""
    if problem.startswith("NoExtension"):
        return "No text matches it"
    problem = re.split(r"\n\s*\d+ \||\n<non-verbose|\. Enable ", problem)[0]
    if "regex parse error" in problem:  # It quotes the expression, and then names the cause.
        problem = f"A regular expression is invalid: {problem.rpartition('error: ')[2]}"
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", problem)
    cause = " ".join(cause.split())[:300].rstrip(".")
    return cause[:1].upper() + cause[1:]


class _TokenTable:
    """A tokenizer as `llguidance` takes it.

    A special token that the answer's text shows, such as <tool_call>, counts as that text. So a
    grammar holds whether the model writes it as one token or as several.
    """

    bos_token_id = None

    def __init__(self, processor: Processor, parser: ReplyParser) -> None:
        self._encoder = processor.encoder
        self.eos_token_id = parser.trained_stop_id
        self.tokens = list(parser.tokenizer.token_bytes)
        self.tokens += [b""] * (max(parser.stop_ids) + 1 - len(self.tokens))
        # SentencePiece has a byte token beside a character's own piece, and only that is trained.
        pieces = {text: token for token, text in enumerate(self.tokens) if len(text) == 1}
        unused = (n for n, text in enumerate(self.tokens) if not text or pieces.get(text, n) != n)
        self.special_token_ids = sorted({*parser.hidden_ids, *parser.stop_ids, *unused})

    def __call__(self, text: str | bytes) -> list[int]:
        text = text if isinstance(text, str) else text.decode(errors="replace")
        return as_list(self._encoder.encode(text, Place.MID_TEXT))
