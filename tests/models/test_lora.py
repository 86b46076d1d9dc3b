import numpy as np
import paddle
import pytest
import safetensors.numpy
from support import tiny
from support.running import peer

from erniekit.models.weights import load_decoder
from erniekit.training.run import Run

IDS = list(range(40, 70))
BATCH = {
    "input_ids": [IDS],
    "position_ids": [list(range(30))],
    "attn_mask_startend_row_indices": [[30] * 30],
}


def logits(decoder):
    return decoder.logits({key: paddle.to_tensor(v) for key, v in BATCH.items()}).numpy()[0]


def test_unmerged_merged_and_peft_agree(cli, config, model, tmp_path, monkeypatch):
    unmerged, finish = [], Run._finish
    monkeypatch.setattr(
        Run, "_finish", lambda run: (unmerged.append(logits(run._decoder)), finish(run))
    )
    variants = {"plain": [], "rs": ["rslora=true", "lora_plus_scale=4", "recompute=true"]}
    models = {}
    for name, settings in variants.items():
        out = tmp_path / name
        cli("train", config, "fine_tuning=LoRA", f"output_dir={out}", "save_steps=6", *settings)
        cli("export", out)
        models |= {f"{name} peft": [model, out / "adapter"], f"{name} export": [out / "export"]}
        stored = safetensors.numpy.load_file(out / "checkpoint-6/weights.safetensors")
        assert len(stored) == 2 * 7 * 2 and all("lora_" in key for key in stored)
    theirs = peer("logits", tmp_path, models=models, ids=IDS)
    for name, ours in zip(variants, unmerged):
        assert np.abs(ours - logits(load_decoder(model))).max() > 0.1
        np.testing.assert_allclose(theirs[f"{name} peft"], ours, rtol=0, atol=1e-4)
        np.testing.assert_allclose(theirs[f"{name} export"], ours, rtol=0, atol=1e-4)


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
