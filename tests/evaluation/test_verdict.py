"""The metric that is chosen, and what is said of a run's result."""

import html
import json
import random

import pytest
from support.pupil import KNOWN, SYSTEM
from support.rows import chat, random_pairs
from support.running import metrics

from erniekit.data.tokenization.replies import Reply
from erniekit.evaluation import evaluator
from erniekit.evaluation.scoring import default_metrics
from erniekit.evaluation.verdict import Baseline, Evidence, RowScores, build_verdict


@pytest.mark.parametrize(
    ("texts", "metric"),
    [
        (["spam", "ham", "spam", "ham"], "exact_match"),
        (["0", "1", "1", "0"], "exact_match"),
        (['{"a": 1}', '```json\n{"a": 1}\n```', "[2]"], "json_fields"),
        (["12", "-3.5", "$1,200"], "number"),
        (["3,5", "2,25", "1,2345"], "exact_match"),
        (["00501", "01234", "09000"], "exact_match"),
        (["2+2=4\n#### 4", "So it is $\\boxed{7}$."], "number"),
        (["Paris", "New York", "2024-05-01"], "exact_match"),
        (["Two years.", "Only as a business.", "Yes, to all of Europe."], "rouge_l"),
        (["See [1] for 2 more", "We open at 9"], "rouge_l"),
        (["可以寄到欧洲各国。", "两年。"], "rouge_l"),
    ],
)
def test_the_metric_suits_the_references(texts, metric):
    assert default_metrics(list(map(Reply.plain, texts)), has_images=False)[0] == metric


def classified(references, before, after, **more):
    def scores(answers):
        return [float(said == meant) for said, meant in zip(answers, references)]

    commonest = max(references, key=references.count)
    scored = RowScores(
        metric="exact_match",
        lower_is_better=False,
        before=scores(before),
        after=scores(after),
        baseline=Baseline(
            commonest, scores([commonest] * len(references)), len({*references}) == 1
        ),
    )
    figures = {"before": {"eval_loss": 9}, "after": {"eval_loss": 1}, "rows": len(references)}
    return build_verdict(
        Evidence(scored=scored, predictions=after, classes={*references}, **figures | more)
    )


def test_a_classifiers_scores_decide_the_outcome():
    truth, nonsense = [*"a" * 14, *"bbbccc"], "?" * 20
    good = classified(truth, nonsense, truth)
    assert str(good) == (
        "Verdict: The model got better. It gets 20 of 20 held-out rows right (100%), and got "
        "0 (0%) before."
    )
    lazy = classified(truth, nonsense, "a" * 20, likely_causes=["Set this."])
    assert lazy.outcome == "not_learned" and lazy.is_a_failure and lazy.advice == ["Set this."]
    assert "no better than always giving the commonest answer, 'a', which gets 14" in str(lazy)
    assert classified(truth, nonsense, "a" * 14 + "b" * 1 + "a" * 5).outcome == "unclear"
    assert classified(truth, truth, nonsense).outcome == "worse"
    assert classified(truth, truth, truth).outcome == "unchanged"
    stray = classified(truth, nonsense, ["Sure!", "?", *truth[2:]])
    assert "2 of its 20 answers are no class at all, such as 'Sure!'" in str(stray)


def test_the_advice_fits_the_result():
    def advice(truth, before, after):
        return " ".join(classified(truth, before, after).advice)

    skewed = "a" * 28 + "bc"
    assert "rarer classes" in advice(skewed, "?" * 30, "a" * 30)
    assert advice(skewed, "?" * 30, skewed) == "More held-out rows would tell a change from chance."
    assert advice("ab" * 9, "ab" * 9, "ab" * 9).endswith("already. Hold out harder ones.")
    assert "More held-out rows" in advice("abab", "abab", "????")


def test_a_tie_is_not_an_answer_that_was_right_already():
    scored = RowScores(
        metric="exact_match",
        lower_is_better=False,
        before=[0.5] * 2,
        after=[1.0] * 2,
        baseline=None,
    )
    verdict = build_verdict(Evidence(scored=scored, rows=2, before={}, after={}))
    assert verdict.advice == ["More held-out rows would tell a change from chance."]


def test_guessing_is_seldom_called_better():
    generator, outcomes = random.Random(0), []
    for _ in range(300):
        truth, before, after = (generator.choices("abcd", k=40) for _ in range(3))
        outcomes.append(classified(truth, before, after).outcome)
    assert outcomes.count("better") <= 3


def test_a_lower_distance_is_better():
    scored = RowScores(
        metric="edit_distance", lower_is_better=True, before=[1] * 9, after=[0.2] * 9
    )
    losses = {"before": {"eval_loss": 2}, "after": {"eval_loss": 3}}
    verdict = build_verdict(Evidence(scored=scored, rows=9, **losses))
    assert verdict.outcome == "better" and "loss rose from 2.000 to 3.000" in str(verdict)


