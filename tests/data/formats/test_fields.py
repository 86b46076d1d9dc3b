"""A field is read, or it is a fault, or it is named. And a remedy that is printed works."""

import re
import shlex
import shutil

import pytest
from support.rows import chat, contents, trained_texts
from support.shapes import TOOLS, turn

from erniekit import ConfigError, DataError, DPOReader, SFTReader, TextReader

PAIR = {"prompt": "q", "completion": "a"}


def answering(content="a", **more):
    return {"messages": [turn("user", "q"), turn("assistant", content, **more)]}


def calling(**call):
    return answering("", tool_calls=[{"name": "stock", **call}]) | {"tools": TOOLS}


@pytest.mark.parametrize(
    "row",
    [
        *(
            PAIR | {name: no}
            for name, no in {"label": False, "KTO_tag": "FALSE", "weight": 0, "loss": False}.items()
        ),
        {"instruction": "q", "output": "a", "label": 0},
        chat("q", "a", "r", "b") | {"label": False},
        *(answering(**{name: False}) for name in ("loss", "label", "train", "trainable")),
        answering(loss_scale=0.0),
        answering(loss_weight=0.0),
        answering(masked=True),
    ],
)
def test_an_answer_that_is_marked_bad_is_not_trained(model, tokenizer, caplog, row):
    assert trained_texts(SFTReader([row, chat("q", "good")], model), tokenizer) == [
        "good<|im_end|>"
    ]
    assert "1 row dropped with nothing to train" in caplog.text


def test_labels_are_read_in_a_mapped_column_and_beside_plain_text(model, tokenizer, caplog):
    rows = [PAIR | {"Keep": "0"}, {"prompt": "q", "completion": "b", "Keep": "1"}]
    for reader in (SFTReader, TextReader):
        assert trained_texts(reader(rows, model, columns={"label": "Keep"}), tokenizer) == [
            "b<|im_end|>"
        ]
    reviews = [{"text": "xa", "label": 0}, {"text": "xb", "label": False}]
    assert trained_texts(TextReader(reviews, model), tokenizer) == ["a<|im_end|>"]
    assert "not used: label" in caplog.text


@pytest.mark.parametrize(
    ("row", "stage", "name"),
    [
        ({"question": "Who?", "Input": "A passage.", "answer": "Ann"}, "SFT", "input"),
        ({"question": "Who?", "context": "Ann", "answer": "Ann"}, "SFT", "context"),
        (chat("q", "a") | {"history": [["r", "b"]]}, "SFT", "history"),
        (PAIR | {"response": "another"}, "SFT", "response"),
        (PAIR | {"tools": "drill, level"}, "SFT", "tools"),
        (PAIR | {"label": "billing"}, "SFT", "label"),
        (PAIR | {"images": ["cat.png"]}, "SFT", "images"),
        (PAIR | {"audios": ["cat.wav"]}, "SFT", "audios"),
        ({"text": "some text", "system": "Be brief."}, "PT", "system"),
        (
            {
                "prompt": "A passage. q",
                **{s: chat("q", s)["messages"] for s in ("chosen", "rejected")},
            },
            "DPO",
            "prompt",
        ),
    ],
)
def test_a_known_field_that_is_left_over_is_a_fault_whose_remedy_works(
    cli, model, data, row, stage, name
):
    words = ["check", data([row | {"Sys": ""}]), "--tokenizer", model, f"stage={stage}"]
    printed = cli(*words, "columns=history:Sys" if name == "label" else "seed=0", exit_code=1)
    assert ":1: " in printed and f"'{name}'" in printed
    [remedy] = shlex.split(re.search("To leave the field out, add (.*)", printed)[1])
    assert "1 row: 0 faults" in cli(*words, remedy)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (PAIR | {"Prompt": "other"}, "'prompt' and 'Prompt' differ"),
        (answering(value="b"), "'value' in a message"),
        (answering(mask=True), "'mask' in a message"),
        (answering(image="cat.png"), "'image'. Only a vision model"),
        (answering([{"type": "text", "text": "a", "loss": False}]), "'loss' in a part"),
        (answering([{"inlineData": {"data": "x"}}]), "type 'inlinedata'"),
        (answering("<think>Add"), "never closes"),
        (calling(item="tent"), "'item' and no 'arguments'"),
        (calling(arguments={"a": 1}, args={"b": 2}), "'args' in a tool call"),
        (
            {"messages": [turn("system", "s", tools=TOOLS), *answering()["messages"]]},
            "'tools' in a",
        ),
        ({"nested": {"q": "a"}, "id": 1}, "reader=my_reader.py"),
    ],
)
def test_nested_fields_can_make_a_row_faulty(model, row, cause):
    with pytest.raises(DataError, match=cause):
        SFTReader([row], model, chat_template="chatml")


