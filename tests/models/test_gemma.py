"""What only Gemma has: shared keys and values, per-layer embeddings, and multimodal checkpoints."""

import gc
import json
import weakref

import numpy as np
import pytest
import safetensors.numpy
from peer import cases, moe_cases
from support.models import load, logits, rows_for, sequence

from erniekit import ConfigError
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.inference.scheduler import Scheduler
from erniekit.models.gemma4_decoder import Gemma4Attention
from erniekit.ops.kv_attention import KVTables


def with_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return ModelFiles(str(folder))


def test_the_published_keys_for_head_sizes_mean_what_per_layer_config_does(tmp_path):
    saved = ModelFiles(str(cases.family_folder("gemma4_text")))
    config = {key: value for key, value in saved.config_json.items() if key != "per_layer_config"}
    config |= {"global_head_dim": 14, "num_global_key_value_heads": 1}
    assert with_config(tmp_path, config).config == saved.config
    # Those heads count only where keys are values.
    last = with_config(tmp_path, config | {"attention_k_eq_v": False}).config.layers[-1]
    assert (last.mixer.num_kv_heads, last.mixer.head_dim) == (2, 14)


def test_gemma_3_4b_has_the_sizes_that_its_config_leaves_out(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
    config = with_config(tmp_path, {"model_type": "gemma3", "text_config": text}).config
    full = config.layers[5].mixer
    assert (config.vocab_size, config.tie_word_embeddings) == (262208, True)
    assert (full.num_heads, full.num_kv_heads, full.head_dim, full.window) == (8, 4, 256, None)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention: all"),
        ({"hidden_activation": "silu"}, "hidden_activation: silu"),
        ({"per_layer_config": {"2": {"sliding_window": 3}}}, "sliding_window in per_layer_config"),
        ({"per_layer_config": {"2": {"head_dim": 14}}}, "layers 2 and 4 share keys"),
        ({"rope_parameters": {"partial_rotary_factor": 0.4}}, "partial_rotary_factor"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(ConfigError, match=named):
        load(moe_cases.write_model("gemma4_text", tmp_path / "base", **changes))


def test_new_tokens_beyond_the_per_layer_embeddings_are_refused(cli, config, tmp_path):
    base = cases.with_tokenizer("gemma4", tmp_path / "base")
    tokens = ",".join(f"<new{number}>" for number in range(100))
    words = [f"model_name_or_path={base}", f"new_special_tokens={tokens}"]
    assert "per-layer embeddings have 384 tokens" in cli("train", config, *words, exit_code=2)


def test_an_export_keeps_the_processor_and_the_weights_that_are_not_used(cli, tmp_path):
    base = cases.with_tokenizer("gemma4", tmp_path / "base")
    expected = logits(load(base), cases.IDS[:5])
    weights = safetensors.numpy.load_file(file := base / "model.safetensors")
    key = "model.language_model.layers.{}.self_attn.k_proj.weight"
    weights[key.format(2)] = -weights[key.format(0)]
    safetensors.numpy.save_file(weights, file)
    (base / "processor_config.json").write_text('{"processor_class": "Gemma4Processor"}')
    cli("export", base, "--output", export := tmp_path / "export")
    assert safetensors.numpy.load_file(export / "model.safetensors").keys() == weights.keys()
    assert "Gemma4Processor" in (export / "processor_config.json").read_text()
    np.testing.assert_array_equal(logits(load(export), cases.IDS[:5]), expected)


def test_layers_that_share_keys_take_no_room_in_the_kv_cache(model, monkeypatch):
    layers, tables = set(), KVTables.tables
    monkeypatch.setattr(
        KVTables, "tables", lambda kv, n, dtype: layers.add(n) or tables(kv, n, dtype)
    )
    scheduler = Scheduler(load(cases.family_folder("gemma4_text")), 1, 100)
    list(scheduler.answer(rows_for(model, [cases.IDS[:5]], max_new_tokens=2)))
    assert layers == {0, 1, 2}


def test_gradient_checkpointing_keeps_no_shared_keys_after_a_step(monkeypatch):
    made, compute = [], Gemma4Attention._keys_and_values

    def watched(layer, hidden):
        tensors = compute(layer, hidden)
        made.extend(map(weakref.ref, tensors))
        return tensors

    monkeypatch.setattr(Gemma4Attention, "_keys_and_values", watched)
    model = load(cases.family_folder("gemma4_text"))
    model.gradient_checkpointing = True
    model.train()
    model(sequence(model, cases.IDS[:20])).sum().backward()
    gc.collect()
    assert len(made) == 12 and all(tensor() is None for tensor in made)
