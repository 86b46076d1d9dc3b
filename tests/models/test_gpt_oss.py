"""What only gpt-oss has: files in MXFP4, and experts with biases."""

import json

import numpy as np
import pytest
import safetensors.numpy
from peer import cases, moe_cases, mxfp4_cases
from support.models import load, logits

from erniekit import ConfigError


@pytest.fixture
def published(tmp_path):
    return mxfp4_cases.write_model(tmp_path / "published")


def test_mxfp4_gives_the_logits_of_transformers_and_is_exported_unquantised(
    cli, published, tmp_path
):
    cli("export", published, "--output", export := tmp_path / "export")
    assert "quantization_config" not in json.loads((export / "config.json").read_text())
    stored = safetensors.numpy.load_file(export / "model.safetensors")
    assert stored["model.layers.0.mlp.experts.gate_up_proj"].shape == (3, 64, 192)
    expected = cases.expected_arrays(mxfp4_cases.FOLDER)["logits"]
    for folder in (published, export):
        np.testing.assert_allclose(logits(load(folder), mxfp4_cases.IDS)[-1], expected, 0, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("tuning", "result"), [("LoRA", "adapter"), ("Full", "model")])
def test_a_model_in_mxfp4_is_tuned_and_exported(cli, published, tmp_path, tuning, result):
    run = cases.tune(tmp_path / "job", published, f"fine_tuning={tuning}", "max_steps=2")
    cli("export", run)
    tuned = load(published, run / result) if tuning == "LoRA" else load(run / result)
    expected = logits(tuned, cases.IDS)
    np.testing.assert_allclose(logits(load(run / "export"), cases.IDS), expected, 0, 1e-4)
    assert np.abs(logits(load(published), cases.IDS) - expected).max() > 1e-2


@pytest.mark.parametrize(("columns", "named"), [(0, "lacks .*_scales"), (1, "wrong shape")])
def test_blocks_without_their_scales_are_refused(published, columns, named):
    weights = safetensors.numpy.load_file(file := published / "model.safetensors")
    scales = weights.pop(name := "model.layers.0.mlp.experts.down_proj_scales")
    if columns:
        weights[name] = scales[..., :columns].copy()
    safetensors.numpy.save_file(weights, file)
    with pytest.raises(ConfigError, match=named):
        load(published)


@pytest.mark.parametrize(("family", "method"), [("gpt_oss", "fp8"), ("qwen3_moe", "mxfp4")])
def test_any_other_quantisation_is_refused_by_name(tmp_path, family, method):
    changes = {"quantization_config": {"quant_method": method}}
    with pytest.raises(ConfigError, match=f"quantization_config.*{method}"):
        load(moe_cases.write_model(family, tmp_path / "base", **changes))


def test_weight_decay_shrinks_the_experts_and_not_their_biases(tmp_path):
    base = cases.with_tokenizer("gpt_oss", tmp_path / "base")
    # The step's own change is at most the rate, and the decay takes a tenth.
    settings = ["learning_rate=1e-4", "weight_decay=1000", "warmup_steps=0", "max_steps=1"]
    run = cases.tune(tmp_path / "job", base, "fine_tuning=Full", "do_eval=false", *settings)
    before, after = (
        safetensors.numpy.load_file(folder / "model.safetensors")
        for folder in (base, run / "model")
    )
    for name, factor in (("down_proj", 0.9), ("down_proj_bias", 1), ("gate_up_proj_bias", 1)):
        key = f"model.layers.0.mlp.experts.{name}"
        np.testing.assert_allclose(after[key], before[key].astype(np.float32) * factor, 0, 2e-4)
