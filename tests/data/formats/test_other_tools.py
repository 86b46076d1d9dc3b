"""A field that changes what its own tool would train is honoured, or makes its row a fault."""

import json

import pytest
from support.rows import chat, contents
from support.shapes import TOOLS, turn

from erniekit import DataError, DPOReader, SFTReader

QUESTION, ANSWER = turn("user", "q"), turn("assistant", "a")
CALL = turn("assistant", "", tool_calls=[{"name": "stock", "arguments": {"item": "tent"}}])


def batches(rows, model, reader=SFTReader, **options):
    return contents(reader(rows, model, chat_template="chatml", max_seq_len=800, **options))


def chat_row(*messages, **fields):
    return {"messages": list(messages), **fields}


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (chat_row(QUESTION, ANSWER | {"Mood": "calm"}), "mood"),
        (chat_row(QUESTION | {"recipient": "python"}, ANSWER), "recipient"),
        (
            chat_row(QUESTION, turn("assistant", [{"text": "a", "has_newline": True}])),
            "has_newline",
        ),
        (chat_row(QUESTION, ANSWER | {"loss_weight": 0.5}), "loss_weight"),
        (chat_row(QUESTION | {"loss_weight": 1.0}, ANSWER), "loss_weight"),
        (chat_row(QUESTION | {"train": True}, ANSWER), "train"),
        (chat_row(turn("user", [{"text": "q", "train": True}]), ANSWER), "train"),
        (chat_row(QUESTION | {"masked": False}, ANSWER), "masked"),
        (chat_row(QUESTION, ANSWER | {"eot": False}), "eot"),
        (chat_row(QUESTION, ANSWER | {"ipython": True}), "ipython"),
        (chat_row(QUESTION, ANSWER | {"train_detail": []}), "train_detail"),
        ([{"prompt": "q", "response": "a", "score": 2}], "score"),
        *(
            (chat_row(QUESTION, ANSWER, **{name: value}), name)
            for name, value in {
                "input_ids": [1, 2],
                "labels": [-100, 2],
                "completion_mask": [0, 1],
                "segments": [{"text": "a", "label": False}],
                "weight": 0.5,
                "loss_scale": 2,
                "ref_logps": -3.5,
                "add_eos": False,
                "rejected_tools": TOOLS,
            }.items()
        ),
    ],
)
def test_such_a_field_is_a_fault_until_columns_leaves_it_out(model, data, row, name):
    rows = data([row, row])
    with pytest.raises(DataError, match=f"(?i)'{name}' .* add columns={name}:"):
        batches(rows, model)
    assert batches(rows, model, columns={name: ""}) == batches([chat("q", "a")] * 2, model)


def test_values_that_change_nothing_are_read(model):
    torchtune = {"eot": True, "ipython": False}
    rows = [
        chat_row(QUESTION | torchtune | {"masked": True}, ANSWER | torchtune | {"masked": False}),
        chat_row(QUESTION | {"loss_weight": 0.0}, ANSWER | {"loss_weight": 1.0, "id": "m1"}),
        chat_row(
            QUESTION, ANSWER | {"prefix": False}, objects={"ref": []}, labels=["a"], add_eos=True
        ),
        chat_row(
            QUESTION | {"recipient": "all"}, ANSWER | {"model": "m", "stop_reason": "end_turn"}
        ),
        {"prompt": "q", "completion": "a", "weight": 72.5, "segments": 3, "prefix": "Dr"},
    ]
    assert batches(rows, model) == batches([chat("q", "a")] * len(rows), model)


def test_arguments_that_were_encoded_twice_are_read(model):
    call = {"name": "stock", "arguments": json.dumps(json.dumps({"item": "tent"}))}
    twice, once = (
        chat_row(QUESTION, call_message, tools=TOOLS)
        for call_message in (CALL | {"tool_calls": [call]}, CALL)
    )
    assert batches([twice], model) == batches([once], model)


@pytest.mark.parametrize("kind", ["video", "image", "text"])
def test_a_tools_records_are_json_whatever_their_type(model, kind):
    records = [{"type": kind, "title": "Tents", "text": "How to"}]
    listed, spelled = (
        chat_row(QUESTION, CALL, turn("tool", content), ANSWER, tools=TOOLS)
        for content in (records, json.dumps(records))
    )
    assert batches([listed], model) == batches([spelled], model)


def test_a_tools_parts_are_known_beside_their_bookkeeping(model):
    def replying(content):
        return [chat_row(QUESTION, CALL, turn("tool", content), ANSWER, tools=TOOLS)]

    for part in ({"type": "text", "id": "p1", "_meta": {"a": 1}}, {"type": "input_text"}):
        assert batches(replying([part | {"text": "3"}]), model) == batches(replying("3"), model)
    for part in (
        {"type": "image", "data": "AAAA", "name": "shot"},
        {"type": "input_image", "image_url": "a.png"},
        {"image": {"format": "png", "source": {"bytes": "AAAA"}}},
    ):
        with pytest.raises(DataError, match="Only a vision model"):
            batches(replying([part]), model)


def test_a_messages_key_can_be_left_out_without_the_rows_field(model, data):
    rows = data([chat_row(QUESTION, ANSWER | {"label": "calm"}, label=label) for label in (0, 1)])
    with pytest.raises(DataError, match=r"add columns=messages\.label:"):
        batches(rows, model)
    left_out = batches(rows, model, columns="id:,messages.label:")
    assert left_out == batches([chat("q", "a")], model)


def test_other_tools_preference_rows_are_read(model):
    worse = turn("assistant", "b")
    better = [CALL, turn("tool", "3"), ANSWER]
    expected = batches([{"prompt": "q", "chosen": better, "rejected": "b"}], model, DPOReader)
    for row in (
        {"chosen_messages": [QUESTION, *better], "rejected_messages": [QUESTION, worse]},
        chat_row(QUESTION, *better, rejected_response="b"),
    ):
        assert batches([row], model, DPOReader) == expected
    for row in (
        chat_row(QUESTION, ANSWER, rejected_response=[worse, turn("assistant", "c")]),
        {"prompt": "q", "chosen": [ANSWER, worse], "rejected": "c"},
        {"chosen": [QUESTION, ANSWER], "rejected": [QUESTION, worse, worse]},
        chat_row(QUESTION, ANSWER, rejected_messages=[QUESTION, worse, worse]),
    ):
        with pytest.raises(DataError, match="has 2 answers"):
            batches([row], model, DPOReader)


@pytest.mark.parametrize("wrap", [str, lambda text: [[text]]])
def test_a_files_only_line_is_read_as_it_is_beside_another(model, data, wrap):
    turns = [{"prompt": "q", "response": wrap("a")}, {"prompt": "r", "response": wrap("b")}]
    expected = batches([chat("q", "a", "r", "b")], model)
    assert batches(data([turns]), model) == expected
    assert batches(data([chat("q", "a", "r", "b")["messages"]]), model) == expected


def test_an_array_of_rows_on_one_line_stays_rows(model, data):
    rows = [{"prompt": f"{number}?", "response": "a"} for number in range(40)]
    assert batches(data([rows]), model) == batches(rows, model)
    assert batches(data([rows[:3]], "rows.json"), model) == batches(rows[:3], model)
