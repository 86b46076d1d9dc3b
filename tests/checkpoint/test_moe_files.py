"""The files of MoE models: both of ERNIE's layouts, `peft` adapters, and frozen bf16 weights."""

import itertools
import json

import numpy as np
import paddle
import pytest
import safetensors.numpy
from peer import cases, moe_cases
from support.models import load, logits
from support.running import metrics, result_bytes

from erniekit import ConfigError
from erniekit.checkpoint import loading, tuned_model
from erniekit.models.safetensors_io import view_as_bfloat16
from erniekit.training.trainer import Trainer

IDS = moe_cases.IDS


def stored(folder):
    files = map(safetensors.numpy.load_file, folder.glob("model*.safetensors"))
    return {name: view_as_bfloat16(array) for file in files for name, array in file.items()}


@pytest.fixture
def paddle_layout(ernie, tmp_path):
    return cases.as_paddle_layout(ernie, tmp_path / "paddle")


def test_both_of_ernies_layouts_give_the_same_logits(ernie, paddle_layout):
    weights = stored(paddle_layout)
    assert weights["ernie.layers.1.mlp.gate.weight"].shape == (16, 6)
    assert weights["ernie.layers.1.mlp.experts.5.up_gate_proj.weight"].shape == (16, 24)
    assert np.array_equal(logits(load(paddle_layout), IDS), logits(load(ernie), IDS))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_export_has_its_bases_layout_and_all_its_tensors(
    cli, ernie, paddle_layout, tmp_path, dtype
):
    for base, kind in ((ernie, "pt"), (paddle_layout, "np")):
        cli("export", base, "--output", tmp_path / kind, "--dtype", dtype)
        settings = json.loads((tmp_path / kind / "config.json").read_text())
        key = "dtype" if base is paddle_layout else "torch_dtype"
        assert {name: settings[name] for name in settings if "dtype" in name} == {key: dtype}
        ours, theirs = stored(tmp_path / kind), stored(base)
        assert ours.keys() == theirs.keys() and sum("mtp_" in name for name in ours) >= 9
        for name, array in ours.items():
            assert np.array_equal(array, theirs[name]), name
            assert array.dtype == ("float32" if ".gate." in name or "e_score" in name else dtype)
        assert cases.form(tmp_path / kind)["model.safetensors"]["format"] == kind


@pytest.mark.parametrize("tuning", ["Full", "LoRA"])
def test_either_layout_tunes_to_the_same_model(cli, ernie, paddle_layout, tmp_path, tuning):
    results = []
    for base in (ernie, paddle_layout):
        run = cases.tune(tmp_path / f"from-{base.name}", base, f"fine_tuning={tuning}")
        cli("export", run)
        results.append(logits(load(run / "export"), IDS))
        before, after = stored(base), stored(run / "export")
        same = {name for name in before if np.array_equal(before[name], after[name])}
        idle = {name for name in before if ".experts.1." in name or ".experts.5." in name}
        assert same >= idle | {name for name in before if "mtp_" in name or "e_score" in name}
        assert not any(".experts.0." in name or ".layers.1.self" in name for name in same)
    assert np.array_equal(*results)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", moe_cases.RUNS)
def test_an_adapter_is_written_and_read_as_peft_does(cli, tmp_path, name):
    family, settings = moe_cases.RUNS[name]
    base, accepted = (
        moe_cases.write_model(family, tmp_path / "base"),
        moe_cases.FOLDER / name,
    )
    expected = cases.expected_arrays(moe_cases.FOLDER)[name]
    np.testing.assert_allclose(logits(load(base, accepted), IDS)[:, :96], expected, 0, 1e-4)
    assert np.abs(logits(load(base), IDS)[:, :96] - expected).max() > 0.01

    run = cases.tune(tmp_path / name, base, "save_steps=6", "eval_split=0.2", *settings)
    assert cases.form(run / "adapter").items() >= cases.form(accepted).items()
    cli("export", run)
    trained = logits(load(base, run / "checkpoint-6"), IDS)
    for loaded in (load(base, run / "adapter"), load(run / "export")):
        np.testing.assert_allclose(logits(loaded, IDS), trained, 0, 1e-4)
    scored = json.loads(cli("eval", run, "--json"))["eval_loss"]
    assert scored == pytest.approx(metrics(run, "eval_loss")[-1][1], abs=1e-5)


def test_an_adapter_that_peft_made_loads():
    model = load(cases.family_folder("ernie4_5_moe"), moe_cases.FOLDER / "pefts")
    expected = cases.expected_arrays(moe_cases.FOLDER)["pefts"]
    np.testing.assert_allclose(logits(model, IDS), expected, 0, 1e-4)


