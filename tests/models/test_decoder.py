"""The decoder against `transformers`, and rule 2 on the model's side."""

import json

import numpy as np
import paddle
import pytest
import safetensors.numpy
from peer import cases
from peer.cases import IDS
from support import tiny
from support.rows import chat, random_chats

from erniekit import ConfigError, SFTReader
from erniekit.inference.generation import generate
from erniekit.models.store import saving
from erniekit.models.store.loading import is_projection, load_decoder
from erniekit.ops import attention
from erniekit.ops.cpu import head
from erniekit.ops.cpu.blocks import attention_blocks


def sequence(ids):
    arrays = {
        "input_ids": ids,
        "position_ids": range(len(ids)),
        "labels": [*ids[1:], -100],
        "attn_mask_startend_row_indices": [len(ids)] * len(ids),
    }
    return {key: paddle.to_tensor([list(values)]) for key, values in arrays.items()}


def logits(decoder, ids=IDS):
    return decoder.logits(sequence(ids)).numpy()[0]


@pytest.mark.parametrize("name", cases.FAMILIES)
def test_logits_and_gradients_equal_transformers(name, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 96 * 32)  # Some chunks kept, and some recomputed.
    monkeypatch.setattr(head, "KEPT_LOGITS", 96 * 64)
    decoder = load_decoder(cases.family_folder(name))
    expected = cases.expected_arrays(cases.family_folder(name))
    np.testing.assert_allclose(logits(decoder), expected["logits"], rtol=0, atol=1e-4)
    (-decoder(sequence(IDS)).mean()).backward()
    for key, parameter in decoder.named_parameters():
        gradient = parameter.grad.numpy().T if is_projection(key) else parameter.grad.numpy()
        np.testing.assert_allclose(gradient, expected[key], rtol=1e-3, atol=1e-5)


def stored_values(folder):
    files = map(safetensors.numpy.load_file, folder.glob("model*.safetensors"))
    return {name: w.astype(np.float32).tolist() for file in files for name, w in file.items()}


def test_an_export_is_what_transformers_wrote_and_accepted(tmp_path):
    for name, folder in cases.export_families(tmp_path).items():
        assert stored_values(folder) == stored_values(cases.family_folder(name.partition("-")[0]))
        assert cases.form(folder) == cases.golden("accepted")[name]


def test_a_tuned_model_has_the_form_that_transformers_accepted(model, tmp_path):
    run = cases.tune(tmp_path / "full", model, "fine_tuning=Full")
    assert cases.form(run / "model") == cases.golden("accepted")["full"]


def test_half_precision_weights_load_and_save(tmp_path):
    source = cases.family_folder("ernie4_5")
    saving.save_model(tmp_path, load_decoder(source, "bfloat16"))
    assert cases.form(tmp_path)["model.safetensors"] == cases.form(source)["model.safetensors"]
    assert stored_values(tmp_path) == stored_values(source)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "ernie4_5_moe"}, "ernie4_5_moe"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "yarn"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_act": "gelu"}, "hidden_act: gelu"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "unexpected model.layers.1"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"intermediate_size": 8}, "wrong shape for model.layers.0.mlp"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, changes, named):
    with pytest.raises(ConfigError, match=named):
        load_decoder(tiny.write_model(tmp_path, **changes))


def loss_and_gradient(decoder, batches):
    decoder.clear_gradients()
    total = 0
    for batch in batches:
        loss = -decoder(batch).sum()
        loss.backward()
        total += float(loss)
    return total, np.concatenate([p.grad.numpy().ravel() for p in decoder.parameters()])


