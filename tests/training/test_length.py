"""A long run starts on an estimate of its length, and still ends with its data."""

import itertools
import json

import pytest
from support.rows import random_chats
from support.running import metrics, result_bytes, rewind

from erniekit import SFTReader
from erniekit.data.batching import plan
from erniekit.data.batching import step_counter as lengths
from erniekit.data.batching.step_counter import StepCounter


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(plan, "WINDOW", 16)
    monkeypatch.setattr(lengths, "COUNTED_PIECES", 500)


@pytest.fixture
def packed(monkeypatch):
    """The windows that have been packed."""
    windows, make = [], plan.Plan._make_window
    monkeypatch.setattr(plan.Plan, "_make_window", lambda *a: windows.append(a[1:]) or make(*a))
    return windows


@pytest.mark.parametrize("packs", [1, 3, 40])
@pytest.mark.parametrize(
    ("rows", "epochs"), [(10, 30), (10, 20.5), (200, 1), (200, 2.3), (200, 0.99)]
)
def test_the_total_is_near_at_first_and_true_at_the_end(model, rows, epochs, packs):
    def stream():
        return SFTReader(
            random_chats(rows), model, max_seq_len=160, gradient_accumulation_steps=packs
        )._loader

    loader = stream()
    length = StepCounter(loader, -1, epochs)
    assert not length.is_exact
    totals, planned, samples = [length.total], length.planned_total(), 0
    for batch in length.batches():
        loader.position = batch.position
        if not batch.position.packs_into_step:
            assert totals[-1] >= len(totals)
            length.advance(len(totals))
            totals.append(length.total)
            samples += batch.step.counts["samples"]
            if len(totals) % 7 == 2:
                (resumed := stream()).restore(json.loads(json.dumps(loader.state())))
                again = StepCounter(resumed, -1, epochs, len(totals) - 1)
                assert (again.total, again.planned_total()) == (length.total, planned)
    assert totals[-1] == len(totals) - 1 == pytest.approx(totals[0], rel=0.25, abs=1)
    assert samples == (rows * epochs if epochs % 1 == 0 else pytest.approx(rows * epochs, rel=0.3))


def test_neither_a_start_nor_a_resume_packs_the_whole_run(model, packed):
    reader = SFTReader(random_chats(1000), model, max_seq_len=160)
    StepCounter(reader._loader, -1, 1_000_000)
    assert len(packed) <= 4
    assert sum(1 for _ in itertools.islice(reader, 200)) == 200
    state = reader.state_dict()
    packed.clear()
    resumed = SFTReader(random_chats(1000), model, max_seq_len=160)
    resumed.load_state_dict(state)
    assert next(iter(resumed))["labels"].tolist() == next(iter(reader))["labels"].tolist()
    assert len(packed) <= 6


def test_a_run_on_an_estimate_trains_every_row_and_resumes_exactly(cli, config, tmp_path):
    words = ["train", config, "max_steps=-1", "num_train_epochs=4", "batch_size=5"]
    words += ["warmup_ratio=0.3", "save_steps=1", "save_total_limit=99"]
    assert "Plan: about " in cli(*words) and "Steps: about " in cli("prepare", *words[1:])
    out = tmp_path / "out"
    expected = result_bytes(out), metrics(out, "learning_rate")
    assert sum(count for _, count in metrics(out, "samples")) == 4 * 40 and expected[1][-1][1] > 0
    for step in (len(expected[1]), len(expected[1]) - 1, 5, 2):
        rewind(out, step)
        cli(*words)
        assert (result_bytes(out), metrics(out, "learning_rate")) == expected
