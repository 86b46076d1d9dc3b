import json

import numpy as np
import paddle
import pytest
import safetensors.numpy
from peer import cases
from support import tiny
from support.running import metrics

from erniekit.models.store.adapters import load_merged
from erniekit.models.store.locating import locate

BATCH = {
    "input_ids": [cases.IDS[:20]],
    "position_ids": [list(range(20))],
    "attn_mask_startend_row_indices": [[20] * 20],
}


def logits(decoder):
    return decoder.logits({key: paddle.to_tensor(v) for key, v in BATCH.items()}).numpy()[0]


@pytest.mark.parametrize("name", cases.ADAPTERS)
def test_an_adapter_gives_pefts_logits(model, name):
    adapter = cases.GOLDENS / "adapters" / name
    expected = cases.expected_arrays(adapter)["logits"]
    assert np.abs(logits(load_merged(locate(model))) - expected).max() > 0.1
    merged = load_merged(locate(adapter, str(model)))
    np.testing.assert_allclose(logits(merged), expected, rtol=0, atol=1e-4)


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


def test_export_protects_its_target_and_checks_the_base(cli, config, tmp_path):
    assert "no finished run" in cli("export", config, exit_code=2)
    cli("train", config, "fine_tuning=LoRA", "max_steps=1")
    other = tiny.write_model(tmp_path / "other", hidden=16)
    assert "does not fit" in cli(
        "export", tmp_path / "out", f"model_name_or_path={other}", exit_code=2
    )
    cli("export", config, "--dtype", "bfloat16")
    assert "already exists" in cli("export", config, exit_code=2)
