"""The CPU's quick way through a token: the tape, and attention that reads the cache in place."""

import gc
import weakref

import numpy as np
import paddle
import pytest
from peer import cases
from support.models import load, logits, rows_for

from erniekit.checkpoint.loading import WeightLoader, empty_model
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.config.runtime import Runtime
from erniekit.inference.in_place import InPlaceAttention
from erniekit.inference.kv_cache import KVCache, SequenceSlice
from erniekit.inference.request import SamplingParams
from erniekit.inference.scheduler import Scheduler
from erniekit.models.lora import LoRA, adapters_of, add_adapters
from erniekit.ops.cpu.onednn_tape import DecodeGraph
from erniekit.ops.fused import dtype_of


@pytest.fixture
def tapes(monkeypatch):
    """The one that each pass played."""
    seen, play = [], DecodeGraph.play
    monkeypatch.setattr(
        DecodeGraph, "play", lambda own, *given: seen.append(weakref.ref(own)) or play(own, *given)
    )
    return seen


def adapted(folder, stored, computed):
    files = ModelFiles(str(folder))
    model = empty_model(files, Runtime(device="cpu", compute_dtype=computed))
    loader = WeightLoader(files, model)
    for parameter in model.parameters():
        parameter.stop_gradient = True
    paddle.seed(0)
    paths = [path for path, _ in model.named_sublayers() if path.endswith("_proj")]
    add_adapters(model, dict.fromkeys(paths, LoRA(rank=2, alpha=3)))
    for layer in adapters_of(model).values():
        layer.lora_B.set_value(paddle.randn(layer.lora_B.shape) / 10)
    loader.keep_narrow(stored)
    loader.fill_all()
    assert dtype_of(model.projections()[0]) == stored
    return model


@pytest.mark.parametrize(
    ("stored", "computed"), [("float32",) * 2, ("bfloat16",) * 2, ("bfloat16", "float32")]
)
@pytest.mark.parametrize("name", [name for name in cases.TEXT_FAMILIES if "moe" not in name])
def test_a_tape_with_adapters_gives_the_logits_of_a_plain_pass(
    model, bfloat16, name, stored, computed, tapes, monkeypatch
):
    loaded = adapted(cases.family_folder(name), stored, computed)
    drawn = []
    monkeypatch.setattr(
        SamplingParams, "draw", lambda _, own, __: drawn.append(own) or len(drawn) % 3
    )
    engine, errors = Scheduler(loaded, 3, 999), []
    for number, length in enumerate((5, 30, 11)):
        engine.add(*rows_for(model, [cases.IDS[number:length]], max_new_tokens=3 + number))
    while engine:
        rows = engine.step()
        for row, own in zip(rows, drawn[-len(rows) :]):
            expected = logits(loaded, row.ids[:-1])[-1]
            errors.append(np.abs(own - expected).max() / np.abs(expected).max())
    assert len(tapes) == 4 and max(errors) < (0.05 if computed == "bfloat16" else 1e-4)


def test_a_tape_serves_until_the_number_of_rows_changes_and_is_then_freed(model, tapes):
    engine = Scheduler(load(model), 2, 999)
    for most in (4, 9):
        engine.add(*rows_for(model, [[1, 2]], max_new_tokens=most))
    gc.disable()
    try:
        for _ in range(4):
            engine.step()
        assert len({id(tape()) for tape in tapes}) == 1 and tapes[0]()
        engine.step()
        assert [bool(tape()) for tape in tapes] == [False, False, False, True]
    finally:
        gc.enable()


def test_an_operation_that_a_tape_does_not_know_fails():
    with pytest.raises((TypeError, ValueError)):
        DecodeGraph(1, 4, 2, interleaved=False).record(paddle.tanh)


def test_a_row_that_is_not_finite_harms_no_other(model):
    cache = KVCache(shape := load(model).shape)
    cache.grow(60)
    heads = shape.num_attention_heads, *[shape.num_key_value_heads] * 2
    given = [np.ones((49, count, shape.head_dim), np.float32) for count in heads]
    for own in given:
        own[:40] = np.nan
    stretches = [SequenceSlice(cache.take(new), new) for new in (40, 8, 1)]
    attend = InPlaceAttention(cache, stretches).on_device({})
    np.testing.assert_allclose(attend(0, *map(paddle.to_tensor, given)).numpy()[40:], 1, atol=1e-6)


def test_an_answer_has_neighbouring_slots_and_gives_back_those_that_it_did_not_use(model):
    engine = Scheduler(load(model), 3, 999)
    rows = rows_for(model, [[1], [2], [3]], max_new_tokens=40)
    for row in rows:
        engine.add(row)
    for _ in range(9):
        engine.step()
    for row in rows:
        assert set(np.diff(row.slots[1:])) == {1}
        engine.remove(row)
    assert engine._cache.capacity - engine._cache.free == 3 * 9


def test_a_failed_pass_lets_go_of_its_cache(model, monkeypatch):
    engine = Scheduler(load(model), 1, 99)
    engine.add(*rows_for(model, [[1, 2]], max_new_tokens=5))
    engine.step()
    cache = weakref.ref(engine._cache)
    monkeypatch.setattr(KVCache, "tables", lambda *_: bytearray(1 << 60))
    with pytest.raises(MemoryError):
        engine.step()
    gc.collect()
    assert cache() is None
