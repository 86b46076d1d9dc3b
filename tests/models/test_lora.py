import json

import numpy as np
import pytest
import safetensors.numpy
from peer import cases
from support import tiny
from support.models import load, logits
from support.running import metrics, run

from erniekit.checkpoint.loading import to_array
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.checkpoint.tuned_model import load_merged
from erniekit.config.runtime import Runtime
from erniekit.models.lora import get_adapters

IDS = cases.IDS[:20]


@pytest.mark.parametrize("name", cases.ADAPTERS)
def test_unmerged_merged_and_peft_agree(model, name):
    adapter = cases.GOLDENS / "adapters" / name
    expected, base = cases.expected_arrays(adapter)["logits"], logits(load(model), IDS)
    assert np.abs(base - expected).max() > 0.1
    unmerged = load(model, adapter)
    merged = load_merged(ModelFiles(str(model)), adapter, Runtime(device="cpu"))
    assert get_adapters(unmerged) and not get_adapters(merged)
    for tuned in (unmerged, merged):
        np.testing.assert_allclose(logits(tuned, IDS), expected, rtol=0, atol=1e-4)


def test_half_precision_keeps_a_small_update(cli, config, model, tmp_path):
    """Added to bfloat16 weights, most of this update would be rounded away."""
    cli("train", config, "fine_tuning=LoRA", "max_steps=2", "learning_rate=5e-5")

    def updates(dtype):
        runtime = Runtime(device="cpu", compute_dtype=dtype)
        base = dict(load(model, dtype=dtype).named_parameters())
        tuned = load_merged(ModelFiles(str(model)), tmp_path / "out/adapter", runtime)
        values = {name: to_array(p).astype(float) for name, p in tuned.named_parameters()}
        for path in tuned.lora_targets():
            update = values[f"{path}.weight"] - to_array(base[f"{path}.weight"]).astype(float)
            if f"{path}.lora_A" in values:
                update += 2 * values[f"{path}.lora_A"] @ values[f"{path}.lora_B"]
            yield update

    for half, exact in zip(updates("bfloat16"), updates("float32"), strict=True):
        assert np.linalg.norm(half - exact) < 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", cases.ADAPTERS)
def test_what_is_saved_is_what_was_trained_and_peft_accepts(cli, model, tmp_path, name):
    run = cases.tune(
        tmp_path / name, model, *cases.ADAPTERS[name], "eval_split=0.2", "save_steps=6"
    )
    stored = safetensors.numpy.load_file(run / "checkpoint-6/weights.safetensors")
    assert len(stored) == 2 * 7 * 2 and all("lora_" in key for key in stored)
    cli("export", run)
    accepted = cases.golden("accepted")
    assert cases.form(run / "adapter") == accepted[name]
    assert cases.form(run / "export") == accepted[f"{name} merged"]

    (_, before), (_, after) = metrics(run, "eval_loss")
    assert before - after > 0.01
    for words in ([], [f"model_name_or_path={run}/export", f"output_dir={tmp_path}"]):
        result = json.loads(cli("eval", run / "settings.yaml", *words, "--json"))
        assert result["eval_loss"] == pytest.approx(after, abs=1e-5)


def test_lora_plus_and_layer_decay_scale_the_first_update(cli, config, tmp_path):
    """Adam's first step moves each weight by its rate."""
    settings = ["lora_plus_scale=4", "layerwise_lr_decay_bound=0.5", "max_steps=1"]
    cli("train", config, "fine_tuning=LoRA", *settings)
    stored = safetensors.numpy.load_file(tmp_path / "out/adapter/adapter_model.safetensors")
    for layer, factor in enumerate((0.5, 0.5 + 0.5 / 4)):
        moved = stored[f"base_model.model.model.layers.{layer}.mlp.up_proj.lora_B.weight"]
        assert np.abs(moved).max() == pytest.approx(3e-3 * 4 * factor, rel=1e-3)


@pytest.mark.slow
def test_gradient_checkpointing_under_lora_prints_no_warning_of_paddles(config):
    assert "WARNING" not in run(
        "train", config, "fine_tuning=LoRA", "recompute=true", "max_steps=1"
    )


def test_export_protects_its_target_and_checks_the_base(cli, config, tmp_path):
    assert "no finished run" in cli("export", config, exit_code=2)
    cli("train", config, "fine_tuning=LoRA", "max_steps=1")
    other = tiny.write_model(tmp_path / "other", hidden=16)
    assert "does not fit" in cli(
        "export", tmp_path / "out", f"model_name_or_path={other}", exit_code=2
    )
    assert "rounds small updates away" in cli("export", config, "--dtype", "bfloat16")
    assert "already exists" in cli("export", config, exit_code=2)
