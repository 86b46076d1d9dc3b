"""A batch's layout changes no loss or gradient on any back end, and it is uploaded once."""

import numpy as np
import paddle
import pytest
from support.models import inputs, load, loss_and_gradient
from support.rows import chat, random_chats

from erniekit import SFTReader
from erniekit.checkpoint import loading
from erniekit.config.runtime import Runtime
from erniekit.data.batching.forest import flatten
from erniekit.data.batching.loader import Position
from erniekit.ops import fused
from erniekit.ops.cpu import threads
from erniekit.ops.cpu.attention import attention_blocks
from erniekit.ops.cpu.backend import OneDnnOps
from erniekit.ops.cpu.portable import PortableCpuOps
from erniekit.ops.reference import Ops


def documented_mask(vector):
    """Paddle's definition for causal=True and one column: key j is hidden from row vector[j] on."""
    sees = np.tril(np.ones((len(vector), len(vector)), bool))
    for key, first_hidden in enumerate(vector):
        sees[first_hidden:, key] = False
    return sees


def flashmask_by_definition(kernel, parts, vector):
    """The kernel itself needs a card. This checks what we pass it, against its definition."""
    query, key, value = parts
    assert vector.dtype == paddle.int32 and vector.shape == [1, 1, key.shape[1], 1]
    key, value = (part.repeat_interleave(2, axis=2) for part in (key, value))
    scores = paddle.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    hidden = paddle.to_tensor(~documented_mask(vector.numpy().ravel())).astype("float32")
    weights = paddle.nn.functional.softmax(scores - 1e30 * hidden)
    return paddle.einsum("bhqk,bkhd->bqhd", weights, value)


@pytest.fixture
def load_with(model, monkeypatch):
    monkeypatch.setattr(fused, "_flashmask", flashmask_by_definition)

    def load_with(ops):
        monkeypatch.setattr(loading, "choose_ops", lambda *_: ops)
        return load(model)

    return load_with


@pytest.mark.parametrize("seed", range(3))
def test_layout_changes_neither_loss_nor_gradient(model, data, load_with, seed, monkeypatch):
    monkeypatch.setattr(threads, "max_workers", lambda: 1 + seed)
    rows = data(random_chats(24, seed))
    expected = loss_and_gradient(load(model), SFTReader(rows, model, packing=False))

    def check(ops, recompute=False, **options):
        loaded = load_with(ops)
        loaded.gradient_checkpointing = recompute
        loaded.train()
        loss, gradient = loss_and_gradient(
            loaded, SFTReader(rows, model, max_seq_len=400, **options)
        )
        assert loss == pytest.approx(expected[0], rel=1e-5)
        np.testing.assert_allclose(gradient, expected[1], rtol=1e-3, atol=1e-3)

    for ops in (PortableCpuOps(), OneDnnOps("float32"), loading.choose_ops(Runtime(device="cpu"))):
        check(ops)
        check(ops, share_prefixes=False, batch_size=3)
        check(ops, gradient_accumulation_steps=8)
        check(ops, recompute=True)
    check(Ops(), recompute=True, batch_size=2)
    check(fused.FusedOps({"attention": "flashmask_attention"}, "float32"), batch_size=2)


def test_changing_a_sample_does_not_touch_its_neighbour(model, data):
    loaded, scores = load(model), []
    for neighbour in ("AAAAAAAAA", "BBBBBBBBB"):
        rows = data([chat(neighbour, "x"), chat("q", "the cat")])
        [batch] = inputs(loaded, SFTReader(rows, model, shuffle=False))
        scores.append(loaded(batch).numpy())
    assert np.array_equal(scores[0][2:], scores[1][2:]) and scores[0][0] != scores[1][0]


@pytest.mark.parametrize("seed", range(3))
def test_the_cpus_blocks_hold_every_key_that_is_seen(model, data, seed):
    rows = [*random_chats(20, seed), chat("q", "x" * 300)]
    for batch in SFTReader(data(rows), model, max_seq_len=700):
        vector = batch["attn_mask_startend_row_indices"].numpy().ravel()
        blocks, sees = list(attention_blocks(vector)), documented_mask(vector)
        assert np.concatenate([block.queries for block in blocks]).tolist() == list(range(700))
        for block in blocks:
            assert block.keys.tolist() == np.flatnonzero(sees[block.queries].any(axis=0)).tolist()


@pytest.mark.parametrize("ops", [PortableCpuOps, Ops])
def test_a_batch_is_uploaded_once_and_nothing_comes_back(model, data, load_with, monkeypatch, ops):
    loaded = load_with(ops())
    reader = SFTReader(data(random_chats(12)), model, max_seq_len=200, batch_size=2)
    loaded(inputs(loaded, reader)[0])  # Tables that outlive a batch are made by now.
    uploads, upload = [], paddle.to_tensor
    monkeypatch.setattr(paddle, "to_tensor", lambda array: uploads.append(array) or upload(array))
    prepared = loaded.prepare(flatten(next(reader._loader.batches(Position())).forest))
    assert not uploads

    with monkeypatch.context() as forward:
        for way_back in ("numpy", "tolist", "item", "cpu", "__float__", "__int__", "__bool__"):
            forward.setattr(paddle.Tensor, way_back, lambda *_: pytest.fail("A download."))
        scores = loaded(loaded.upload(prepared))
    scores.sum().backward()
    assert len(uploads) == 1
