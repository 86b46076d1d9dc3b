"""Whatever tokens a constraint allows, the answer that they spell is valid, or says `length`."""

import calendar
import itertools
import json
import random
import re
import uuid

import jsonschema
import numpy as np
import pytest
from peer import cases, template_cases
from support import tiny
from support.pupil import CALL, KNOWN, TOOL
from support.rows import chained_schema
from support.running import ROOT

from erniekit import ConfigError, Engine
from erniekit.config import DataArguments
from erniekit.data.formats.parsers import parse_conversation, parse_prompt
from erniekit.data.processor import Processor
from erniekit.data.samples.builder import SampleBuilder
from erniekit.data.samples.prompts import build_prompt, build_scored_answer
from erniekit.data.tokenization.vocabulary import as_list
from erniekit.inference import constraints
from erniekit.inference.constraints import ConstraintCompiler
from erniekit.inference.request import GenerationRequest
from erniekit.inference.sampler import TokenLogprob
from erniekit.inference.sampling_params import SamplingParams

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "名": {"anyOf": [{"enum": ["cat", "猫"]}, {"type": "null"}]},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["age", "pets"],
    "additionalProperties": False,
    "$defs": {
        "pet": {
            "type": "object",
            "properties": {
                "tag": {"type": "string", "pattern": "^[A-Z]\\d$"},
                "old": {"type": "boolean"},
            },
            "required": ["tag"],
            "additionalProperties": False,
        }
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "get.it", "description": "", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "get", "description": "", "parameters": {}}},
]
REGEX = r"^(\d{2,3}/[a-c猫]+|no)$"
STOCK = sorted((ROOT / ".venv/templates/trl/chat_templates").glob("*.jinja"))
#: One of each way to write calls comes first.
TEMPLATES = list(
    dict.fromkeys(
        [
            *("qwen3", "glm4moe", "qwen3_5_think", "llama3_1", "deepseekv3", "mistral_large_4"),
            *(file.stem for file in STOCK if "_training" not in file.stem),
        ]
    )
)


@pytest.fixture
def without_trials(monkeypatch):
    """Each takes a tenth of a second."""
    monkeypatch.setattr(constraints, "find_problem", lambda grammar: None)


class Walker:
    """Answers with tokens that are drawn evenly from those that the constraint allows."""

    def __init__(self, folder, **settings):
        self.processor = Processor(folder, DataArguments(**settings))
        self.parser = self.processor.reply_parser
        self.compiler = ConstraintCompiler(self.processor, self.parser, trained_to_reason=False)
        self.draw = random.Random(0)

    def request(self, tools=(), **sampling):
        prompt = as_list(build_prompt(parse_prompt({"prompt": "q"}), self.processor).token_ids)
        params = SamplingParams(**{"temperature": 1, "max_new_tokens": 9000, **sampling})
        constraint = self.compiler.compile(params, prompt, tools)
        return GenerationRequest(prompt, params, self.parser, tools=tools, constraint=constraint)

    def answer(self, tools=(), **sampling):
        request = self.request(tools, **sampling)
        tags = self.parser.reasoning_tags
        closing = as_list(self.processor.encoder.encode(tags.closing))
        while not request.finish_reason:
            allowed = allowed_ids(request)
            text = request.detokenizer.text
            is_reasoning = request.detokenizer.starts_in_reasoning or tags.opening in text[:40]
            wants_to_close = is_reasoning and tags.closing not in text and closing[0] in allowed
            is_closing = wants_to_close and self.draw.random() < 0.3
            for token in closing if is_closing else [self.draw.choice(allowed)]:
                request.append(TokenLogprob(token))
        assert request.finish_reason == "stop", request.detokenizer.text
        return request.reply()

    def accepts(self, tokens, tools=(), **sampling):
        request = self.request(tools, **sampling)
        for token in tokens:
            if token not in allowed_ids(request):
                return False
            request.append(TokenLogprob(token))
        return True

    def trained(self, tools=(), **message):
        messages = [
            {"role": "user", "content": "q"},
            {"role": "assistant", "content": "", **message},
        ]
        row = {"messages": messages, "tools": tools * self.processor.renderer.traits.shows_tools}
        builder = SampleBuilder(self.processor, DataArguments(max_seq_len=20_000))
        [[branch]] = builder.make(parse_conversation(row)).pieces
        [(start, end, stop)] = branch.spans
        return [*as_list(branch.ids)[start:end], stop]


def allowed_ids(request):
    [row] = request.sampling_rows(1)
    return np.flatnonzero(np.unpackbits(row.allowed, bitorder="little")).tolist()


