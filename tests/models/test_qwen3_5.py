"""What only Qwen3.5 has: its published files, its options, and states that take memory."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from peer import cases
from support import images
from support.models import load, logits

from erniekit import ConfigError
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.inference import engine


def edited(folder, section="text_config", **changes):
    settings = json.loads((folder / "config.json").read_text())
    settings.get(section, settings).update(changes)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_published_files_load_and_an_export_keeps_their_second_head(cli, tmp_path, family):
    folder = images.write_model(tmp_path / "base", family)
    expected = logits(load(folder), cases.IDS)
    published = {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    edited(folder, layer_types=None, full_attention_interval=2, **published)
    edited(folder, "vision_config", model_type=family, deepstack_visual_indexes=[])
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in ("mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight"):
        weights[name] = np.arange(6, dtype=np.float32).reshape(2, 3)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    np.testing.assert_array_equal(logits(load(folder), cases.IDS), expected)
    cli("export", folder, "--output", tmp_path / "export")
    saved = safetensors.numpy.load_file(tmp_path / "export/model.safetensors")
    assert {n: w.tolist() for n, w in saved.items()} == {n: w.tolist() for n, w in weights.items()}


def test_the_decoder_alone_loads_from_the_files_of_a_whole_model(tmp_path):
    whole = images.write_model(tmp_path / "whole", "qwen3_5_moe")
    decoder = shutil.copytree(whole, tmp_path / "decoder")
    settings = json.loads((whole / "config.json").read_text())["text_config"]
    (decoder / "config.json").write_text(json.dumps(settings))
    np.testing.assert_allclose(
        logits(load(decoder), cases.IDS), logits(load(whole), cases.IDS), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize(
    ("section", "changes", "named"),
    [
        ("text_config", {"attn_output_gate": False}, "attn_output_gate: False"),
        ("text_config", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("text_config", {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ("text_config", {"linear_num_value_heads": 4}, "4 value heads cannot share 3"),
        ("text_config", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim is 1"),
        ("text_config", {"linear_key_head_dim": 0}, "linear attention's sizes"),
        ("vision_config", {"deepstack_visual_indexes": [0]}, "deepstack_visual_indexes"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(tmp_path, section, changes, named):
    folder = edited(images.write_model(tmp_path / "base", "qwen3_5_moe"), section, **changes)
    with pytest.raises(ConfigError, match=named):
        ModelFiles(str(folder)).config  # noqa: B018


def test_evaluation_in_training_generates_no_more_rows_at_once_than_have_room_for_states(
    cli, config, tmp_path, monkeypatch
):
    sizes, start = [], engine.Engine._start
    monkeypatch.setattr(
        engine.Engine, "_start", lambda e, m: sizes.append(e.config.batch_size) or start(e, m)
    )
    base = cases.with_tokenizer("qwen3_5_text", tmp_path / "base")
    words = [config, f"model_name_or_path={base}", "max_steps=1", "batch_size=1", "max_seq_len=160"]
    cli("train", *words, "eval_metrics=exact_match", "max_new_tokens=2")
    # 12 x 160 tokens of 3 layers of 16 / 2 values hold 29 states of 1,572: 2 each, and 2 spare.
    assert set(sizes) == {13}