def test_a_repeated_key_with_another_value_is_refused(model, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "q", "completion": "a", "prompt": "r"}')
    with pytest.raises(DataError, match="a.jsonl:1: 'prompt' is there twice"):
        SFTReader(tmp_path / "a.jsonl", model)


def test_a_known_field_that_repeats_what_is_read_is_only_named(model, caplog):
    alpaca = {
        "instruction": "q",
        "input": "i",
        "output": "a",
        "text": "### Task\nq\n\n### In\ni\n\na",
    }
    rows = [
        alpaca,
        chat("q\ni", "a") | {"prompt": "q\ni"},
        chat("q\ni", "a") | {"images": [], "sort": 1},
    ]
    assert contents(SFTReader(rows, model)) == contents(SFTReader([chat("q\ni", "a")] * 3, model))
    assert "not used: text, prompt, sort." in caplog.text


def test_unused_fields_are_named_once_by_every_command(cli, config, data):
    row = calling(args={"item": "tent"}, Status="done") | {
        "Ticket ID": 7,
        "chat_template_kwargs": {"mood": 1},
    }
    row["messages"][0] |= {"name": "Ann", "ID": "m1", "content": [{"text": "q", "index": 3}]}
    words = [f"{split}_dataset_path={data([row] * 3)}" for split in ("train", "eval")]
    for verb in ("check", "prepare", "preview", "train"):
        printed = cli(
            verb, config, *words, "chat_template=chatml", "max_seq_len=600", "max_steps=1"
        )
        for name in (
            "Ticket ID",
            "name (in a message)",
            "ID (in a message)",
            "index (in a part)",
            "Status (in a tool call)",
            "mood (in chat",
        ):
            assert printed.count(name) == 1, (verb, name)


def test_messages_that_no_answer_follows_are_reported(model, caplog):
    SFTReader([chat("q", "a"), chat("q", "a", "Thanks")], model)
    assert "<rows>:2: The messages after the row's last trained answer" in caplog.text


def test_one_fault_in_many_rows_is_one_message(cli, config, data):
    rows = [chat(*["q", "a"] * (n % 3), "q", {"n": n, "x" * n: "y"}) for n in range(40)]
    rows += [{"messages": [turn(role, "q")]} for role in ("usr", "usr", "asistant")]
    for verb in ("check", "train"):
        printed = cli(verb, config, f"train_dataset_path={data(rows)}", exit_code=1)
        assert (
            printed.count("Give text") == printed.count("'usr'") == printed.count("'asistant'") == 1
        )
        assert "(40 rows like this: also lines 2, 3, 4, 5, ...)" in printed


def test_a_stored_fault_names_no_path_of_an_earlier_run(model, tmp_path):
    for name in ("first", "second"):
        with pytest.raises(DataError, match="ignores the list of tools") as fault:
            SFTReader([calling(arguments={})], shutil.copytree(model, tmp_path / name))
    assert "first" not in str(fault.value)


@pytest.mark.parametrize("name", ['a"b', "a\\b", "é"])
def test_a_function_may_have_any_name(model, name):
    row = answering("", tool_calls=[{"name": name, "arguments": {}}])
    assert len(SFTReader([row], model, chat_template="chatml")) == 1


ROWS = [{"Channel": "mail", "Message": "Hi {x}", "Reply": "a", "Sys": "s"}]


