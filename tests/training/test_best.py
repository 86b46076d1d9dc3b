"""The best step: named, kept, loaded, and waited for, also across a stop."""

import json
import shutil

import pytest
from support.rows import chat
from support.running import metrics, result_bytes, rewind, run_all, write_config

from erniekit import Interrupted, load_config, train

KEEPING = ["load_best_model_at_end=true", "save_total_limit=1"]


@pytest.fixture
def overfits(config, data):
    """Its held-out loss falls, and then rises."""
    rows = {"train": [chat("a", "the cat sat")], "eval": [chat("a", "the dog sat")]}
    words = [f"{split}_dataset_path={data(content)}" for split, content in rows.items()]
    words += ["max_steps=16", "eval_steps=2", "learning_rate=3e-2", "lr_scheduler_type=constant"]
    return write_config(config, **load_config(config, words).flat())


def best_of(out, key="eval_loss", choose=min):
    return choose(metrics(out, key)[1:], key=lambda point: point[1])


def checkpoints(out):
    return sorted(int(path.name.partition("-")[2]) for path in out.glob("checkpoint-*"))


def test_the_best_step_is_named_and_can_be_kept(cli, overfits, tmp_path):
    out = tmp_path / "out"
    printed = cli("train", overfits)
    step, loss = best_of(out)
    assert 2 <= step <= 10 and f"The best loss was {loss:.4f}, at step {step}." in printed
    assert checkpoints(out) == []
    last = result_bytes(out)
    words = ["metric_for_best_model=eval_loss", "save_steps=2", "overwrite_output_dir=true"]
    assert f"{out}/checkpoint-{step}" in cli("train", overfits, *words)
    assert checkpoints(out) == [step, 16] and result_bytes(out) == last


@pytest.mark.parametrize("tuning", ["Full", "LoRA"])
def test_the_result_is_the_best_step(cli, overfits, tmp_path, tuning):
    out, words = tmp_path / "out", [f"fine_tuning={tuning}"]
    cli("train", overfits, *words, f"output_dir={tmp_path}/last")
    # An adapter learns too slowly to overfit, so its "best" is its worst.
    if tuning == "LoRA":
        words.append("greater_is_better=true")
    result = train(load_config(overfits, [*words, *KEEPING]))
    step, loss = best_of(out, choose=max if tuning == "LoRA" else min)
    assert step < 16 == result.steps and checkpoints(out) == [step]
    assert (result.metrics["best_step"], result.metrics["eval_loss"]) == (step, loss)
    assert json.loads(cli("eval", out, "--json"))["eval_loss"] == pytest.approx(loss, abs=1e-4)
    assert metrics(out) == metrics(tmp_path / "last")
    cli("train", overfits, words[0], f"max_steps={step}", f"output_dir={tmp_path}/short")
    assert result_bytes(out) == result_bytes(tmp_path / "short")


def test_a_metric_chooses_in_its_own_direction(cli, overfits, tmp_path):
    for name, choose in (("edit_distance", min), ("rouge_l", max)):
        words = [f"eval_metrics={name}", f"metric_for_best_model={name}", "max_new_tokens=8"]
        result = train(load_config(overfits, [*words, *KEEPING, f"output_dir={tmp_path / name}"]))
        assert result.metrics["best_step"] == best_of(tmp_path / name, f"eval_{name}", choose)[0]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("scores", [[], ["eval_metrics=rouge_l", "max_new_tokens=3"]])
def test_early_stopping_ends_alike_wherever_the_run_was_stopped(cli, overfits, tmp_path, scores):
    """With metrics, a stop cuts the step's evaluation short, and the resumed run makes it up."""
    words, whole = (
        [*KEEPING, *scores, "early_stopping_patience=2", "logging_steps=5"],
        tmp_path / "out",
    )
    printed = cli("train", overfits, *words)
    step, _ = best_of(whole)
    assert f"Stopping early, at step {step + 4} of 16" in printed
    assert metrics(whole)[-1][0] == metrics(whole, "eval_loss")[-1][0] == step + 4
    assert "already finished" in cli("train", overfits, *words)

    config = load_config(overfits, [*words, f"output_dir={tmp_path}/broken"])
    for _ in range(step + 3):
        with pytest.raises(Interrupted):
            train(config, [lambda event: event.kind == "step" and event.stop()])
    assert train(config).steps == step + 4
    for _ in range(2):
        assert result_bytes(tmp_path / "broken") == result_bytes(whole)
        for key in ("loss", "eval_loss", "best_step"):
            assert metrics(tmp_path / "broken", key) == metrics(whole, key)
        rewind(tmp_path / "broken", 99)  # As if killed just before the result.
        train(config)


def test_a_run_that_was_killed_after_its_patience_ran_out_takes_no_step(cli, overfits, tmp_path):
    out, words = tmp_path / "out", [*KEEPING, "early_stopping_patience=1", "save_steps=2"]
    cli("train", overfits, *words)
    curve, result = metrics(out), result_bytes(out)
    rewind(out, 99)
    cli("train", overfits, *words)
    assert (metrics(out), result_bytes(out)) == (curve, result)


def test_a_stop_in_the_last_evaluation_loses_nothing(overfits, tmp_path):
    config = load_config(overfits, ["eval_metrics=rouge_l", "max_new_tokens=3", "max_steps=3"])
    with pytest.raises(Interrupted, match="step 3 of 3"):
        train(config, [lambda event: event.step == 3 and event.stop()])
    train(config)
    assert [step for step, _ in metrics(tmp_path / "out", "eval_rouge_l")] == [0, 2, 3]


def test_a_lost_best_checkpoint_is_named(cli, overfits, tmp_path):
    out, words = tmp_path / "out", [*KEEPING, "save_steps=12"]
    cli("train", overfits, *words)
    rewind(out, 12)
    shutil.rmtree(out / f"checkpoint-{best_of(out)[0]}")
    assert "the best so far, is missing or damaged" in cli("train", overfits, *words)
    assert metrics(out, "best_step")[0][1] > 12


@pytest.mark.slow
def test_two_ranks_agree_on_the_best_also_by_a_metric_that_varies(cli, overfits, tmp_path):
    words = ["train", overfits, *KEEPING, "early_stopping_patience=2"]
    cli(*words)
    (tmp_path / "noisy.py").write_text("import random\ndef luck(*_):\n    return random.random()")
    by_luck = ["eval_metrics=noisy.py:luck", "metric_for_best_model=luck", "max_new_tokens=1"]
    by_luck = ["train", overfits, *KEEPING, *by_luck, "output_dir=luck"]
    run_all([[*words, "output_dir=ranks"], by_luck], 2, cwd=tmp_path)
    assert metrics(tmp_path / "ranks", "best_step") == metrics(tmp_path / "out", "best_step")
    loss = json.loads(cli("eval", tmp_path / "ranks", "--json"))["eval_loss"]
    assert loss == pytest.approx(best_of(tmp_path / "ranks")[1], abs=1e-4)
    best, _ = best_of(tmp_path / "luck", "eval_luck", max)
    assert metrics(tmp_path / "luck", "best_step") == [(16, best)]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["early_stopping_patience=2"], "Set eval_steps"),
        (["load_best_model_at_end=true", "eval_dataset_path="], "Set eval_dataset_path"),
        (["metric_for_best_model=rouge_l"], "add it to eval_metrics"),
    ],
)
def test_what_cannot_be_followed_is_refused(cli, config, words, named):
    assert named in cli("train", config, *words, exit_code=2)
