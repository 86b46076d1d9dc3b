"""The `too_long` policies, and the splitting of documents."""

import pytest
from support.rows import chat, contents, targets, trained_texts

from erniekit import DataError, DPOReader, SFTReader, TextReader

TURNS = ("q1", "a1", "q2", "a2", "q3", "a3")
LONG = chat(*TURNS, system="s")
SHORT = chat("q", "a")


@pytest.fixture
def read(model, data):
    def read(*rows, reader=SFTReader, **options):
        return list(reader(data(rows), model, **{"max_seq_len": 34} | options))

    return read


def test_trim_keeps_the_leading_whole_turns(read, caplog):
    caplog.set_level("WARNING", "erniekit.readers")
    assert contents(read(LONG)) == contents(read(chat(*TURNS[:4], system="s")))
    assert "1 row trimmed" in caplog.text


def test_trim_oldest_keeps_the_system_prompt_and_the_latest_turns(read):
    assert contents(read(LONG, too_long="trim_oldest")) == contents(
        read(chat(*TURNS[2:], system="s"))
    )


def test_drop_skips_a_long_row_and_error_refuses_it(read):
    assert contents(read(LONG, SHORT, too_long="drop")) == contents(read(SHORT))
    with pytest.raises(DataError, match=r"jsonl:2: Longer than max_seq_len \(34\)"):
        read(SHORT, LONG, too_long="error", on_error="skip")


@pytest.mark.parametrize("policy", ["trim", "trim_oldest", "drop"])
@pytest.mark.parametrize("row", [chat("x" * 50, "a"), chat("q", "x" * 50), chat("q", "x" * 10_000)])
def test_nothing_is_cut_within_a_turn(read, policy, row):
    assert contents(read(row, SHORT, too_long=policy)) == contents(read(SHORT))
    with pytest.raises(DataError, match="No row of .* is left: 1 dropped"):
        read(row, too_long=policy)


def test_a_row_of_exactly_the_limit_fits(read, tokenizer):
    length = len(
        tokenizer.encode("<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>")
    )
    assert trained_texts(read(SHORT, max_seq_len=length), tokenizer) == ["a<|im_end|>"]
    with pytest.raises(DataError, match="No row"):
        read(SHORT, max_seq_len=length - 1)


def test_a_long_pair_loses_only_its_oldest_turns(read):
    def pair(*turns):
        return {"prompt": chat(*turns)["messages"], "chosen": "good", "rejected": "bad"}

    trimmed = read(pair(*TURNS[:5]), reader=DPOReader, too_long="trim_oldest", max_seq_len=40)
    assert targets(trimmed) == targets(read(pair(*TURNS[2:5]), reader=DPOReader, max_seq_len=40))
    with pytest.raises(DataError, match="No row"):
        read(pair(*TURNS[:5]), reader=DPOReader, max_seq_len=40)


@pytest.mark.parametrize("length", [1, 7, 8, 9, 16, 17, 30])
def test_a_split_document_loses_no_target(read, tokenizer, length):
    text = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"[:length]
    batches = read({"text": text}, reader=TextReader, max_seq_len=8, shuffle=False, packing=False)
    assert "".join(trained_texts(batches, tokenizer)) == text[1:] + "<|im_end|>"
