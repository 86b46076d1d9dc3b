"""Under `samples_per_step`, a step has the same samples in any layout."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
from support import images, tiny
from support.rows import chat, contents, random_chats, targets, trained_texts

from erniekit import ConfigError, DataError, SFTReader, VisionSFTReader, load_config
from erniekit.data.batching import mixing
from erniekit.data.batching.step_counter import StepCounter


def steps_of(reader):
    steps = [[]]
    for batch in reader:
        steps[-1].append(batch)
        if reader.ends_step:
            steps.append([])
    assert steps.pop() == [] and sum(map(len, steps)) == len(reader)
    return steps


@pytest.mark.parametrize("seed", range(4))
def test_no_layout_moves_a_sample_to_another_step(tmp_path, seed):
    generator = random.Random(seed)
    size, folder = generator.randint(2, 9), tiny.write_tokenizer(tmp_path, tiny.FORGETFUL)
    # The template drops the first answer's reasoning, so this sample is two sequences.
    rows = [*random_chats(22, seed), chat("q", "<think>hm</think>a", "r", "b")]

    def read(ranks=1, **layout):
        options = {"max_seq_len": 200, "samples_per_step": size, "seed": seed} | layout
        readers = [
            SFTReader(rows, folder, rank=n, world_size=ranks, **options) for n in range(ranks)
        ]
        by_rank = list(map(steps_of, readers))
        assert all([*map(len, items)] == [*map(len, by_rank[0])] for items in by_rank)
        return [targets(itertools.chain(*parts)) for parts in zip(*by_rank)]

    expected = read()
    assert len(expected) == -(-23 // size)
    assert sum(expected, Counter()) == targets(SFTReader(rows, folder, max_seq_len=200))
    assert read(packing=False) == read(share_prefixes=False) == read(max_seq_len=333) == expected
    assert read(ranks=3) == read(ranks=2, batch_size=2, packing_size=2) == expected


def test_a_step_has_that_many_samples_in_as_few_packs_as_hold_them(model, tokenizer):
    rows = [chat(f"{n:02}", "x" * 30) for n in range(25)]
    reader = SFTReader(rows, model, max_seq_len=200, samples_per_step=10, share_prefixes=False)
    steps = steps_of(reader)
    assert [len(trained_texts(step, tokenizer)) for step in steps] == [10, 10, 5]
    assert [len(step) for step in steps] == [3, 3, 2]  # A sample has 40 tokens and a few more.
    assert reader.step_tokens == 5 * 31


@pytest.mark.parametrize("used", range(1, 9))
def test_a_state_resumes_from_any_batch(model, used):
    def read(**layout):
        return SFTReader(random_chats(20), model, max_seq_len=160, samples_per_step=6, **layout)

    reader = read()
    whole = contents(read())
    head = list(itertools.islice(reader, used))
    state = json.loads(json.dumps(reader.state_dict()))
    (resumed := read()).load_state_dict(state)
    assert contents(head) + contents(resumed) == whole
    others = [read(rank=rank, world_size=2) for rank in (0, 1)]
    for other in others:
        other.load_state_dict(state)
    assert targets(itertools.chain(head, *others)) == targets(read())


def test_a_state_is_refused_under_another_size(model):
    state = SFTReader(random_chats(9), model, samples_per_step=3).state_dict()
    for size in (4, None):
        with pytest.raises(DataError, match="changed: samples_per_step"):
            SFTReader(random_chats(9), model, samples_per_step=size).load_state_dict(state)


@pytest.mark.parametrize(("epochs", "steps"), [(1, 4), (2.5, 10), (0.01, 1), (1.31, 6), (1e6, 4e6)])
def test_the_length_is_exact_wherever_the_run_stands(model, epochs, steps):
    loader = SFTReader(random_chats(20), model, max_seq_len=160, samples_per_step=6)._loader
    length, done = StepCounter(loader, -1, epochs), 0
    assert length.is_exact and length.total == steps
    for batch in itertools.islice(length.batches(), 60):
        loader.position = batch.position
        if not batch.position.packs_into_step:
            done += 1
            assert StepCounter(loader, -1, epochs, done).total == steps
    assert done == steps or steps > 60


def test_samples_per_step_is_refused_beside_a_step_size_in_packs(model):
    with pytest.raises(ConfigError, match="Keep one"):
        SFTReader(random_chats(3), model, samples_per_step=2, gradient_accumulation_steps=2)
    with pytest.raises(ConfigError, match="global_batch_size=null"):
        load_config(None, ["model_name_or_path=m", "samples_per_step=2", "global_batch_size=2"])


def test_a_reader_from_a_config_chooses_no_size(config):
    """A user's loop takes each batch for a step."""
    reader = SFTReader.from_config(load_config(config))
    assert all(len(step) == 1 for step in steps_of(reader))
    assert "samples_per_step" not in reader.state_dict()["order"]
    sized = load_config(config, ["samples_per_step=20"])
    assert len(steps_of(SFTReader.from_config(sized))) == 2


def test_questions_on_one_image_share_a_step(tmp_path):
    files = images.draw_files(tmp_path, 12, [(32, 32)])
    rows = [images.about([str(tmp_path / f)], f"q{n}", "a") for f in files for n in range(4)]
    model = images.write_model(tmp_path / "model", "qwen3_vl")
    loader = VisionSFTReader(rows, model, samples_per_step=8)._loader
    per_step = [set((step.entries["sample"] // 4).tolist()) for step in loader.steps(0)]
    assert [len(items) for items in per_step] == [2] * 6
    assert per_step != [set((step.entries["sample"] // 4).tolist()) for step in loader.steps(1)]


def test_groups_are_spread_evenly_among_samples_without_an_image():
    keys = np.concatenate([np.repeat(np.arange(1, 251), 8), np.zeros(2000)]).astype(np.uint64)
    order = np.random.RandomState(0).permutation(4000)
    grouped = mixing.grouped(order, keys[order], 4)
    assert sorted(grouped) == list(range(4000))
    runs = [len(list(run)) for key, run in itertools.groupby(keys[grouped]) if key]
    assert set(runs) <= {4, 8}
    for quarter in np.split(keys[grouped], 4):
        assert 0.4 < (quarter > 0).mean() < 0.6


def test_max_samples_reads_the_leading_rows_of_each_source(model, tokenizer, data, caplog):
    files = [data([*(chat("q", f"{s}{n}") for n in range(5)), chat("faulty")]) for s in "ab"]
    texts = trained_texts(SFTReader(files, model, max_samples=3), tokenizer)
    assert sorted(text[:2] for text in texts) == ["a0", "a1", "a2", "b0", "b1", "b2"]
    assert f"{files[0]}:4" in caplog.text and "max_samples is 3" in caplog.text
    with pytest.raises(DataError, match="no assistant turn"):
        SFTReader(files, model, max_samples=6)


def test_max_samples_counts_through_a_folders_files(model, tokenizer, tmp_path, caplog):
    (folder := tmp_path / "parts").mkdir()
    for name in "ab":
        (folder / f"{name}.csv").write_text(f"text,label\nq,{name}0\ntext,label\nq,{name}1\n")
    assert len(trained_texts(SFTReader(folder, model, max_samples=4), tokenizer)) == 4
    assert "max_samples is" not in caplog.text
    assert len(trained_texts(SFTReader(folder, model, max_samples=3), tokenizer)) == 3