def real_template(folder, name, monkeypatch):
    monkeypatch.setitem(
        cases.REAL_TEMPLATES, name, cases.REAL_TEMPLATES.get(name, ("<|endoftext|>",))
    )
    return cases.write_real_template(folder, name)


def check_texts(walker, count):
    for _ in range(count):
        jsonschema.validate(json.loads(walker.answer(json_schema=SCHEMA).text), SCHEMA)
        assert re.fullmatch(REGEX, walker.answer(regex=REGEX).text)
        assert walker.answer(choices=["the cat", "the", "猫"]).text in ("the cat", "the", "猫")
    text = json.dumps({"age": 7, "名": "猫", "pets": [{"tag": "A1"}]}, ensure_ascii=False, indent=2)
    assert walker.accepts(walker.trained(content=text), json_schema=SCHEMA)
    assert not walker.accepts(walker.trained(content=text.replace("7", "700")), json_schema=SCHEMA)


def thinking(folder):
    tags = ["<think>", "</think>", "<response>", "</response>", "<tool_call>", "</tool_call>"]
    return tiny.write_tokenizer(folder, tiny.THINKING, tags)


@pytest.mark.usefixtures("without_trials")
@pytest.mark.parametrize(
    "write",
    [
        tiny.write_tokenizer,
        thinking,
        lambda folder: tiny.write_tokenizer(folder, tiny.CHATML.replace("<|im_end|>", "[END]")),
        lambda folder: tiny.write_pieces(folder, add_dummy_prefix=False),
        lambda folder: tiny.write_pieces(folder, add_dummy_prefix=True),
    ],
    ids=["bytes", "thinking", "spelled end", "pieces", "pieces with a leading space"],
)
def test_texts_are_valid_and_choices_get_trainings_tokens(tmp_path, write):
    walker = Walker(write(tmp_path))
    check_texts(walker, 15)
    if write is not thinking:
        request = walker.request(choices=["the cat", "dog"])
        _, trained = build_scored_answer(parse_prompt({"prompt": "q"}), "the cat", walker.processor)
        assert request._constraint.choice_tokens(int(request.ids[-1]), None)[0] == trained


@pytest.mark.usefixtures("without_trials")
@pytest.mark.quick_cases(7)
@pytest.mark.parametrize("name", ["thinking", *TEMPLATES])
def test_calls_are_valid_and_trained_calls_are_allowed(tmp_path, name, monkeypatch):
    folder = (
        thinking(tmp_path) if name == "thinking" else real_template(tmp_path, name, monkeypatch)
    )
    walker = Walker(folder)
    if not (walker.parser.reads_calls and walker.processor.renderer.traits.call_style):
        assert name not in TEMPLATES[:6]
        return  # Tools are refused with this template.
    check_texts(walker, 1)
    if not walker.parser.call_syntax:
        assert "gemma" in name or "olmo3" in name
        with pytest.raises(ConfigError, match="tool_choice: .* a call cannot be constrained"):
            walker.request(TOOLS, tool_choice="required")
        return
    schemas = {"get.it": SCHEMA, "get": {"maxProperties": 0}}
    for _ in range(6):
        calls = walker.answer(TOOLS, tool_choice="required").tool_calls
        [named] = walker.answer(TOOLS, tool_choice="get.it").tool_calls
        assert calls and named["name"] == "get.it"
        for call in (*calls, named):
            jsonschema.validate(call["arguments"], schemas[call["name"]])
    arguments = {"name": "7", "age": 7, "名": "cat", "pets": [{"tag": "A1"}]}
    calls = [{"name": "get.it", "arguments": arguments}, {"name": "get", "arguments": {}}]
    calls = [call | {"id": f"probe000{number}"} for number, call in enumerate(calls)]
    several = calls if walker.parser.call_syntax.between else calls[:1]
    for trained in (calls[:1], several):
        tokens = walker.trained(TOOLS, tool_calls=trained)
        # R1's template ends two calls with a special token that it does not write after one.
        tokens[:-1] = [token for token in tokens[:-1] if token not in walker.parser.hidden_ids]
        assert walker.accepts(tokens, TOOLS, tool_choice="required")
        assert walker.accepts(tokens, TOOLS, tool_choice="required", parallel_tool_calls=False) == (
            len(trained) == 1
        )


