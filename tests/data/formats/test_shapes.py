"""Well-known shapes of row give the samples of their plain equal, in every container."""

import json

import pandas
import pytest
from peer import cases
from support import shapes
from support.containers import CONTAINERS
from support.rows import chat, contents, trained_texts
from support.shapes import TOOLS, sharegpt, turn

from erniekit import DataError, DPOReader, SFTReader, Source

TALK = shapes.Talk("Be brief.", "Hi", "One moment.", "Any tents?", "Three.", "Count them.", "tent")
KINDS = [shapes.chats, shapes.agents, shapes.thinkers, shapes.preferences]
CALL = '<tool_call>\n{"name": "stock", "arguments": {"item": "tent"}}\n</tool_call>'


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return cases.write_real_template(tmp_path_factory.mktemp("qwen"), "qwen3")


@pytest.fixture
def shown(qwen):
    def shown(source, reader=SFTReader, **options):
        opened = reader(Source(source), qwen, max_seq_len=1024, **options)
        return "".join(map(opened.as_text, opened))

    return shown


@pytest.mark.quick_cases(len(CONTAINERS))
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_shape_gives_the_same_sample(shown, tmp_path, kind, container):
    reader, rows = DPOReader if kind is shapes.preferences else SFTReader, kind(TALK)
    expected = shown([next(iter(rows.values()))], reader)
    assert "Three.<|im_end|>⟧" in expected
    for number, (name, row) in enumerate(rows.items()):
        assert shown(container([row], tmp_path / str(number))[0], reader) == expected, name


def test_the_plain_equivalents_give_the_expected_samples(shown):
    assert f"One moment.\n{CALL}<|im_end|>⟧" in shown([shapes.agents(TALK)["openai"]])
    thought = "⟦<think>\nCount them.\n</think>\n\nThree.<|im_end|>⟧"
    assert shown([shapes.thinkers(TALK)["field"]]).endswith(thought)


def test_qianfans_lists_are_rows_however_long_the_first_is(model, data):
    long = "x" * 70_000
    rows = [
        [{"prompt": q, "response": "a"}, {"prompt": "r", "response": [["b"]], "weight": 0}]
        for q in (long, "q")
    ]
    plain = [chat(q, "a") for q in (long, "q")]
    assert contents(SFTReader(data(rows), model)) == contents(SFTReader(plain, model))
    ranked = [[{"prompt": "q", "response": [["good"], ["bad"]]}]] * 2
    pairs = [{"prompt": "q", "chosen": "good", "rejected": "bad"}] * 2
    assert contents(DPOReader(data(ranked), model)) == contents(DPOReader(pairs, model))
    with pytest.raises(DataError, match="stage: DPO"):
        SFTReader(data(ranked), model)


@pytest.mark.parametrize("columns", [None, {"prompt": "query", "completion": "answers"}])
def test_xlams_answers_are_calls(shown, columns):
    bare = shapes.FUNCTION | {"parameters": {"item": {"type": "str", "description": "Which."}}}
    calls = [{"name": "stock", "arguments": {"item": "tent"}}]
    row = {"query": "Any tents?", "answers": json.dumps(calls), "tools": json.dumps([bare])}
    messages = [turn("user", "Any tents?"), turn("assistant", "", tool_calls=calls)]
    assert shown([row], columns=columns) == shown([{"messages": messages, "tools": TOOLS}])


def test_hermes_has_its_tools_and_tags_once(shown):
    system = f"You may call these.\n<tools>\n{json.dumps(TOOLS)}\n</tools>"
    reply = '<tool_response>\n{"left": 3}\n</tool_response>'
    turns = ("system", system), ("human", "Tents?"), ("gpt", CALL), ("tool", f"{reply}\n{reply}")
    whole = shown([sharegpt(*turns, ("gpt", "Three."), tools=json.dumps(TOOLS))])
    assert whole.count("Counts.") == 1 and f"user\n{reply}\n{reply}<|im_end|>" in whole


def test_a_turns_messages_are_one_turn(model, tokenizer):
    call = json.dumps({"name": "stock", "arguments": {"item": "tent"}})
    said = ("gpt", "One."), ("gpt", "Two."), ("function_call", call), ("function_call", call)
    row = sharegpt(("human", "q"), *said, tools=TOOLS)
    reader = SFTReader([row], model, chat_template="chatml", train_turns="last")
    assert trained_texts(reader, tokenizer) == [f"One.\n\nTwo.\n{CALL}\n{CALL}<|im_end|>"]
    with pytest.raises(DataError, match="Mark them alike"):
        SFTReader([row | {"label": [0, 0, 1, 1]}], model, chat_template="chatml")


@pytest.mark.parametrize(
    "answer",
    [
        '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]',
        '{"role": "assistant", "content": "Hello"}',
        '["a", "b"]',
        "Close it with `</think>`.",
        "Close it with </think> and **</think>** it is.",
        'Use text.split("\\n</think>").',
        "```\nfoo\n</think>\n```",
    ],
)
def test_an_answer_that_only_looks_like_structure_stays_text(model, tokenizer, answer):
    for row in ({"prompt": "q", "completion": answer}, {"src": '["q"]', "tgt": answer}):
        assert trained_texts(SFTReader([row], model), tokenizer) == [f"{answer}<|im_end|>"]


def test_a_cell_with_pythons_spelling_of_messages_is_a_fault(model, tmp_path):
    frame = pandas.DataFrame([{"prompt": "q", "completion": [turn("assistant", "a")]}])
    frame.to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(DataError, match="'completion' has messages as Python prints them"):
        SFTReader(tmp_path / "a.csv", model)


def test_replies_are_put_in_the_order_of_their_calls(shown):
    calls = [{"id": name, "name": name, "arguments": {}} for name in "fg"]

    def row(order):
        replies = [turn("tool", f"from {name}", tool_call_id=name) for name in order]
        said = [turn("assistant", "", tool_calls=calls), *replies, turn("assistant", "a")]
        return {"messages": [turn("user", "q"), *said]}

    text = shown([row("gf")])
    assert text == shown([row("fg")]) and text.index("from f") < text.index("from g")
