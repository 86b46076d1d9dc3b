"""`state_dict` in a user's own loop, and subclasses."""

import itertools
import json

import pytest
from support.rows import chat, contents, random_chats, targets, trained_texts

from erniekit import ConfigError, DataError, SFTReader
from erniekit.data.batching import plan
from erniekit.utils.files import json_digest


@pytest.fixture
def make(model, data, monkeypatch):
    monkeypatch.setattr(plan, "WINDOW", 16)
    rows = data(random_chats(40))
    return lambda **options: SFTReader(rows, model, **{"max_seq_len": 160} | options)


def epochs(reader, first=0):
    for epoch in range(first, 3):
        reader.set_epoch(epoch)
        for batch in reader:
            yield contents([batch]), reader.step_tokens


def resumed(reader, state):
    reader.load_state_dict(json.loads(json.dumps(state)))
    return epochs(reader, state["epoch"])


def test_resuming_anywhere_and_twice_gives_the_same_batches(make):
    def fresh():
        return make(gradient_accumulation_steps=2)

    whole = list(epochs(fresh()))
    for stop in range(len(whole) + 1):
        first, second = fresh(), fresh()
        seen = list(itertools.islice(epochs(first), stop))
        seen += itertools.islice(resumed(second, first.state_dict()), 3)
        seen += resumed(fresh(), second.state_dict())
        assert seen == whole, stop


def test_two_ranks_resume_on_four_and_then_on_one(make):
    def steps(world_size, count, state=None):
        accumulation, per_rank = 4 // world_size, []
        for rank in range(world_size):
            reader = make(
                rank=rank, world_size=world_size, gradient_accumulation_steps=accumulation
            )
            if state:
                reader.load_state_dict(state)
            per_rank.append(list(itertools.islice(reader, count * accumulation)))
        return reader.state_dict(), [
            targets(b for rank_batches in per_rank for b in rank_batches[n : n + accumulation])
            for n in range(0, len(per_rank[0]), accumulation)
        ]

    state, first = steps(2, 1)
    state, second = steps(4, 1, state)
    _, rest = steps(1, 99, state)
    assert rest and first + second + rest == steps(1, 99)[1]


def test_a_finished_epoch_can_be_read_again(make):
    reader = make()
    whole = contents(reader)
    assert contents(reader) == whole and len(reader) == len(whole)
    assert contents(itertools.islice(reader, 2)) + contents(reader) == whole


def test_a_state_is_refused_with_what_changed(make, model, data):
    state = make().state_dict()
    with pytest.raises(DataError, match=r"changed: seed\..*start anew"):
        make(seed=1).load_state_dict(state)
    with pytest.raises(DataError, match="changed: max_seq_len"):
        make(max_seq_len=200).load_state_dict(state)
    with pytest.raises(DataError, match=r"the data in .*new\.jsonl \(40 rows, now 39\)"):
        SFTReader(data(random_chats(39), "new.jsonl"), model, max_seq_len=160).load_state_dict(
            state
        )
    with pytest.raises(ConfigError, match="format version 99"):
        make().load_state_dict(state | {"format_version": 99})


class Tickets(SFTReader):
    @classmethod
    def parse(cls, record):
        if record["state"] == "open":
            return None
        return super().parse(chat(record["Subject"], record["Fix"].upper()))


def test_a_subclass_parses_its_own_format(model, tokenizer, tmp_path, data):
    (tmp_path / "t.csv").write_text("Tickets\nSubject;Fix;state\na;b;done\nc;;open\n")
    assert trained_texts(Tickets(tmp_path / "t.csv", model), tokenizer) == ["B<|im_end|>"]
    with pytest.raises(DataError, match="jsonl:1: Your reader's parse raised KeyError: 'Subject'"):
        Tickets(data([{"state": "done"}]), model)


@pytest.mark.parametrize(
    "options",
    [{"too_long": "cut"}, {"batch_size": 0}, {"rank": 2}, {"mask": "x"}, {"columns": {"a": "b"}}],
)
def test_wrong_arguments_are_named(make, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        make(**options)


def test_a_states_stored_keys_keep_their_names(model):
    state = SFTReader(random_chats(5), model).state_dict()
    assert state.keys() == {
        *("format_version", "fingerprint", "sources", "order", "ingredients"),
        *("epoch", "packs", "packs_into_step", "landmark"),
    }
    assert "the mix" in state["order"]
    assert state["ingredients"].keys() >= {"recipe version", "row formats", "chat template"}
    assert state["ingredients"]["reader"] == json_digest("parse_conversation")[:8]