@pytest.mark.parametrize(
    ("after", "rows", "outcome"),
    [
        (1, 9, "better"),
        (1, 2, "unclear"),
        (1.999, 9, "unchanged"),
        (3, 9, "worse"),
        (3, 2, "unchanged"),
    ],
)
def test_without_answers_the_loss_decides(after, rows, outcome):
    evidence = Evidence(before={"eval_loss": 2}, after={"eval_loss": after}, rows=rows)
    assert build_verdict(evidence).outcome == outcome


@pytest.fixture
def classes(model, data, tmp_path):
    """A command for a task that the tiny model can learn: the class is the last word's."""
    words = {"cat": "<a>", "dog": "b", "red": "c"}
    rows = [{"text": f"{n} {w}", "label": c} for n in range(14) for w, c in words.items()]
    files = f"train_dataset_path={data(rows[12:])}", f"eval_dataset_path={data(rows[:12])}"
    return ["train", f"model_name_or_path={model}", *files, f"output_dir={tmp_path / 'out'}"]


def test_a_run_that_learns_ends_by_saying_so(cli, classes, tmp_path):
    printed = cli(*classes, "fine_tuning=Full", "learning_rate=1e-2", "disable_tqdm=true")
    assert "eval_metrics=exact_match max_new_tokens=16" in printed
    (_, before), (_, after) = metrics(tmp_path / "out", "eval_exact_match")
    assert before == 0 and after > 0.8
    sentence = f"The model got better. It gets {after * 12:.0f} of 12 held-out rows right"
    assert printed.splitlines()[-1].startswith(f"Verdict: {sentence}")
    page = (tmp_path / "out/report.html").read_text()
    assert page.index(sentence) < page.index("<h2>")


def test_held_out_rows_of_one_class_show_nothing(cli, classes, data):
    rows = [{"text": str(n), "label": "a"} for n in range(16)]
    files = f"train_dataset_path={data(rows[:8])}", f"eval_dataset_path={data(rows[8:])}"
    printed = cli(*classes, *files, "fine_tuning=Full", "learning_rate=1e-2", "max_steps=20")
    assert "not clear whether the model got better. It gets 8 of 8" in printed
    assert "What to try: Hold out rows with other answers too.\n" in printed


def test_a_run_that_does_not_learn_says_why_and_what_to_set(cli, classes, tmp_path):
    printed = cli(*classes, "batch_size=1", "learning_rate=5e-5", "disable_tqdm=true")
    verdict = printed[printed.index("Verdict: ") :]
    page = html.unescape((tmp_path / "out/report.html").read_text().partition("<h2>")[0])
    for text in (verdict, page):
        assert "did not learn" in text and "12 of its 12 answers are no class at all" in text
        assert "commonest answer, '<a>', which gets 4 (33%)" in text
        assert "samples_per_step=2" in text and "learning_rate=0.001" in text
    assert "<a>" not in (tmp_path / "out/report.html").read_text()


def test_classes_that_are_misspelled_or_never_trained_are_named(cli, config, data):
    def labelled(*labels):
        return data([{"text": f"t{n}", "label": label} for n, label in enumerate(labels)])

    clean = ["Late fee", "A+", "A-"] * 6
    trained, held_out = labelled(*clean, "late_fee."), labelled("a+", "A-", "Other", "Other")
    words = [config, f"train_dataset_path={trained}", f"eval_dataset_path={held_out}"]
    for printed in (cli("check", *words), cli("train", *words, "max_steps=1")):
        assert (
            f"2 rows, such as {trained}:19: 'late_fee.' for 'Late fee', 'a+' for 'A+'." in printed
        )
        assert f"class of 2 held-out rows, such as {held_out}:3, so the" in printed
    words = [f"{split}_dataset_path={labelled(*clean)}" for split in ("train", "eval")]
    assert "Warning" not in cli("check", config, *words)


def test_other_runs_have_a_verdict_too(cli, config, data, tmp_path):
    def verdict(*words):
        printed = cli("train", config, *words, "overwrite_output_dir=true", "disable_tqdm=true")
        return printed[printed.index("Verdict: ") :]

    assert "eval_split=0.1" in verdict("eval_dataset_path=")
    assert "On 5 held-out rows, the loss went" in verdict("eval_metrics=none")
    assert not metrics(tmp_path / "out", "answers")
    pairs = [f"{split}_dataset_path={data(random_pairs(6))}" for split in ("train", "eval")]
    said = verdict("stage=DPO", *pairs)
    assert "has the higher reward" in said and "prompts of 6 held-out rows are in the" in said


def test_a_chosen_metric_answers_a_bounded_sample(cli, pupil, data, monkeypatch):
    monkeypatch.setattr(evaluator, "_MAX_ANSWERS", 40)
    rows = [chat(q, KNOWN[q], system=SYSTEM) for q in ("red?", "sat?") for _ in range(30)]
    words = ["eval", pupil, f"eval_dataset_path={data(rows)}", "--json"]
    chosen = json.loads(cli(*words))
    assert chosen["answers"] == 40 and chosen["classes"].keys() == {"yes", "no"}
    assert chosen["eval_exact_match"] == 1
    assert json.loads(cli(*words, "eval_metrics=exact_match"))["answers"] == 60
