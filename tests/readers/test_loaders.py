"""In `paddle.io.DataLoader`, which reads ahead, a reader is right or refuses."""

import paddle
import pytest
from support.rows import contents, random_chats

from erniekit import ConfigError, SFTReader


def make(model, **options):
    return SFTReader(random_chats(30), model, max_seq_len=160, step_info=True, **options)


def loader_of(reader, workers):
    return paddle.io.DataLoader(reader, batch_size=None, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_carries_its_step_and_its_place(model, workers):
    alone, reader = (make(model, gradient_accumulation_steps=2) for _ in range(2))
    expected = [(alone.step_tokens, alone.ends_step, alone.state_dict()) for _ in alone]
    carried = []
    for batch in loader_of(reader, workers):
        state = reader.state_dict(after=batch)
        carried.append((int(batch["step_tokens"]), bool(batch["ends_step"]), state))
        for ask in (lambda: reader.step_tokens, lambda: reader.ends_step, reader.state_dict):
            with pytest.raises(ConfigError, match="step_info=True"):
                ask()
    assert carried == expected and len(expected) > 6
    reader.set_epoch(1)
    assert reader.state_dict()["epoch"] == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_one_loader_follows_a_restore_and_each_epoch(model, workers):
    alone, reader = make(model), make(model)
    first = list(alone)
    reader.load_state_dict(alone.state_dict(after=first[2]))
    loader = loader_of(reader, workers)
    assert contents(loader) == contents(first[3:])
    assert contents(loader) == contents(first)
    alone.set_epoch(1), reader.set_epoch(1)
    assert contents(loader) == contents(alone) != contents(first)


def test_what_a_loader_has_read_ahead_is_not_lost(model):
    reader = make(model)
    next(iter(loader_of(reader, 0)))
    assert contents(reader) == contents(make(model))


def test_a_loader_that_would_add_an_axis_is_refused(model):
    with pytest.raises(ConfigError, match="batch_size=None"):
        iter(paddle.io.DataLoader(make(model)))
