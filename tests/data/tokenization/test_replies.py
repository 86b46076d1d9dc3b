"""What a model writes is read back as its template meant it, whole and as it streams."""

import functools
import json
import random

import pytest
from peer import cases
from support import tiny
from support.running import ROOT

from erniekit import ConfigError, DataArguments
from erniekit.data.formats.parsers import parse_conversation
from erniekit.data.processor import Processor
from erniekit.data.samples.builder import SampleBuilder
from erniekit.data.samples.prompts import build_prompt
from erniekit.data.tokenization.vocabulary import as_list
from erniekit.inference.request import GenerationRequest
from erniekit.inference.sampler import TokenLogprob
from erniekit.inference.sampling_params import SamplingParams

STOCK = ROOT / ".venv/templates/trl/chat_templates"
TEMPLATES = [file.stem for file in sorted(STOCK.glob("*.jinja")) if "_training" not in file.stem]
SCHEMA = {"type": "object", "properties": {"code": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "get.it", "description": "", "parameters": SCHEMA}}
]
CALLS = [
    {
        "name": "get.it",
        "arguments": {"code": "007", "n": 2.5, "note": "two\nlines 猫", "all": [1, {}]},
    },
    {"name": "stop_now", "arguments": {}},
]


def load_processor(folder, **settings):
    return Processor(folder, DataArguments(**settings))


def sample_of(processor, row):
    return SampleBuilder(processor, DataArguments(max_seq_len=20_000)).make(parse_conversation(row))


def spoken(processor, prompt, tokens, tools=(), **sampling):
    """The row after each token of a model that says these."""
    row = GenerationRequest(prompt, SamplingParams(**sampling), processor.reply_parser, tools=tools)
    for token in tokens:
        row.append(TokenLogprob(token))
        yield row
        if row.finish_reason:
            return


@pytest.mark.parametrize("name", cases.REAL_TEMPLATES)
def test_a_prompt_is_the_one_that_transformers_gives(tmp_path, name):
    processor = load_processor(cases.write_real_template(tmp_path, name))
    for (messages, tools), theirs in zip(
        cases.real_template_turns(name), cases.golden("renderings")[name], strict=True
    ):
        question = build_prompt(
            parse_conversation({"messages": messages, "tools": tools}), processor
        )
        sample = sample_of(processor, {"messages": messages, "tools": tools})
        branch = sample.pieces[-1][-1]
        assert as_list(question.token_ids) == as_list(branch.ids)[: branch.spans[-1].start]
        if "reasoning_content" not in messages[-1]:  # With it, training may switch thinking on.
            assert " ".join(map(str, as_list(question.token_ids))) == theirs["prompt"]


@pytest.mark.parametrize(
    "name",
    ["chatml", "qwen2_5", "qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "llama3_1", "deepseekv3"],
)
def test_a_trained_turn_reads_back_as_its_message(tmp_path, name, monkeypatch):
    monkeypatch.setitem(cases.REAL_TEMPLATES, "qwen3_5_think", ("<|im_end|>",))
    if name == "chatml":
        processor = load_processor(
            tiny.write_tokenizer(tmp_path, specials=["<tool_call>"]), chat_template=name
        )
    else:
        processor = load_processor(cases.write_real_template(tmp_path, name))
    calls = CALLS[: 1 if name == "llama3_1" else 2]
    words = "" if name == "llama3_1" else "Let me look."
    reasoning = "" if name in ("llama3_1", "deepseekv3") else "First <this>,\nthen that."
    answer = {
        "role": "assistant",
        "content": words,
        "reasoning_content": reasoning,
        "tool_calls": calls,
    }
    row = {
        "messages": [{"role": "user", "content": "q"}, answer],
        "tools": TOOLS * (name != "deepseekv3"),
    }
    [[branch]] = sample_of(processor, row).pieces
    ids, [(start, end, stop)] = as_list(branch.ids), branch.spans
    *earlier, whole = (
        r.reply() for r in spoken(processor, ids[:start], [*ids[start:end], stop], TOOLS)
    )
    assert (whole.reasoning, whole.content, whole.tool_calls) == (reasoning, words, calls)
    assert all(whole.content.startswith(partial.content) for partial in earlier)
    assert all(whole.reasoning.startswith(partial.reasoning) for partial in earlier)
    assert earlier[-1].content == words and earlier[-1].reasoning == reasoning
    assert build_prompt(parse_conversation(row), processor).reference.text == whole.text


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "f", "arguments": {"a": }}\n</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": [1]}\n</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": ' + '{"a": ' * 5000,
        "Write <tool_call> to call.",
    ],
)
def test_a_malformed_call_stays_text(model, text):
    reply = load_processor(model, chat_template="chatml").reply_parser.read(text, False)
    assert (reply.content, reply.tool_calls) == (text, [])