@pytest.mark.usefixtures("without_trials")
@pytest.mark.parametrize("name", ["gptoss", "gemma4_v5", "mistral_medium_3_5", "phi4_mini"])
def test_a_constraint_starts_after_reasoning_in_a_templates_own_tags(tmp_path, name):
    walker = Walker(template_cases.write_tokenizer(tmp_path, name))
    thought = {} if name == "phi4_mini" else {"reasoning_content": "Any {text}."}
    for content, is_allowed in (("12", True), ("1x", False)):
        assert (
            walker.accepts(walker.trained(content=content, **thought), regex=r"\d+") == is_allowed
        )
    assert walker.answer(choices=["cat", "dog"]).text in ("cat", "dog")
    trained = walker.trained(content="dog")
    assert walker.request(choices=["dog"])._constraint.choice_tokens(0, None) == [trained]

    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    if name == "gemma4_v5":
        with pytest.raises(ConfigError, match="tools: .* a call cannot be constrained"):
            walker.request(strict)
        return
    assert walker.accepts(walker.trained(strict, content="Any text.", **thought), strict)
    for age, choice in itertools.product((1, -1), ("auto", "required")):
        call = {"name": "get.it", "arguments": {"age": age, "pets": []}}
        tokens = walker.trained(strict, tool_calls=[call], **thought)
        assert walker.accepts(tokens, strict, tool_choice=choice) == (age > 0)


@pytest.mark.usefixtures("without_trials")
@pytest.mark.parametrize("name", ["qwen3", "glm4moe"])
def test_a_strict_tool_is_enforced_only_once_it_is_called(tmp_path, name, monkeypatch):
    walker = Walker(real_template(tmp_path, name, monkeypatch))
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}, TOOL]

    def accepts(name, arguments, **message):
        calls = [{"name": name, "arguments": arguments}] if name else []
        return walker.accepts(walker.trained(tools, tool_calls=calls, **message), tools)

    assert accepts(None, {}, content="Any <b> text.", reasoning_content="No <tool_call> here.")
    assert accepts("get.it", {"age": 1, "pets": []}, content="Wait.")
    assert accepts("find", {"any": "thing", "more": 1})
    assert not accepts("get.it", {"age": -1, "pets": []}) and not accepts("other", {})


@pytest.mark.usefixtures("without_trials")
def test_white_space_is_bounded_and_only_a_model_that_reasons_may_do_so(model, tokenizer):
    walker = Walker(model)

    def accepts(text, **schema):
        return walker.accepts(tokenizer.encode(text).ids, json_schema=schema)

    assert accepts('{\n    "a": [1, null]\n}') and accepts('"text"')
    loose = {"type": "object", "x-guidance": {"whitespace_pattern": " *"}}
    for text in ("{  ", "{\n\n", "{\n" + " " * 33, " {", "{} ", "<think>"):
        assert not accepts(text, **loose), text


def test_a_models_answers_follow_their_constraint(pupil, tokenizer):
    engine = Engine(pupil, device="cpu")
    schema = {
        "type": "object",
        "properties": {"pet": {"enum": ["dog", "cow"]}},
        "required": ["pet"],
    }
    [free], [held] = (
        engine.generate(["form?"], json_schema=s)
        for s in ({}, schema | {"additionalProperties": False})
    )
    assert free.text == KNOWN["form?"] and json.loads(held.text)["pet"] in ("dog", "cow")
    for cutting in ({"max_new_tokens": 5}, {"stop": "age"}):
        assert engine.generate(["form?"], json_schema={}, **cutting)[0].finish_reason == "length"
    [reasoned] = engine.generate(["why?"], regex="[0-9]{3}")
    assert reasoned.reasoning == "hm so" and re.fullmatch("[0-9]{3}", reasoned.text)
    closed = {
        "properties": {"what": {"const": "cat"}},
        "required": ["what"],
        "additionalProperties": False,
    }
    asking = {"prompt": "red?", "tools": [{"name": "find", "parameters": closed}]}
    without_thinking = {tokenizer.token_to_id("h"): -100}
    [calling] = engine.generate([asking], tool_choice="find", logit_bias=without_thinking)
    assert calling.tool_calls == [CALL]


def finish_reason(walker, text, tools=(), **sampling):
    """Of an answer with this text, or None if the constraint does not allow that."""
    request = walker.request(tools, **sampling)
    for token in [*as_list(walker.processor.encoder.encode(text)), walker.parser.trained_stop_id]:
        if request.finish_reason or token not in allowed_ids(request):
            break
        request.append(TokenLogprob(token))
    return request.finish_reason


