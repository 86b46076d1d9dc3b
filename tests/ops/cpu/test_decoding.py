"""Decoding on the CPU: the decode graph, its fallback, and attention on the KV cache in place."""

import gc
import itertools
import weakref

import numpy as np
import paddle
import pytest
from peer import cases
from support.models import load, logits, rows_for, spy_on_logits

from erniekit.checkpoint import loading
from erniekit.checkpoint.loading import WeightLoader, empty_model
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.config.runtime import Runtime
from erniekit.inference.kv_cache import KVCache
from erniekit.inference.scheduler import Scheduler
from erniekit.models.decoder import Decoder, DecoderLayer
from erniekit.models.layers import select_rows
from erniekit.models.lora import LoRA, add_adapters, get_adapters
from erniekit.ops.attention import SequenceSlice
from erniekit.ops.cpu.compiled_attention import CachedAttention
from erniekit.ops.cpu.decode_graph import DecodeGraph
from erniekit.ops.cpu.kv_attention import InPlaceAttention
from erniekit.ops.fused import dtype_name
from erniekit.ops.kv_attention import KVTables
from erniekit.ops.reference import Ops

#: The families whose layers have only operations that the decode graph has.
CAPTURED = ["llama", "qwen2", "qwen3", "ernie4_5", "granite", "mistral", "smollm3", "olmo2"]


@pytest.fixture
def graphs(monkeypatch):
    """The decode graph that each pass replayed."""
    seen, replay = [], DecodeGraph.replay

    def spy(graph, *arguments):
        seen.append(weakref.ref(graph))
        return replay(graph, *arguments)

    monkeypatch.setattr(DecodeGraph, "replay", spy)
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
    for layer in get_adapters(model).values():
        layer.lora_B.set_value(paddle.randn(layer.lora_B.shape) / 10)
    if stored == "bfloat16":
        loader.keep_frozen_in_bf16(stored)
    loader.fill_all()
    assert dtype_name(model.projections()[0]) == stored
    return model


@pytest.mark.parametrize(
    ("stored", "computed"), [("float32",) * 2, ("bfloat16",) * 2, ("bfloat16", "float32")]
)
@pytest.mark.parametrize("name", CAPTURED)
def test_a_decode_graph_with_adapters_gives_the_logits_of_a_plain_pass(
    model, bfloat16, cpu_ops, name, stored, computed, graphs, monkeypatch
):
    loaded = adapted(cases.family_folder(name), stored, computed)
    drawn = spy_on_logits(monkeypatch, itertools.cycle(range(3)).__next__)
    scheduler, errors = Scheduler(loaded, 3, 999), []
    for number, length in enumerate((5, 30, 11)):
        scheduler.add(*rows_for(model, [cases.IDS[number:length]], max_new_tokens=3 + number))
    while scheduler:
        rows = scheduler.step()
        for row, scores in zip(rows, drawn[-len(rows) :]):
            expected = logits(loaded, row.ids[: row.prompt_length + len(row.token_ids) - 1])[-1]
            errors.append(np.abs(scores - expected).max() / np.abs(expected).max())
    assert len(graphs) == 4 and max(errors) < (0.05 if computed == "bfloat16" else 1e-4)


def test_a_decode_graph_is_reused_until_the_batch_size_changes_and_is_then_freed(model, graphs):
    scheduler = Scheduler(load(model), 2, 999)
    for most in (4, 9):
        scheduler.add(*rows_for(model, [[1, 2]], max_new_tokens=most))
    gc.disable()
    try:
        for _ in range(4):
            scheduler.step()
        assert len({id(graph()) for graph in graphs}) == 1 and graphs[0]()
        scheduler.step()
        assert [bool(graph()) for graph in graphs] == [False, False, False, True]
    finally:
        gc.enable()


#: Each takes a layer's output, and does something to it that the decode graph lacks.
NEW_OPERATIONS = {
    "a Paddle function": paddle.tanh,
    "a tensor's method": lambda hidden: hidden.clip(-0.05, 0.05),
    "a square": lambda hidden: hidden * hidden,
    "a tensor on the right": lambda hidden: hidden * paddle.linspace(-1, 1, hidden.shape[1]),
    "a tensor on the left": lambda hidden: paddle.linspace(-1, 1, hidden.shape[1]) * hidden,
    "a number added": lambda hidden: hidden + 0.5,
}


