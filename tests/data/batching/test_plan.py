"""Rule 2 on the data's side: the layout changes no (context, target) pair. And the mix."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from support import tiny
from support.rows import chat, contents, random_chats, sentence, targets, trained_texts

from erniekit import SFTReader, Source
from erniekit.data.batching import plan


def random_forest(seed):
    """Rows that branch off one another at any depth, with reasoning that rewrites history."""
    generator = random.Random(seed)
    histories = [[]]
    for _ in range(30):
        history = generator.choice(histories)[:4]
        question = generator.choice(["the cat", "the cat sat on the red dog", sentence(generator)])
        reasoning = generator.choice(["", f"<think>{sentence(generator, 2)}</think>"])
        histories.append([*history, question, reasoning + sentence(generator, 3)])
    systems = [None, "x" * 30, "x" * 30 + "y" * 20, "z" * 12]
    return [chat(*turns, system=generator.choice(systems)) for turns in histories[1:]]


@pytest.mark.parametrize("seed", range(8))
def test_packing_prefix_sharing_and_ranks_change_no_trained_token(
    tmp_path, data, monkeypatch, seed
):
    monkeypatch.setattr(plan, "WINDOW", 13 if seed % 2 else 1000)
    folder = tiny.write_tokenizer(tmp_path, tiny.FORGETFUL)
    rows = data(random_forest(seed))

    def read(**options):
        turns = "last" if seed % 4 == 3 else "all"
        return SFTReader(rows, folder, max_seq_len=200, seed=seed, train_turns=turns, **options)

    expected = targets(read(packing=False))
    assert targets(read()) == targets(read(share_prefixes=False)) == expected
    shape = {"world_size": 3, "batch_size": 2, "gradient_accumulation_steps": 2}
    assert targets(batch for rank in range(3) for batch in read(rank=rank, **shape)) == expected
    assert len(read()) < len(read(share_prefixes=False))


def test_rows_with_one_system_prompt_are_packed_together(cli, model, data):
    generator = random.Random(0)
    systems = ["".join(generator.choices("ABCDEFG", k=100)) for _ in range(40)]
    rows = [chat(str(n), "a", system=systems[n % 40]) for n in range(800)]
    words = ["--tokenizer", model, "max_seq_len=1024", "batch_size=1", "--json"]
    summary = json.loads(cli("prepare", data(rows), *words))
    assert summary["computed_tokens"] < 40 * 110 + 800 * 12


def test_packs_are_full(cli, model, data):
    generator = random.Random(0)
    rows = data(chat(f"{n}", "x" * generator.randint(5, 300)) for n in range(3000))
    assert json.loads(cli("prepare", rows, "--tokenizer", model, "--json"))["pack_fill"] > 0.99


def test_the_dense_mask_is_the_vector_expanded(model, data):
    rows = data(random_chats(9))
    for sparse, dense in zip(
        SFTReader(rows, model, max_seq_len=160),
        SFTReader(rows, model, max_seq_len=160, mask="dense"),
    ):
        ends = sparse["attn_mask_startend_row_indices"].numpy()
        assert ends.shape == (1, 1, 160, 1) and ends.dtype == np.int32
        expected = [
            [key <= query < ends[0, 0, key, 0] for key in range(160)] for query in range(160)
        ]
        assert dense["attention_mask"].numpy().tolist() == [[expected]]
        assert "attn_mask_startend_row_indices" not in dense


def test_few_rows_still_give_every_rank_a_step(model, data):
    rows = data(random_chats(5))
    readers = [SFTReader(rows, model, rank=rank, world_size=2) for rank in (0, 1)]
    assert (
        [len(reader) for reader in readers] == [len(list(reader)) for reader in readers] == [1, 1]
    )
    assert readers[1].step_tokens == sum(targets(readers[0]).values())


def test_seed_and_epoch_are_not_interchangeable(model, data):
    rows, orders = data(random_chats(30)), []
    for seed, epoch in ((0, 1), (1, 0), (0, 0), (0, 1)):
        reader = SFTReader(rows, model, max_seq_len=160, seed=seed)
        reader.set_epoch(epoch)
        orders.append(str(contents(reader)))
    assert len(set(orders)) == 3 and orders[0] == orders[3]


@pytest.fixture
def sources(data):
    sizes = {"e": 0, "s": 10, "l": 100}
    return [data((chat("q", f"{n}{k}") for k in range(sizes[n])), f"{n}.jsonl") for n in sizes]


@pytest.mark.parametrize(
    ("strategy", "small", "large"),
    [
        ("concat", 10, 100),
        ("random", 28, 82),
        ("interleave_under", 10, 30),
        ("interleave_over", 33, 100),
    ],
)
def test_quotas_are_exact_and_as_printed(cli, model, tokenizer, sources, strategy, small, large):
    weighted = [Source(path, weight) for path, weight in zip(sources, (1, 1, 3))]
    reader = SFTReader(weighted, model, mix_strategy=strategy)
    epochs = []
    for epoch in (0, 1):
        reader.set_epoch(epoch)
        epochs.append(Counter(trained_texts(reader, tokenizer)))
        assert Counter(text[0] for text in epochs[-1].elements()) == {"s": small, "l": large}
        assert max(epochs[-1].values()) == -(-small // 10)
    assert (epochs[0] == epochs[1]) == (strategy == "concat")

    words = [*sources, "--tokenizer", model, "train_dataset_prob=1,1,3", f"mix_strategy={strategy}"]
    printed = json.loads(cli("prepare", *words, "--json"))
    assert [source["rows_per_epoch"] for source in printed["sources"]] == [0, small, large]
    assert "e.jsonl: 0 rows, 0 kept\n    It is empty" in cli("prepare", *words)


def test_without_weights_every_row_comes_once(model, tokenizer, sources, cache):
    answers = trained_texts(SFTReader(sources, model), tokenizer)
    assert len(answers) == len(set(answers)) == 110
    dropped = SFTReader([Source(sources[1], 2), Source(sources[2], 0)], model)
    assert len(trained_texts(dropped, tokenizer)) == 10
    assert len(list(cache.iterdir())) == 3


def test_no_source_trains_a_copy_of_a_held_out_row(model, tokenizer, caplog):
    rows = [chat("q", str(number)) for number in range(40)]
    train, held = (
        set(trained_texts(SFTReader([rows[:10], rows], model, eval_split=0.1, split=s), tokenizer))
        for s in ("train", "eval")
    )
    assert (
        not train & held
        and len(train | held) == 40
        and "a copy or one of the images is held out" in caplog.text
    )


def test_a_held_out_share_is_never_trained(model, tokenizer, sources):
    train, held = (
        set(
            trained_texts(
                SFTReader(sources[2], model, eval_split=0.1, split=split, seed=seed), tokenizer
            )
        )
        for seed, split in enumerate(("train", "eval"))
    )
    assert (len(train), len(held), len(train | held)) == (90, 10, 100)
