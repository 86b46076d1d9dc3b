"""Frozen weights in 8 and 4 bits, against NumPy and against a model that was rounded beforehand."""

import json
import shutil

import numpy as np
import paddle
import pytest
import safetensors.numpy
from support import images, tiny
from support.rows import random_pairs
from support.running import assert_same_run, metrics, result_bytes, rewind

from erniekit.ops.quantization import QUANTIZED_TYPES

#: From appendix E of the QLoRA paper (Dettmers et al., 2023).
NF4 = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0]
NF4 += [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1]


def rounded(matrix, kind):
    """Each value goes to the nearest level, times the largest of its row or of its block."""
    levels, width = (NF4, 64) if kind == "nf4" else (np.arange(-127, 128) / 127, matrix.shape[-1])
    blocks = []
    for block in np.split(matrix, range(width, matrix.shape[-1], width), -1):
        choices = np.abs(block).max(-1, keepdims=True)[..., None] * np.array(levels)
        nearest = np.abs(block[..., None] - choices).argmin(-1)
        blocks.append(np.take_along_axis(choices[..., 0, :], nearest, -1))
    return np.concatenate(blocks, -1).astype(np.float32)


@pytest.mark.parametrize("kind", QUANTIZED_TYPES)
@pytest.mark.parametrize("shape", [(5, 128), (3, 77), (1, 1), (700, 200)])
def test_each_value_goes_to_its_nearest_level(kind, shape):
    matrix = np.random.RandomState(0).standard_t(3, shape).astype(np.float32)
    matrix[-1, :64] = 0
    packed, expected = QUANTIZED_TYPES[kind](matrix), rounded(matrix, kind)
    assert (np.abs(packed.dequantize(paddle.float32).numpy() - expected) > 1e-4).mean() < 1e-4
    np.testing.assert_allclose(
        packed.dequantize(paddle.float32, shape[0] - 1, 1), expected[-1:], 1e-5
    )


@pytest.mark.parametrize("kind", QUANTIZED_TYPES)
def test_the_bytes_are_those_of_the_estimate(kind):
    packed = QUANTIZED_TYPES[kind](np.ones((8, 960), np.float32))
    held = sum(tensor.numpy().nbytes for tensor in (packed.codes, packed.scales)) / (8 * 960)
    assert held == pytest.approx(packed.bytes_per_value, rel=0.01)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", QUANTIZED_TYPES)
@pytest.mark.parametrize("experts", [0, 6])
def test_a_run_is_that_on_a_rounded_base_and_resumes(cli, config, tmp_path, kind, experts):
    base, out = tiny.write_model(tmp_path / "base", hidden=48, experts=experts), tmp_path / "out"
    weights = safetensors.numpy.load_file(base / "model.safetensors")
    for name in weights:
        if ("_proj" in name or "_linear" in name) and "1.self_attn.o_proj" not in name:
            weights[name] = rounded(weights[name], kind)
    coarse = shutil.copytree(base, tmp_path / "coarse")
    safetensors.numpy.save_file(weights, coarse / "model.safetensors")
    words = [config, "fine_tuning=LoRA", "modules_to_save=1.self_attn.o_proj", "adam_epsilon=1e-4"]
    words += ["batch_size=1"]
    cli("train", *words, f"model_name_or_path={coarse}", f"output_dir={tmp_path}/plain")
    words += [f"model_name_or_path={base}", f"compute_type={kind}", "recompute=true"]
    assert f"frozen projections in {kind}" in cli("train", *words, "save_steps=4")
    assert_same_run(tmp_path / "plain", out)

    last = metrics(out, "eval_loss")[-1][1]
    same, exact = (json.loads(cli("eval", *w, "--json"))["eval_loss"] for w in (words, [out]))
    assert same == pytest.approx(last, abs=1e-6) and 1e-5 < abs(exact - last) < 0.1
    whole = shutil.copytree(out, tmp_path / "whole")
    rewind(out, 4)
    assert "Resuming" in cli("train", *words)
    assert result_bytes(out) == result_bytes(whole)


def test_a_vision_model_learns(cli, config, tmp_path):
    rows, base = images.write_mixed(tmp_path), images.write_model(tmp_path / "m", "qwen3_vl")
    words = [
        f"model_name_or_path={base}",
        f"train_dataset_path={rows}",
        f"eval_dataset_path={rows}",
    ]
    cli("train", config, *words, "fine_tuning=LoRA", "compute_type=nf4")
    (_, before), (_, after) = metrics(tmp_path / "out", "eval_loss")
    assert after < before - 0.1


def test_what_cannot_be_quantised_is_refused_by_name(cli, config):
    assert "Set fine_tuning: LoRA" in cli("train", config, "compute_type=nf4", exit_code=2)
    words = [config, "fine_tuning=LoRA", "device=gpu", "nproc_per_node=2", "sharding=stage3"]
    assert "stage3 cannot divide" in cli("estimate", *words, "compute_type=wint8", exit_code=2)
    assert "wint8 and nf4 are built" in cli("train", config, "compute_type=wint4/8", exit_code=2)


def test_the_estimate_knows_it_and_offers_it(cli, config, tmp_path):
    base = tiny.write_model(tmp_path / "large")
    large = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32}
    settings = json.loads((base / "config.json").read_text()) | large
    (base / "config.json").write_text(json.dumps(settings))
    words = [config, f"model_name_or_path={base}", "fine_tuning=LoRA", "device=gpu", "--json"]
    half, eight, four = (
        json.loads(cli("estimate", *words, f"compute_type={kind}", "--memory", "7GB"))
        for kind in ("bf16", "wint8", "nf4")
    )
    for report, share in ((eight, 1 / 2), (four, 4.5 / 16)):
        assert report["parts"]["weights"] / half["parts"]["weights"] == pytest.approx(
            share, abs=0.04
        )
    assert four["fits"] and ["compute_type=nf4"] in [
        remedy["settings"] for remedy in half["remedies"]
    ]


def test_references_hold_for_one_rounding_only(cli, config, data, tmp_path):
    rows = data(random_pairs(6))
    words = ["train", config, "stage=DPO", "fine_tuning=LoRA", "save_steps=4"]
    words += [f"train_dataset_path={rows}", f"eval_dataset_path={rows}"]
    cli(*words, "compute_type=nf4")
    assert "on the unrounded base" in cli("eval", tmp_path / "out")
    rewind(tmp_path / "out", 4)
    assert "this changed: compute_type" in cli(*words, exit_code=2)