def test_experts_that_are_stored_stacked_load_too(tmp_path):
    folder = moe_cases.write_model("qwen3_moe", tmp_path / "model")
    expected, weights = logits(load(folder), IDS), stored(folder)
    for layer, kinds in itertools.product((0, 2), (("gate", "up"), ("down",))):
        block = f"model.layers.{layer}.mlp.experts"
        parts = [
            [weights.pop(f"{block}.{n}.{kind}_proj.weight") for kind in kinds] for n in range(5)
        ]
        weights[f"{block}.{'_'.join(kinds)}_proj"] = np.stack(list(map(np.concatenate, parts)))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    assert np.array_equal(logits(load(folder), IDS), expected)


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_setting_or_config_json_turns_the_correction_bias_off(cli, ernie, tmp_path, is_stored):
    cli("export", ernie, "moe_use_aux_free=false", "--output", tmp_path / "set")
    expected = logits(load(tmp_path / "set"), IDS)
    assert np.abs(logits(load(ernie), IDS) - expected).max() > 0.01
    folder = moe_cases.write_ernie(tmp_path / "said", moe_use_aux_free=False)
    weights = {name: w for name, w in stored(folder).items() if is_stored or "e_score" not in name}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    cli("export", folder, "--output", tmp_path / "again")
    for loaded in (load(folder), load(tmp_path / "again")):
        assert np.array_equal(logits(loaded, IDS), expected)
    result = cases.tune(tmp_path / "job", folder, "fine_tuning=Full") / "model"
    assert stored(result).keys() == weights.keys()


def test_a_model_tuned_without_the_correction_bias_is_saved_without_it(ernie, tmp_path):
    run = cases.tune(tmp_path / "run", ernie, "fine_tuning=Full", "moe_use_aux_free=false")
    assert metrics(run, "idle_experts")[0][1] < 1 / 3
    biases = [array for name, array in stored(run / "model").items() if "e_score" in name]
    assert len(biases) == 2 and not np.any(biases)


@pytest.mark.parametrize(
    ("targets", "named"),
    [
        ("up_proj", "only up_proj is named"),
        ("q_proj,gate_proj", "only gate_proj"),
        ("gate", "No layer"),
    ],
)
def test_lora_targets_that_experts_cannot_have_are_refused(cli, config, ernie, targets, named):
    words = [f"model_name_or_path={ernie}", "fine_tuning=LoRA", f"lora_target_modules={targets}"]
    assert named in cli("train", config, *words, exit_code=2)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("ernie4_5_moe", {"moe_num_experts": 7}, "lacks model.layers.1.mlp.experts.6.gate_proj"),
        ("ernie4_5_moe", {"moe_num_experts": 5}, "unexpected model.layers.1.mlp.experts.5"),
        ("ernie4_5_moe", {"moe_intermediate_size": 6}, "wrong shape for model.layers.1.mlp.exp"),
        ("ernie4_5_moe", {"moe_num_experts": [6, 6]}, "describes no model"),
        ("ernie4_5_moe", {"moe_layer_interval": 0}, "describes no model"),
        ("ernie4_5_moe", {"moe_layer_end_index": 1}, "lacks model.layers.2.mlp.gate_proj"),
        ("ernie4_5_moe", {"moe_gate_act": "sigmoid"}, "moe_gate_act: sigmoid"),
        ("qwen3_moe", {"num_experts_per_tok": 6}, "chooses 6 of 5 experts"),
        ("qwen3_moe", {"decoder_sparse_step": 3}, "lacks model.layers.0.mlp.gate_proj"),
        ("granitemoe", {"num_local_experts": 3}, "wrong shape for model.layers.0.block_sparse"),
    ],
)
def test_an_unsupported_or_mismatched_config_is_refused_by_name(tmp_path, family, changes, named):
    with pytest.raises(ConfigError, match=named):
        load(moe_cases.write_model(family, tmp_path / "model", **changes))


def float32_copy(source, target):
    moe_cases.write_model(source, target)
    weights = {name: array.astype(np.float32) for name, array in stored(target).items()}
    safetensors.numpy.save_file(weights, target / "model.safetensors")
    return target


@pytest.mark.parametrize("family", ["granitemoe", "ernie4_5"])
def test_frozen_layers_stay_in_bfloat16_and_no_bit_changes(tmp_path, family, monkeypatch):
    monkeypatch.setattr(loading, "MIN_BF16_WEIGHTS", 1000 if family == "ernie4_5" else 1 << 27)
    bf16_paths, start = [], Trainer.__init__

    def spying(trainer, **parts):
        weights = parts["parallel"].model.named_parameters()
        bf16_paths.append({path for path, weight in weights if weight.dtype == paddle.bfloat16})
        start(trainer, **parts)

    monkeypatch.setattr(Trainer, "__init__", spying)
    bases = moe_cases.write_model(family, tmp_path / "a"), float32_copy(family, tmp_path / "b")
    runs = [cases.tune(base / "job", base, "recompute=true") for base in bases]
    assert result_bytes(runs[0]) == result_bytes(runs[1])
    cases.tune(tmp_path / "full", bases[0], "fine_tuning=Full")
    layers = {f"{path}.weight" for path in load(bases[0]).lora_targets()}
    assert bf16_paths == [layers, set(), set()]


def test_inference_keeps_bfloat16_weights_only_if_memory_is_short(
    ernie, tmp_path, cli, monkeypatch
):
    run = cases.tune(tmp_path / "job", ernie, "eval_split=0.2")
    roomy = load(ernie, run / "adapter")
    monkeypatch.setattr(tuned_model, "host_memory_limit", lambda _: 50_000)
    tight = load(ernie, run / "adapter")
    assert {weight.dtype for weight in roomy.parameters()} == {paddle.float32}
    assert tight.model.layers[1].mlp.experts.down_proj.weight.dtype == paddle.bfloat16
    np.testing.assert_allclose(logits(tight, IDS), logits(roomy, IDS), 0, 1e-5)
    scored = json.loads(cli("eval", run, "--json"))["eval_loss"]
    assert scored == pytest.approx(metrics(run, "eval_loss")[-1][1], abs=1e-5)
