"""Each loss and its gradient, as the trainer computes them, against TRL or a plain formula."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from peer import cases, loss_cases
from support.models import load
from support.running import assert_same_run, metrics, result_bytes, rewind, run_all

from erniekit import registry
from erniekit.training.trainer import Trainer

#: Each has all twelve rows in one step.
LAYOUTS = {
    "one pack": ["max_seq_len=900", "batch_size=1"],
    "a row a batch": ["packing=false", "global_batch_size=12"],
    "unshared": ["share_prefixes=false", "batch_size=2", "global_batch_size=12", "seed=5"],
}


def rows_for(settings):
    return loss_cases.JUDGED if "KTO" in settings else loss_cases.PAIRS


def test_every_loss_has_a_golden():
    named = " ".join(loss_cases.VARIANTS).split()
    assert {f"loss_type={name}" for name in registry.LOSS_TYPES} - {*named} == {"loss_type=sigmoid"}


@pytest.mark.quick_cases(len(loss_cases.CASES))
@pytest.mark.parametrize(("settings", "is_swapped"), loss_cases.CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_and_its_gradient_equal_the_golden_in_any_layout(
    cli, config, data, tmp_path, monkeypatch, layout, settings, is_swapped
):
    policy, reference = loss_cases.write_models(tmp_path, is_swapped)
    train_loop, weights = Trainer._train_loop, load(policy).state_dict()

    def from_the_policy(trainer):
        trainer.model.set_state_dict(weights)
        return train_loop(trainer)

    monkeypatch.setattr(Trainer, "_train_loop", from_the_policy)
    key, rows = loss_cases.key_of(settings, is_swapped), data(rows_for(settings))
    expected, gradients = (
        cases.golden("losses/figures")[key],
        cases.expected_arrays(loss_cases.FOLDER),
    )
    words = [config, "stage=DPO", *settings.split(), f"model_name_or_path={reference}"]
    words += [f"train_dataset_path={rows}", f"eval_dataset_path={rows}", "max_new_tokens=1"]
    words += ["max_steps=1", "learning_rate=0", "max_grad_norm=0", "adam_beta1=0"]
    cli("train", *words, *LAYOUTS[layout], f"output_dir={(out := tmp_path / layout)}")
    for name, value in expected.items():
        for prefix in ("", "eval_"):
            ours = metrics(out, prefix + name)[-1][1]
            assert ours == pytest.approx(value, rel=1e-4, abs=1e-4), prefix + name
    moments = safetensors.numpy.load_file(out / "last-step/moment1.safetensors")
    for path in loss_cases.WEIGHTS:
        theirs = gradients[f"{key} {path}"]
        assert np.linalg.norm(moments[path].T - theirs) < 1e-3 * np.linalg.norm(theirs), path


def test_the_goldens_have_a_kl_estimate_on_both_sides_of_zero():
    expected = cases.golden("losses/figures")
    low, high = sorted(expected[f"stage=KTO{way}"]["reward_kl"] for way in ("", " swapped"))
    assert low == 0 and high > 0.5


@pytest.mark.slow
def test_two_ranks_change_nothing(cli, config, data, tmp_path):
    commands = []
    settings = ("stage=KTO", "loss_type=kto_pair", "offset_alpha=1", "sft_loss_ratio=0.1")
    for number, setting in enumerate(settings):
        rows = data(rows_for(setting))
        words = ["train", config, "stage=DPO", setting, "global_batch_size=12", "max_steps=4"]
        words += [f"train_dataset_path={rows}", f"eval_dataset_path={rows}", "adam_epsilon=1e-4"]
        cli(*words, "packing=false", f"output_dir={tmp_path}/one{number}")
        commands.append([*words, f"output_dir=two{number}"])
    run_all(commands, 2, cwd=tmp_path)
    for number in range(len(commands)):
        assert_same_run(tmp_path / f"one{number}", tmp_path / f"two{number}")


@pytest.mark.parametrize("setting", ["stage=KTO", "loss_type=kto_pair"])
def test_a_loss_with_a_prepass_learns_and_resumes_exactly(cli, config, data, tmp_path, setting):
    rows, out = data(rows_for(setting)), tmp_path / "out"
    words = [config, "stage=DPO", setting, "fine_tuning=LoRA", "lora_dropout=0.1", "save_steps=2"]
    words += [f"train_dataset_path={rows}", f"eval_dataset_path={rows}", "save_total_limit=9"]
    cli("train", *words, "max_steps=9")
    (_, before), (_, after) = metrics(out, "eval_loss")
    assert before == pytest.approx(0.5) and after < 0.48
    assert json.loads(cli("eval", out, "--json"))["eval_loss"] == pytest.approx(after, abs=1e-5)
    whole = shutil.copytree(out, tmp_path / "whole")
    rewind(out, 2)
    assert "Resuming" in cli("train", *words, "max_steps=9")
    assert result_bytes(out) == result_bytes(whole)


@pytest.mark.parametrize(
    "scores",
    [
        {"chosen_rating": "7,5", "rejected_rating": "5"},
        {"Score_Delta": 2.5},
        {"margin": 2.5},
        {"src": ["q"], "tgt": [], "response": ["b", "a"], "sort": [0.5, 3]},
    ],
)
def test_a_gap_in_scores_has_several_spellings(cli, config, data, scores):
    pair = {} if "src" in scores else {"prompt": "q", "chosen": "a", "rejected": "b"}
    words = [config, "stage=DPO", "offset_alpha=1", f"eval_dataset_path={data([pair | scores])}"]
    result = json.loads(cli("eval", *words, "--json"))
    assert result["eval_loss"] == pytest.approx(np.log(1 + 2.5), abs=1e-5)


@pytest.mark.parametrize("scores", [{}, {"score_chosen": 1, "score_rejected": 2}])
def test_an_offset_needs_a_gap_in_each_row(cli, config, data, scores):
    rows = data([*loss_cases.PAIRS[:2], cases.PAIRS[2] | scores])
    words = [config, "stage=DPO", "offset_alpha=1", f"train_dataset_path={rows}", "do_eval=false"]
    assert f"{rows}:3: offset_alpha needs a gap" in cli("train", *words, exit_code=1)
    assert "Only DPO's sigmoid" in cli("train", *words, "loss_type=ipo", exit_code=2)