@pytest.mark.usefixtures("without_trials")
def test_a_call_that_is_not_read_back_as_valid_does_not_end_in_stop(tmp_path, monkeypatch):
    def reason(walker, text, schema, **sampling):
        function = {"name": "f", "parameters": {"properties": {"a": schema}}, "strict": True}
        return finish_reason(walker, text, [{"type": "function", "function": function}], **sampling)

    qwen, glm = (Walker(real_template(tmp_path / n, n, monkeypatch)) for n in ("qwen3", "glm4moe"))
    call = '<tool_call>\n{"name": "f", "arguments": {%s}}\n</tool_call>'
    for arguments, expected in (
        ('"a": 1', "stop"),
        ('"y": 1, "y": 2', "length"),
        ('"a": 1e999', "length"),
    ):
        assert reason(qwen, call % arguments, {}, tool_choice="required") == expected
    assert reason(qwen, call % '"a": 1', {"type": "string"}, regex="(?s).+") is None
    assert reason(qwen, "Some text.", {}, stop="text") == "stop"
    assert reason(qwen, call % '"a": 1', {}, stop="argu") == "length"

    call = "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>%s</arg_value>\n</tool_call>"
    either = {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]}
    for value, expected in (("12", "stop"), ("cat", "stop"), ("5", "length")):
        assert reason(glm, call % value, either, tool_choice="required") == expected


@pytest.mark.usefixtures("without_trials")
def test_an_answer_that_reaches_a_limit_of_the_grammar_ends_in_length(model):
    many = {"type": "object", "properties": {str(n): {} for n in range(1500)}}
    request = Walker(model).request(json_schema=many)
    while not request.finish_reason:
        request.append(TokenLogprob(allowed_ids(request)[-1]))
    assert request.finish_reason == "length" and len(request.token_ids) < 5


@pytest.mark.usefixtures("without_trials")
def test_dates_are_those_of_the_calendar_and_pydantics_formats_are_taken(model):
    walker = Walker(model)

    def accepts(value, **schema):
        return finish_reason(walker, json.dumps(value), json_schema=schema) == "stop"

    for year, (month, day) in itertools.product(
        (0, 4, 1900, 2000, 2023, 2024), ((2, 28), (2, 29), (2, 30), (4, 30), (4, 31), (12, 31))
    ):
        is_real = year > 0 and day <= calendar.monthrange(year, month)[1]
        assert accepts(f"{year:04}-{month:02}-{day}", type="string", format="date") == is_real
    for version in (1, 4):
        text = str(uuid.UUID(int=7, version=version))
        assert accepts(text, type="string", format="uuid4") == (version == 4)
    assert accepts("any", type="string", format="password")
    assert accepts(-5, type="integer", minimum=-(2**63), maximum=2**63 - 1)


@pytest.mark.parametrize("typed", ["no,1", "[no,1]", '[ "no", "1" ]', "['no', 1]", " no , 1 "])
def test_choices_are_read_however_the_list_is_typed(typed):
    assert SamplingParams.from_options({"choices": typed}).choices == ("no", "1")
    assert SamplingParams.from_options({"choices": json.dumps(["😀"])}).choices == ("😀",)
    with pytest.raises(ConfigError, match="no list of texts"):
        SamplingParams.from_options({"choices": f"[[{typed}]]"})


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("sampling", "words"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema: .*uniqueItems"),
        ({"json_schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json_schema": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"$ref": "#"}}, "No text matches it"),
        ({"json_schema": chained_schema(2500)}, "too deeply nested"),
        ({"json_schema": nested(70)}, "limit of 64 levels"),
        ({"json_schema": {"enum": list(range(30_000))}}, "limit of 100,000 characters"),
        ({"json_schema": {"items": {"uniqueItems": True}}}, "at '#/items'"),
        ({"json_schema": {"type": "object", "propertis": {}}}, "Did you mean 'properties'"),
        ({"json_schema": {"properties": {str(n): {} for n in range(1500)}}}, "cannot be enforced"),
        ({"regex": "(?=a)b"}, "regex: .*look-around"),
        ({"regex": "a\\"}, "regex: It ends in a backslash"),
        ({"regex": "a?" * 30_000}, "too complex"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(model, sampling, words):
    with pytest.raises(ConfigError, match=words):
        Walker(model).request(**sampling)


def test_a_tools_schema_that_cannot_be_enforced_is_refused_by_name(tmp_path, monkeypatch):
    dated = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}}
    tools = [{"type": "function", "function": {"name": "book", "parameters": dated}}]
    with pytest.raises(ConfigError, match="tools: book: 'format' cannot be enforced"):
        Walker(real_template(tmp_path, "glm4moe", monkeypatch)).request(tools, tool_choice="book")
    walker = Walker(real_template(tmp_path, "llama3_1", monkeypatch))
    with pytest.raises(ConfigError, match="bare JSON"):
        walker.request(tools, json_schema={})
    with pytest.raises(ConfigError, match="Did you mean 'book'"):
        walker.request(tools, tool_choice="books")
    dated["minProperties"], tools[0]["function"]["strict"] = "many", True
    with pytest.raises(ConfigError, match="tools: It cannot be enforced"):
        walker.request(tools, regex="a")
