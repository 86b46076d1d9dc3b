import json
import math
import shutil

import pytest
from peer import cases
from support.rows import random_pairs
from support.running import metrics, result_bytes


@pytest.fixture
def dpo(config, data):
    rows = data(cases.PAIRS)
    return [config, "stage=DPO", f"train_dataset_path={rows}", f"eval_dataset_path={rows}"]


@pytest.mark.parametrize("setting", cases.DPO_VARIANTS)
def test_losses_equal_trl(cli, dpo, tmp_path, setting):
    cases.write_policy_and_reference(tmp_path / "out/model", tmp_path / "reference")
    words = [*dpo, f"model_name_or_path={tmp_path}/reference", setting, "--json"]
    ours, theirs = json.loads(cli("eval", *words)), cases.golden("dpo")[setting]
    assert abs(ours["eval_reward_margin"]) > 0.01
    assert ours["eval_loss"] == pytest.approx(theirs["eval_loss"], abs=1e-4)
    if "ipo" not in setting:
        assert ours["eval_reward_margin"] == pytest.approx(theirs["eval_rewards/margins"], abs=1e-4)
        assert ours["eval_reward_accuracy"] == pytest.approx(theirs["eval_rewards/accuracies"])


def test_other_losses_follow_their_formulas(cli, dpo, config, data, tmp_path):
    [pair] = random_pairs(1)

    def scores():
        """Each side's log-probability and length, from the SFT loss."""
        for side in ("chosen", "rejected"):
            rows = data([{"prompt": pair["prompt"], "completion": pair[side]}])
            result = json.loads(cli("eval", config, f"eval_dataset_path={rows}", "--json"))
            yield -result["eval_loss"] * result["trained_tokens"], result["trained_tokens"]

    def loss(*settings):
        words = [*dpo, f"eval_dataset_path={data([pair])}", *settings, "--json"]
        return pytest.approx(json.loads(cli("eval", *words))["eval_loss"], abs=1e-4)

    def softplus(value):
        return math.log1p(math.exp(value))

    (old_good, good_length), (old_bad, bad_length) = scores()
    cli("train", *dpo)
    (good, _), (bad, _) = scores()
    margin = 0.1 * (good - old_good - bad + old_bad)
    assert loss("label_smoothing=0.2") == 0.8 * softplus(-margin) + 0.2 * softplus(margin)
    lead = good / good_length - bad / bad_length
    assert loss("loss_type=simpo", "beta=2", "simpo_gamma=1") == softplus(1 - 2 * lead)
    lead = (good - old_good) / good_length - (bad - old_bad) / bad_length
    assert loss("normalize_logps=true") == softplus(-0.1 * lead * (good_length + bad_length) / 2)


def test_training_starts_at_log_two_and_resumes_exactly(cli, dpo, tmp_path):
    words = [*dpo, "fine_tuning=LoRA", "lora_dropout=0", "max_steps=12", "save_steps=5"]
    cli("train", *words)
    out = tmp_path / "out"
    assert metrics(out)[0][1] == pytest.approx(math.log(2), abs=1e-6)
    assert (
        metrics(out, "eval_reward_accuracy")[-1][1] > 0.9
        and metrics(out, "reward_margin")[-1][1] > 0
    )
    whole = shutil.copytree(out, tmp_path / "whole")
    for name in ("adapter", "checkpoint-10"):
        shutil.rmtree(out / name)
    assert "Resuming from" in cli("train", *words)
    assert result_bytes(out) == result_bytes(whole)
    assert metrics(out, "eval_loss") == metrics(whole, "eval_loss")