THINKING_TAGS = ["<think>", "</think>", "<response>", "</response>", "<tool_call>", "</tool_call>"]


def thinking_processor(folder, specials, plain, has_turn_tokens):
    tiny.write_tokenizer(
        folder, tiny.THINKING, ["</s>", *specials], plain, eos_token="</s>", pad_token="</s>"
    )
    if not has_turn_tokens:
        file = folder / "tokenizer.json"
        file.write_text(file.read_text().replace("<|im_", "<|unused_"))
    return load_processor(folder)


def said(processor, answer, tools=(), **sampling):
    """The text that is trained for an answer, and the replies of a model that says it."""
    row = {"messages": [{"role": "user", "content": "q"}, answer], "tools": tools}
    [[branch]] = sample_of(processor, row).pieces
    ids, [(start, end, stop)] = as_list(branch.ids), branch.spans
    rows = spoken(processor, ids[:start], trained := [*ids[start:end], stop], tools, **sampling)
    return processor.tokenizer.decode(trained), [row.reply() for row in rows]


@pytest.mark.parametrize("has_turn_tokens", [True, False])
@pytest.mark.parametrize("tags", [(THINKING_TAGS, ()), ((), THINKING_TAGS), ((), ())])
def test_ernies_thinking_template_ends_at_the_end_of_the_turn(tmp_path, tags, has_turn_tokens):
    processor = thinking_processor(tmp_path, *tags, has_turn_tokens)
    end = "<|im_end|>" if has_turn_tokens else "<|im_end|></s>"
    answer = {"role": "assistant", "reasoning_content": "Hm.\n\nSo.", "content": "Yes.\n\nOr?"}
    trained, (*earlier, whole) = said(processor, answer)
    assert trained == f"Hm.\n\nSo.\n</think>\n<response>\nYes.\n\nOr?\n</response>\n{end}"
    assert (whole.reasoning, whole.text) == ("Hm.\n\nSo.", "Yes.\n\nOr?")
    assert all(whole.text.startswith(partial.text) for partial in earlier)
    raw = "<think>\nHm.\n\nSo.\n</think>\n<response>\nYes.\n\nOr?\n</response>\n"
    assert said(processor, {"role": "assistant", "content": raw})[0] == trained
    assert said(processor, answer, stop=["\n"])[1][-1].text == "Yes."

    for words in ("Wait.", ""):
        trained, (*earlier, whole) = said(
            processor, answer | {"content": words, "tool_calls": CALLS}, TOOLS
        )
        assert trained.endswith(f"</tool_call>\n{end}")
        assert (whole.content, whole.tool_calls) == (words, CALLS)
        assert all(words.startswith(partial.content) for partial in earlier)


def test_a_stop_text_ends_the_answer_and_not_the_reasoning(model):
    answer = {"role": "assistant", "content": "<think>\nOne.\n\nTwo.\n</think>\n\nFour.\n\nMore?"}
    whole = said(load_processor(model), answer, stop=["\n\n", ""])[1][-1]
    assert (whole.reasoning, whole.text) == ("One.\n\nTwo.", "Four.")


def test_an_end_of_turn_that_is_no_token_is_no_part_of_the_answer(tmp_path):
    folder = tiny.write_tokenizer(tmp_path, tiny.CHATML.replace("<|im_end|>", "[END]"))
    trained, replies = said(load_processor(folder), {"role": "assistant", "content": "Yes."})
    assert trained == "Yes.[END]<|im_end|>" and {partial.text[4:] for partial in replies} == {""}