@pytest.mark.parametrize("seed", range(3))
def test_layout_changes_neither_loss_nor_gradient(model, data, monkeypatch, seed):
    decoder, rows = load_decoder(model), data(random_chats(24, seed))
    expected = loss_and_gradient(decoder, SFTReader(rows, model, packing=False))

    def check(**options):
        loss, gradient = loss_and_gradient(
            decoder, SFTReader(rows, model, max_seq_len=400, **options)
        )
        assert loss == pytest.approx(expected[0], rel=1e-5)
        np.testing.assert_allclose(gradient, expected[1], rtol=1e-3, atol=1e-3)

    check()
    check(share_prefixes=False, batch_size=3)
    check(gradient_accumulation_steps=8)
    decoder.enable_recompute = True
    decoder.train()
    check()
    monkeypatch.setattr(attention, "attention_path", lambda *_: "dense")
    check(batch_size=2)


def test_changing_a_sample_does_not_touch_its_neighbour(model, data):
    decoder, scores = load_decoder(model), []
    for neighbour in ("AAAAAAAAA", "BBBBBBBBB"):
        [batch] = SFTReader(
            data([chat(neighbour, "x"), chat("q", "the cat")]), model, shuffle=False
        )
        scores.append(decoder(batch).numpy())
    assert np.array_equal(scores[0][2:], scores[1][2:]) and scores[0][0] != scores[1][0]


def documented_mask(vector):
    """Paddle's definition for causal=True and one column: key j is hidden from row vector[j] on."""
    sees = np.tril(np.ones((len(vector), len(vector)), bool))
    for key, first_hidden in enumerate(vector):
        sees[first_hidden:, key] = False
    return sees


@pytest.mark.parametrize("seed", range(3))
def test_the_cpus_blocks_are_the_flashmask_vector(model, data, seed):
    rows = [*random_chats(20, seed), chat("q", "x" * 300)]
    for batch in SFTReader(data(rows), model, max_seq_len=700):
        vector = batch["attn_mask_startend_row_indices"].numpy().ravel()
        sees = np.zeros((700, 700), bool)
        for block in attention_blocks(vector):
            sees[np.ix_(block.queries, block.keys)] = block.sees
        assert np.array_equal(sees, documented_mask(vector))


def test_flashmask_is_called_as_documented(model, data, monkeypatch):
    """The kernel itself needs a GPU. This checks what we pass it, against its definition."""

    def by_definition(query, key, value, vector, *, causal):
        assert causal and vector.dtype == paddle.int32 and vector.shape == [1, 1, key.shape[1], 1]
        key, value = (part.repeat_interleave(2, axis=2) for part in (key, value))
        scores = paddle.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        hidden = paddle.to_tensor(~documented_mask(vector.numpy().ravel())).astype("float32")
        weights = paddle.nn.functional.softmax(scores - 1e30 * hidden)
        return paddle.einsum("bhqk,bkhd->bqhd", weights, value)

    decoder = load_decoder(model)
    batch = next(iter(SFTReader(data(random_chats(12)), model, max_seq_len=200, batch_size=2)))
    expected = decoder(batch).numpy()
    monkeypatch.setattr(attention, "attention_path", lambda *_: "flashmask")
    monkeypatch.setattr(attention.functional, "flashmask_attention", by_definition)
    np.testing.assert_allclose(decoder(batch).numpy(), expected, atol=1e-4)


def test_the_cache_gives_what_recomputing_gives(model):
    decoder, ids = load_decoder(model), (IDS * 4)[:520]
    generated = list(generate(decoder, ids, (), max_new_tokens=6))
    assert logits(decoder, ids + generated)[519:-1].argmax(1).tolist() == generated


def test_a_base_model_is_saved_to_stop_on_the_end_of_turn(cli, config, tmp_path, tokenizer):
    end_of_text = tokenizer.token_to_id("<|endoftext|>")
    base = tiny.write_model(tmp_path / "base", eos_token_id=end_of_text)
    tiny.write_tokenizer(base, None, eos_token="<|endoftext|>")
    cli("train", config, f"model_name_or_path={base}", "chat_template=chatml", "max_steps=1")
    saved = json.loads((tmp_path / "out/model/generation_config.json").read_text())
    assert saved["eos_token_id"] == [end_of_text, tokenizer.token_to_id("<|im_end|>")]
    assert "<tool_call>" in (tmp_path / "out/model/chat_template.jinja").read_text()