def greedy_tokens(model, folder, ops=None, *, layer=DecoderLayer, decoder=Decoder):
    """Generate with these subclasses, on the CPU's back end or on `ops`."""
    with pytest.MonkeyPatch.context() as patch:
        if ops:
            patch.setattr(loading, "choose_ops", lambda *_: ops)
        loaded = load(folder)
    loaded.__class__ = decoder
    for sublayer in loaded.stack.layers:
        sublayer.__class__ = layer
    requests = rows_for(model, [cases.IDS[:5], cases.IDS[5:14]], max_new_tokens=8)
    list(Scheduler(loaded, 2, 999).answer(requests))
    return [request.ids.tolist() for request in requests]


def assert_falls_back(model, graphs, **subclasses):
    folder = cases.family_folder("llama")
    tokens = greedy_tokens(model, folder, **subclasses)
    assert not graphs and tokens == greedy_tokens(model, folder, Ops(), **subclasses)
    assert tokens != greedy_tokens(model, folder) and graphs


@pytest.mark.parametrize("name", NEW_OPERATIONS)
def test_a_layer_with_a_new_operation_generates_the_references_tokens(model, graphs, name):
    class Layer(DecoderLayer):
        def forward(self, *arguments):
            return NEW_OPERATIONS[name](super().forward(*arguments))

    assert_falls_back(model, graphs, layer=Layer)


def test_a_layer_that_reads_an_earlier_layers_tensor_generates_the_references_tokens(model, graphs):
    earlier = []

    class Layer(DecoderLayer):
        def forward(self, hidden, context, output_rows):
            if self.self_attn._number == 0:
                earlier[:] = [hidden * 30]
            return super().forward(hidden, context, output_rows) + select_rows(
                output_rows, earlier[0]
            )

    assert_falls_back(model, graphs, layer=Layer)


def test_a_decoder_with_its_own_hidden_states_generates_the_references_tokens(model, graphs):
    class Negated(Decoder):
        def hidden_states(self, inputs):
            return -super().hidden_states(inputs)

    assert_falls_back(model, graphs, decoder=Negated)


def test_a_sequence_with_nans_harms_no_other(model, cpu_ops):
    loaded = load(model)
    config = loaded.config.layers[0].mixer
    cache = KVCache(loaded)
    cache.grow(60)
    heads = config.num_heads, config.num_kv_heads, config.num_kv_heads
    given = [np.ones((49, count, config.head_dim), np.float32) for count in heads]
    for array in given:
        array[:40] = np.nan
    sequences = [SequenceSlice(cache.take(new), new) for new in (40, 8, 1)]
    attention = cache.prepare(sequences)
    assert isinstance(attention, InPlaceAttention | CachedAttention)
    attend = attention.on_device({})
    np.testing.assert_allclose(attend(0, *map(paddle.to_tensor, given)).numpy()[40:], 1, atol=1e-6)


def test_an_answer_has_neighbouring_slots_and_gives_back_those_that_it_did_not_use(model):
    scheduler = Scheduler(load(model), 3, 999)
    rows = rows_for(model, [[1], [2], [3]], max_new_tokens=40)
    for row in rows:
        scheduler.add(row)
    for _ in range(9):
        scheduler.step()
    for row in rows:
        assert set(np.diff(row.slots[1:])) == {1}
        scheduler.remove(row)
    assert scheduler._cache.capacity - scheduler._cache.free == 3 * 9


def test_a_failed_pass_frees_its_kv_cache(model, monkeypatch):
    scheduler = Scheduler(load(model), 1, 99)
    scheduler.add(*rows_for(model, [[1, 2]], max_new_tokens=5))
    scheduler.step()
    cache = weakref.ref(scheduler._cache)
    monkeypatch.setattr(KVTables, "tables", lambda *_: bytearray(1 << 60))
    with pytest.raises(MemoryError):
        scheduler.step()
    gc.collect()
    assert cache() is None