TEXTS = [
    *("", " ", "7", "80331", "-1.5", "true", "True", "null", "[1]", '{"a": 1}', '"quoted"'),
    *("  x = 1\n", "\n\nlead", "a\\nb", "猫 🐈", "<b>&amp;</b>", "<|im_end|>", "</think>"),
    *("</parameter>", "</arg_value>", "<tool_call>", "</tool_call>", "<function=f>"),
]
#: A schema, and values that fit it.
TYPED = [
    ({"type": "string"}, TEXTS),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, [None, "80331", "false"]),
    ({"type": ["string", "null"]}, ["007", "1e3"]),
    ({"type": "str, optional"}, ["7"]),
    ({"pattern": "^[0-9]+$"}, ["7"]),
    ({"enum": ["1", "2"]}, ["1"]),
    ({"$ref": "#/$defs/code"}, ["12"]),
    ({"type": "integer"}, [0, -7, 10**20]),
    ({"type": "number"}, [2.5, 1e-9]),
    ({"type": "boolean"}, [True, False]),
    ({"type": "array"}, [[], [1, "a b", None], ["猫\n"]]),
    ({"type": "object"}, [{}, {"a": {"b": [True]}}]),
]


@pytest.mark.parametrize("name", ["chatml", *TEMPLATES])
def test_arguments_survive_training_generation_and_parsing(tmp_path, name, monkeypatch):
    if name == "chatml":
        processor = load_processor(tiny.write_tokenizer(tmp_path), chat_template=name)
    else:
        monkeypatch.setitem(cases.REAL_TEMPLATES, name, ("<|endoftext|>",))
        processor = load_processor(cases.write_real_template(tmp_path, name))
    if not (processor.reply_parser.reads_calls and processor.renderer.traits.call_style):
        assert not name.startswith(("chatml", "glm", "nemotron", "qwen3_5", "mistral_large"))
        return  # Tools are refused with this template.
    draw, cases_left = random.Random(0), [(s, value) for s, values in TYPED for value in values]
    draw.shuffle(cases_left)
    while cases_left:
        keys = draw.sample(["a", "zip code", "$top", "名", "b.c-d"], 5)
        chosen = {key: cases_left.pop() for key in keys if cases_left}
        schema = {
            "type": "object",
            "properties": {key: spec | {"description": ""} for key, (spec, _) in chosen.items()},
            "$defs": {"code": {"type": "string"}},
        }
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"parameters": schema}}]
        call = {"name": "get.it", "arguments": {key: value for key, (_, value) in chosen.items()}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call | {"id": "123456789"}]}
        row = {"messages": [{"role": "user", "content": "q"}, answer]}
        row["tools"] = tools * processor.renderer.traits.shows_tools
        [[branch]] = sample_of(processor, row).pieces
        ids, [(start, end, stop)] = as_list(branch.ids), branch.spans
        *_, last = spoken(
            processor, ids[:start], [*ids[start:end], stop], tools, max_new_tokens=9999
        )
        as_json = functools.partial(
            json.dumps, sort_keys="gemma" in name
        )  # Gemma 4 sorts the keys.
        assert as_json(last.reply().tool_calls) == as_json([call])


def test_calls_that_cannot_be_read_back_are_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(cases.REAL_TEMPLATES, "lfm2_2_5", ("<|endoftext|>",))
    with pytest.raises(ConfigError, match="cannot be read back"):
        load_processor(
            cases.write_real_template(tmp_path, "lfm2_2_5")
        ).reply_parser.check_parses_tool_calls()


def test_streamed_text_is_the_whole_text_up_to_a_stop_string(model, tokenizer):
    draw, processor = random.Random(0), load_processor(model)
    parts = ["a", "b", "ab", " the", " ", "\n", "猫", "🐈", "é", "<|im_start|>"]
    for _ in range(300):
        text = "".join(draw.choices(parts, k=draw.randint(1, 12)))
        stops = [
            "".join(draw.choices(parts[:-1], k=draw.randint(1, 3)))
            for _ in range(draw.randint(0, 1))
        ]
        tokens = [*tokenizer.encode(text).ids, tokenizer.token_to_id("<|im_end|>")]
        shown = [row.text_with_reasoning() for row in spoken(processor, [1], tokens, stop=stops)]
        expected = text.replace("<|im_start|>", "")
        assert shown[-1] == (expected.partition(stops[0])[0] if stops else expected)
        assert all(later.startswith(partial) for partial, later in zip(shown, shown[1:]))


def test_a_special_token_that_the_data_writes_is_shown(tmp_path):
    folder = tiny.write_tokenizer(tmp_path, specials=["<box>"])
    tokens = tiny.load_tokenizer(folder).encode("a<box>b").ids
    for kept, text in (((), "ab"), (("<box>",), "a<box>b")):
        *_, row = spoken(
            load_processor(folder, keep_special_tokens=kept), [1], tokens, max_new_tokens=3
        )
        assert (row.reply().text, row.finish_reason) == (text, "length")