def test_a_column_may_be_a_pattern(cli, model, data, tmp_path):
    expected = contents(SFTReader([chat('{"mail"}, 2=2: Hi {x}', "a")], model))
    columns = {"prompt": '{{"{Channel}"}}, 2=2: {message}', "completion": "Reply"}
    assert contents(SFTReader(ROWS, model, columns=columns)) == expected
    (tmp_path / "a.csv").write_text("Our tickets\nChannel;Message;Reply\nmail;Hi;a\n;;b\n")
    words = [
        tmp_path / "a.csv",
        "--tokenizer",
        model,
        "columns=prompt:{Channel}, said {Message},completion:Reply",
    ]
    assert "user\nmail, said Hi<|im_end|>" in cli("preview", *words)
    assert "a.csv:4: The prompt is empty" in cli("check", *words, exit_code=1)


@pytest.mark.parametrize(
    ("columns", "error", "cause"),
    [
        ({"system": "Sytem"}, DataError, "no column 'Sytem'.*Did you mean 'Sys'"),
        ({"prompt": "{Chanel}: {Message}"}, DataError, "names 'Chanel'.*Did you mean 'Channel'"),
        ({"promt": "Message"}, ConfigError, "Did you mean 'prompt'"),
    ],
)
def test_a_mistyped_column_is_an_error(model, columns, error, cause):
    with pytest.raises(error, match=cause):
        SFTReader(ROWS, model, columns={"prompt": "Message", "completion": "Reply"} | columns)


def test_a_pattern_may_be_nested_json(model, tokenizer):
    columns = {"prompt": "Message", "completion": '{"a": {"b": "{Reply}"}}'}
    read = SFTReader(ROWS, model, columns=columns)
    assert trained_texts(read, tokenizer) == ['{"a": {"b": "a"}}<|im_end|>']


def test_a_mapped_answer_wins_over_the_rows_others(model, tokenizer, caplog):
    row = {"prompt": "q", "chosen": "good", "rejected": "bad", "answer": "other"}
    read = SFTReader([row], model, columns={"completion": "chosen"})
    assert trained_texts(read, tokenizer) == ["good<|im_end|>"]
    assert "not used: answer, rejected." in caplog.text


def test_a_mapping_without_effect_is_reported(model, caplog):
    SFTReader([PAIR], model, columns={"system": "Be brief"})
    assert "No row has a column 'Be brief'" in caplog.text


def test_a_column_that_only_one_source_has_is_no_error(model, data):
    plain = data([{"Message": "q", "Reply": "a", "id": 1}])
    columns = {"prompt": "Message", "completion": "Reply", "system": "Sys"}
    assert len(SFTReader([data(ROWS), plain], model, columns=columns)) == 1


def test_the_system_setting_fills_rows_without_a_system_prompt(model):
    rows = [chat("q", "a"), chat("r", "b", system="own"), PAIR | {"system": " "}]
    expected = [chat("q", "a", system="s"), rows[1], chat("q", "a", system="s")]
    assert contents(SFTReader(rows, model, system="s")) == contents(SFTReader(expected, model))
    blank = {"messages": [turn("system", ""), *rows[0]["messages"]], "system": "s"}
    assert contents(SFTReader([blank], model)) == contents(SFTReader(expected[:1], model))
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    assert contents(DPOReader([pair], model, system="s")) == contents(
        DPOReader([pair | {"system": "s"}], model)
    )
    with pytest.raises(ConfigError, match="system: Plain text"):
        TextReader([{"text": "t"}], model, system="s")


@pytest.mark.parametrize("more", [{}, {"tools": TOOLS}])
def test_a_second_answer_is_not_lost(model, data, more):
    rows = data([{"query": "q", "response": "one", "answer": "another", **more}])
    with pytest.raises(DataError, match="would be lost"):
        list(SFTReader(rows, model))


def test_a_blank_text_does_not_hide_a_prompt_and_completion(model, data):
    row = {"prompt": "a", "completion": "b"}
    assert contents(TextReader(data([row | {"text": ""}]), model)) == contents(
        TextReader(data([row]), model)
    )


@pytest.mark.parametrize(
    ("margin", "is_unsure"), [("1,200", True), ("0,125", False), ("7,5", False)]
)
def test_a_comma_that_may_mark_thousands_gives_no_gap(margin, is_unsure):
    pair = DPOReader.parse({"prompt": "q", "chosen": "a", "rejected": "b", "margin": margin})
    assert pair.gap == (None if is_unsure else float(margin.replace(",", ".")))
