"""A classifier's report beside scikit-learn's, and through `train`, `eval` and `predict`."""

import json
import random

import numpy as np
import pytest
from sklearn import metrics as sklearn
from support.rows import chat
from support.running import metrics, run

from erniekit import SFTReader
from erniekit.data.tokenization.replies import Reply
from erniekit.evaluation import examples
from erniekit.evaluation.metrics import Pair
from erniekit.evaluation.scoring import AnsweredRow, Scoring
from erniekit.evaluation.verdict import format_table, metric_tables

CLASSES = ["no", "yes", "猫<b>"]


@pytest.fixture
def classifier(config, data):
    """The words of a run whose rows' first word tells their class."""
    rows = [chat(f"{'abc'[n % 3]} {n}", CLASSES[n % 3]) for n in range(36)]
    files = [f"train_dataset_path={data(rows[:27])}", f"eval_dataset_path={data(rows[27:])}"]
    return [config, *files, "eval_metrics=null", "max_new_tokens=12"]


@pytest.mark.parametrize("seed", range(6))
def test_the_report_equals_scikit_learns(seed):
    draw = random.Random(seed)
    names = [f"class {n}" for n in range([1, 3, 5, 5, 20, 40][seed])]
    meant = draw.choices(names, range(1, len(names) + 1), k=150)
    said = [m if draw.random() < 0.6 else draw.choice([*names[1:], "junk", ""]) for m in meant]
    sure = np.array([draw.random() ** 0.1 for _ in meant])
    pairs = [Pair(Reply.plain(f" {s}\n"), Reply.plain(m)) for s, m in zip(said, meant)]
    result = (
        Scoring(["f1"]).score([AnsweredRow("", p, True, c) for p, c in zip(pairs, sure)]).metrics
    )

    labels = list(result["classes"])
    options = {"labels": labels, "zero_division": 0}
    assert sorted(labels) == sorted(set(meant))
    assert result["eval_accuracy"] == pytest.approx(sklearn.accuracy_score(meant, said))
    *macro, _ = sklearn.precision_recall_fscore_support(meant, said, average="macro", **options)
    assert [result[f"eval_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx(
        macro
    )
    ours = [
        [c[key] for c in result["classes"].values()]
        for key in ("precision", "recall", "f1", "rows")
    ]
    np.testing.assert_allclose(
        ours, sklearn.precision_recall_fscore_support(meant, said, **options)
    )
    known = [text if text in labels else "(other)" for text in said]
    matrix = sklearn.confusion_matrix(meant, known, labels=[*labels, "(other)"])[:-1]
    rows = result["confusion_matrix"].values()
    assert [[row.get(c, 0) for c in (*labels, "(other)")] for row in rows] == matrix.tolist()
    for line in result["accuracy_by_confidence"]:
        kept = sure >= line["threshold"]
        assert line["kept"] == kept.mean()
        assert line["accuracy"] == pytest.approx(np.equal(meant, said)[kept].mean())
    shown = "\n".join(map(format_table, metric_tables(result)))
    assert ["macro", "average", "150", *(f"{value:.4f}" for value in macro)] in map(
        str.split, shown.splitlines()
    )
    assert ("confusion matrix" in shown) == (len(labels) <= 12) != ("most confused" in shown)


def test_f1_picks_the_best_step_and_the_run_reports_its_classes(cli, classifier, tmp_path):
    out, best = tmp_path / "out", ["metric_for_best_model=f1", "load_best_model_at_end=true"]
    printed = cli(
        "train", *classifier, *best, "max_steps=40", "eval_steps=10", "learning_rate=1e-2"
    )
    scores = dict(metrics(out, "eval_f1"))
    assert scores.pop(0) == 0 and max(scores.values()) > 0.5
    assert metrics(out, "best_step")[0][1] == max(scores, key=scores.get)
    page = (out / "report.html").read_text()
    for words in ("macro average", "confusion matrix", "confidence at least"):
        assert words in printed and words in page
    assert "猫&lt;b&gt;" in page and "猫<b>" not in page
    evaluated = json.loads(cli("eval", out, "--json"))
    assert evaluated["eval_f1"] == max(scores.values())

    rows = classifier[2].partition("=")[2]
    predicted = json.loads(
        cli("predict", out, rows, "-o", tmp_path / "a.jsonl", "--confidence", "--json")
    )
    for key in ("classes", "confusion_matrix", "accuracy_by_confidence"):
        assert predicted[key] == evaluated[key]


def test_auto_choices_are_the_trained_classes_wherever_the_weights_go(cli, classifier, tmp_path):
    out = tmp_path / "out"
    cli("train", *classifier, "max_steps=1", "save_steps=1", "choices=auto")
    for when in ("before", "after"):
        answers = map(json.loads, (out / f"answers-{when}.jsonl").read_text().splitlines())
        assert all(a["prediction"] in CLASSES and a["confidence"] > 1 / 3 for a in answers)
    free = json.loads(cli("eval", out, "choices=null", "--json"))["confusion_matrix"]
    assert all("(other)" in row for row in free.values())
    cli("export", out, "--include-prompts", "-o", tmp_path / "whole")
    assert "leaves out the list of classes" in cli("export", out)
    assert "猫" not in json.dumps(
        [f.read_text() for f in (out / "export").glob("[eR]*")], ensure_ascii=False
    )
    asking = ["--prompt", "q", "--choices", "auto", "--confidence"]
    for target in (out, out / "checkpoint-1", tmp_path / "whole"):
        printed = cli("chat", target, *asking)
        assert printed.splitlines()[0] in CLASSES and "Confidence: 0." in printed
    assert "no list of them" in cli("chat", out / "export", *asking, exit_code=2)
    rows = classifier[2].partition("=")[2]
    printed = cli("predict", out, rows, "-o", tmp_path / "a.csv", "--choices", "Yes, no")
    assert "not trained on 'Yes'." in printed


def test_a_constraint_that_cannot_be_enforced_stops_a_run_before_it_begins(cli, config, tmp_path):
    assert "regex: It cannot be enforced" in cli("train", config, "regex=(a", exit_code=2)
    assert not (tmp_path / "out/settings.yaml").exists()


@pytest.mark.slow
def test_two_ranks_score_choices_as_one(cli, classifier, tmp_path):
    words = ["train", *classifier, "choices=auto", "max_steps=2", "global_batch_size=2"]
    cli(*words)
    run(*words, "nproc_per_node=2", f"output_dir={tmp_path}/ranks")
    one, two = (
        [
            json.loads(line)["confidence"]
            for line in (tmp_path / name / "answers-after.jsonl").open()
        ]
        for name in ("out", "ranks")
    )
    assert one == pytest.approx(two, abs=1e-3)


def test_a_rare_class_beyond_the_sampled_rows_is_recorded(model, data, monkeypatch):
    monkeypatch.setattr(examples, "_MAX_ROWS", 20)
    answers = [*["yes", "no"] * 100, "rare", "rarer"]
    dataset = SFTReader(
        data([chat(str(n), a) for n, a in enumerate(answers)]), model
    )._loader.dataset
    assert examples.describe_answers(dataset) == {"classes": ["no", "rare", "rarer", "yes"]}
    texts = SFTReader(data([chat("q", f"<think>hm</think>{n}") for n in range(9)]), model)
    assert examples.describe_answers(texts._loader.dataset) == {"reasoning": True}
