"""Metrics before, during and after a run, and the report."""

import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from support.models import load, logits
from support.pupil import KNOWN, ROWS, SYSTEM
from support.rows import chat, random_pairs, targets
from support.running import metrics, rewind, run

from erniekit import SFTReader

METRICS = ["eval_metrics=edit_distance,rouge_l", "max_new_tokens=6", "eval_steps=3"]


def evaluations(out):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "eval_loss" in line]


@pytest.mark.parametrize("stage", ["SFT", "DPO"])
def test_token_accuracy_equals_a_brute_force_count(cli, pupil, data, stage):
    rows = [{"prompt": q, "chosen": a + "!", "rejected": a + " no"} for q, a in KNOWN.items()]
    wanted = data([chat(row["prompt"], row["chosen"]) for row in rows])
    pairs, loaded = targets(SFTReader(wanted, pupil / "model")), load(pupil / "model")
    hits = [logits(loaded, context)[-1].argmax() == label for context, label in pairs.elements()]
    words = [
        f"stage={stage}",
        "loss_type=simpo",
        f"eval_dataset_path={data(rows) if stage == 'DPO' else wanted}",
    ]
    result = json.loads(cli("eval", pupil, *words, "--json"))
    assert 0.2 < np.mean(hits) < 1 and result["eval_token_accuracy"] == pytest.approx(np.mean(hits))


def test_eval_scores_each_source_and_the_calls_before_a_last_answer(cli, pupil, data):
    right, wrong = data(ROWS), data([chat("red?", "no"), chat("sat?", "no")])
    words = [pupil, f"eval_dataset_path={right},{wrong}", f"system={SYSTEM}"]
    words += ["eval_metrics=exact_match,tool_calls,number"]
    result = json.loads(cli("eval", *words, "--json"))
    assert (result["eval_exact_match"], result["eval_number"], result["answers"]) == (8 / 9, 1, 10)
    assert [source["eval_exact_match"] for source in result["sources"].values()] == [1, 0.5]
    assert result["tables"]["tool_calls"]["a call is due"] == {"rows": 1, "accuracy": 1}
    assert "exact_match 0.8889" in cli("eval", *words)
    assert "answers cut off" in cli("eval", *words, "max_new_tokens=3")
    assert json.loads(cli("eval", *words, "max_evaluate_steps=1", "--json"))["answers"] == 8


@pytest.mark.parametrize("stage", ["SFT", "DPO", "PT"])
def test_a_run_gives_what_predict_gives(cli, config, model, data, tmp_path, stage):
    out, rows = tmp_path / "out", random_pairs(7)
    if stage != "DPO":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    file = data(rows)
    words = [f"stage={stage}", f"train_dataset_path={file}", f"eval_dataset_path={file}", *METRICS]
    printed = cli("train", config, *words, "learning_rate=2e-2")
    curve = dict(metrics(out, "eval_edit_distance"))
    assert list(curve) == [0, 3, 6] and curve[0] != curve[6]
    for step, target in ((0, model), (6, out)):
        result = cli("predict", target, file, "-o", tmp_path / "a.csv", *words, "--json")
        assert json.loads(result)["eval_edit_distance"] == pytest.approx(curve[step])
    assert ["edit_distance", f"{curve[0]:.4f}", f"{curve[6]:.4f}"] in map(
        str.split, printed.splitlines()
    )
    assert f"Expected answer: {rows[0].get('chosen') or rows[0]['completion']}" in printed


@pytest.mark.slow
def test_three_ranks_score_as_one(cli, config, tmp_path):
    words = ["train", config, *METRICS, "global_batch_size=3"]
    cli(*words)
    run(*words, "nproc_per_node=3", f"output_dir={tmp_path}/ranks")
    for name in ("edit_distance", "rouge_l", "token_accuracy"):
        assert metrics(tmp_path / "out", f"eval_{name}") == metrics(
            tmp_path / "ranks", f"eval_{name}"
        )


def test_what_cannot_be_scored_is_refused_before_the_run(cli, config, data, tmp_path):
    assert "a JSON object" in cli("train", config, "eval_metrics=json_fields", exit_code=2)
    words = [f"{split}_dataset_path={data([{'text': 'a cat'}])}" for split in ("train", "eval")]
    assert "Plain text" in cli("train", config, *words, "stage=PT", *METRICS, exit_code=2)
    assert not (tmp_path / "out").exists()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, _):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_the_report_has_the_worst_rows_as_text_also_after_a_resume(
    cli, config, pupil, data, tmp_path
):
    out, hostile = tmp_path / "out", "<script>alert(1)</script>"
    rows = data([chat("red?", "yes"), chat("sat?", "non"), chat(f"sum? {hostile}", hostile)])
    base = shutil.copytree(pupil / "model", tmp_path / "base")
    words = ["train", config, f"model_name_or_path={base}", f"eval_dataset_path={rows}", *METRICS]
    words += [f"system={SYSTEM}", "learning_rate=1e-6", "save_steps=3"]
    cli(*words)
    page = Page(out / "report.html")
    assert "script" not in page.tags and page.tags.count("article") == 2
    assert (
        page.texts.index(f"sum? {hostile}") < page.texts.index("sat?") and "red?" not in page.texts
    )
    assert page.texts.count("no") == 2 and "non" in page.texts  # Before and after, and expected.
    assert {"loss", "token_accuracy", "edit_distance", "rouge_l", "grad_norm"} <= set(page.texts)
    assert page.tags.count("svg") == 6

    rewind(out, 3)
    (out / "report.html").unlink()
    cli(*words)
    assert Page(out / "report.html").texts == page.texts


def test_a_run_without_evaluation_has_a_report_too(cli, config, tmp_path):
    cli("train", config, "eval_dataset_path=", "max_steps=1", "learning_rate=0")
    assert any("Nothing was evaluated" in text for text in Page(tmp_path / "out/report.html").texts)


def test_the_gradients_norm_and_the_epochs_are_logged(cli, config, model, data, tmp_path):
    from support.models import inputs

    loaded, rows = load(model), data([chat("the cat", "sat")])
    [batch] = inputs(loaded, SFTReader(rows, model, max_seq_len=160))
    (-loaded(batch).mean()).backward()
    norm = np.sqrt(sum((p.grad.numpy() ** 2).sum() for p in loaded.parameters()))
    cli("train", config, f"train_dataset_path={rows}", "max_steps=1", "max_grad_norm=0")
    assert metrics(tmp_path / "out", "grad_norm") == [(1, pytest.approx(norm, rel=1e-4))]

    cli("train", config, f"output_dir={(out := tmp_path / 'long')}")
    shares = np.cumsum([count for _, count in metrics(out, "samples")]) / 40
    np.testing.assert_allclose([share for _, share in metrics(out, "epochs_done")], shares)
    assert 0.1 < metrics(out, "peak_memory_gib")[-1][1] < 64


def test_dpo_logs_each_sides_reward(cli, config, data, tmp_path):
    words = [f"{split}_dataset_path={data(random_pairs(4))}" for split in ("train", "eval")]
    cli("train", config, "stage=DPO", *words)
    last = evaluations(tmp_path / "out")[-1]
    assert last["eval_reward_chosen"] > last["eval_reward_rejected"] < 0
    assert last["eval_reward_margin"] == pytest.approx(
        last["eval_reward_chosen"] - last["eval_reward_rejected"], abs=1e-4
    )


def test_a_report_of_the_users_own_is_not_replaced(cli, config, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.html").write_text("mine")
    assert "report.html, which erniekit did not write" in cli("train", config, exit_code=2)
