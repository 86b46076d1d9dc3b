"""`erniekit compare`: its figures are `eval`'s, on rows that no run was trained on."""

import json
import re

import numpy as np
import pytest
from scipy import stats
from support import tiny
from support.rows import chat, random_chats, random_judged, random_pairs
from support.running import metrics

from erniekit import commands
from erniekit.evaluation.comparison import paired_bootstrap


@pytest.fixture
def train(cli, config, tmp_path):
    def run(name, *words):
        cli("train", config, f"output_dir={tmp_path / name}", *words)
        return tmp_path / name

    return run


def values(compared, metric):
    return [own["value"] for own in compared["metrics"][metric]]


def test_the_interval_is_scipys_paired_bootstrap():
    draw = np.random.RandomState(0)
    first = draw.normal(0, 5, 200)
    second = first + draw.normal(0.3, 1, 200)
    means = [lambda rows, s=scores: s[rows].mean() for scores in (first, second, first, first - 1)]
    _, higher, same, lower = paired_bootstrap(means, 200, lower_is_better=False)
    theirs = stats.bootstrap([second - first], np.mean, method="percentile", random_state=0)
    assert higher.interval == pytest.approx(tuple(theirs.confidence_interval), abs=0.02)
    assert [own.outcome for own in (higher, same, lower)] == ["better", "same", "worse"]
    assert paired_bootstrap(means, 200, lower_is_better=True)[1].outcome == "worse"
    assert paired_bootstrap(means, 4, lower_is_better=True)[1].interval is None


def test_runs_and_their_base_get_evals_figures(cli, train, model, data, tmp_path):
    classes = ["no", "yes", "cat"]
    rows = [chat(f"{'abc'[n % 3]} {n}<b>\x1b", classes[n % 3]) for n in range(48)]
    words = [f"train_dataset_path={data(rows[:30])}", f"eval_dataset_path={data(rows[30:])}"]
    words += ["eval_metrics=null", "max_new_tokens=8", "learning_rate=1e-2", "system=Sort."]
    short, long = train("short", *words, "max_steps=2"), train("long", *words, "max_steps=40")
    page = tmp_path / "page.html"
    compared = json.loads(cli("compare", model, short, long, "--json", "--html", page))

    for name in ("loss", "accuracy", "f1"):
        logged = [
            metrics(long, f"eval_{name}")[0],
            *(metrics(r, f"eval_{name}")[-1] for r in (short, long)),
        ]
        assert values(compared, name) == pytest.approx([value for _, value in logged], abs=1e-4)
        best = compared["metrics"][name][2]
        assert (
            best["outcome"] == "better"
            and best["interval"][0] <= best["difference"] <= best["interval"][1]
        )
    assert compared["settings"] == {"max_steps": [None, 2, 40], "warmup_steps": [None, 0, 4]}
    assert compared["curves"]["loss"] == [[], *([*map(list, metrics(r))] for r in (short, long))]
    answers = map(json.loads, (long / "answers-after.jsonl").read_text().splitlines())
    right = [a["row"] for a in answers if a["prediction"] == a["reference"]]
    changed = compared["changed_rows"][str(long)]
    assert sorted(row["row"] for row in changed["better"]) == sorted(right) and not changed["worse"]
    html = page.read_text()
    assert (
        "&lt;b&gt;" in html and "<b>" not in html and "\x1b" not in html and "<script" not in html
    )
    assert html.count("<polyline") == 2 * len(compared["curves"])

    printed = cli("compare", long, short)
    assert f"0 rows got better and {len(right)} worse" in printed and "\x1b" not in printed
    assert re.search(r"\nf1 +-0\.\d+ +-\d\.\d+ to -0\.\d+ +worse", printed)

    others = data(random_chats(6, seed=5))
    forgotten = commands.compare(model, long, eval_dataset_path=others, max_new_tokens=2)
    assert "f1" not in forgotten.metrics and forgotten.metrics["loss"][1].outcome == "worse"
    evaluated = commands.evaluate(long, eval_dataset_path=others, eval_metrics="none")
    assert forgotten.metrics["loss"][1].value == pytest.approx(
        evaluated.metrics["eval_loss"], abs=1e-4
    )


def test_rows_of_a_split_that_another_run_trained_on_are_left_out(cli, train, data, tmp_path):
    rows = data([chat(f"question {n}", f"answer {n}") for n in range(60)])
    words = [
        f"train_dataset_path={rows}",
        "eval_dataset_path=",
        "max_steps=1",
        "eval_metrics=rouge_l",
    ]
    first = train("first", *words, "eval_split=0.5")
    second = train("second", *words, "eval_split=0.5", "system=This changes every sample.")
    held_out = [
        {json.loads(line)["row"] for line in (run / "answers-after.jsonl").read_text().splitlines()}
        for run in (first, second)
    ]
    compared = commands.compare(first, second)
    assert 0 < compared.rows == len(held_out[0] & held_out[1]) < len(held_out[0])
    assert f"that {second} was trained on" in compared.warnings[0]
    assert commands.compare(first, second, system="Yet another.").rows <= compared.rows
    everything = train("all", *words)
    assert "No row is held out" in cli("compare", first, everything, exit_code=2)
    assert "trained on the prompts of 60 rows" in cli(
        "compare", first, everything, f"eval_dataset_path={rows}"
    )
    copy = data([chat("new", "row")])
    rows.unlink()
    assert "may have been trained" in cli("compare", first, second, f"eval_dataset_path={copy}")


def test_each_run_answers_under_its_own_constraint_in_either_order(train, data):
    rows = data([chat(f"question {n}", "yes") for n in range(6)])
    words = [f"eval_dataset_path={rows}", "max_steps=1", "eval_metrics=exact_match"]
    free, held = train("free", *words), train("held", *words, 'choices=["yes"]')
    for runs, expected in (((free, held), [0, 1]), ((held, free), [1, 0])):
        assert [own.value for own in commands.compare(*runs).metrics["exact_match"]] == expected


def test_preference_runs_and_plain_text_are_compared_by_their_logprobs(train, model, data):
    pairs = data(random_pairs(8))
    dpo = train(
        "dpo", "stage=DPO", f"train_dataset_path={pairs}", f"eval_dataset_path={pairs}", "beta=0.2"
    )
    margin = commands.compare(model, dpo).metrics["preference_margin"][1]
    assert 0.2 * margin.difference == pytest.approx(
        metrics(dpo, "eval_reward_margin")[-1][1], abs=1e-3
    )

    judged = random_judged(9)
    files = [f"{split}_dataset_path={data(judged)}" for split in ("train", "eval")]
    compared = commands.compare(model, train("kto", "stage=KTO", *files))
    assert compared.rows == sum(row["label"] for row in judged) and [*compared.metrics] == ["loss"]

    texts = data([{"text": f"the cat {n} " * 30} for n in range(6)])
    text = train(
        "text",
        "stage=PT",
        f"train_dataset_path={texts}",
        f"eval_dataset_path={texts}",
        "max_seq_len=64",
    )
    compared = commands.compare(model, text)
    losses = [own.value for own in compared.metrics["loss"]]
    assert losses == pytest.approx([value for _, value in metrics(text, "eval_loss")], abs=1e-4)
    assert len(compared.changed_rows[str(text)].better) == 6


def test_a_vision_run_is_compared_with_its_images(cli, run_config, qwen, tmp_path):
    cli("train", run_config, "max_steps=2")
    losses = [own.value for own in commands.compare(qwen, tmp_path / "out").metrics["loss"]]
    assert losses == pytest.approx(
        [value for _, value in metrics(tmp_path / "out", "eval_loss")], abs=1e-4
    )


def test_losses_under_two_tokenizers_are_for_the_same_text(model, data, tmp_path):
    other = tiny.write_tokenizer(tiny.write_model(tmp_path / "other"), plain=["answer"])
    settings = {"eval_dataset_path": data([chat("q", "answer")]), "eval_metrics": "none"}
    compared = commands.compare(model, other, **settings)
    ours, theirs = (commands.evaluate(folder, **settings).metrics for folder in (model, other))
    expected = theirs["eval_loss"] * theirs["trained_tokens"] / ours["trained_tokens"]
    assert compared.metrics["loss"][1].value == pytest.approx(expected, abs=1e-4)
    assert "tokenize the references differently" in compared.warnings[0]


def test_wrong_calls_are_refused_before_any_weights_load(cli, train, model, tmp_path):
    out, other = train("out", "max_steps=1"), tiny.write_model(tmp_path / "other")
    (mine := tmp_path / "mine.html").write_text("my own page")
    for words, expected in (
        ([out], "two or more"),
        ([out, out], "two or more"),
        ([model, other], "Add eval_dataset_path"),
        ([model, out, "--html", mine], "--overwrite"),
        ([model, out, "--html", tmp_path / "train.jsonl", "--overwrite"], "read as input"),
        ([model, out, "nproc_per_node=2"], "one process"),
    ):
        printed = cli("compare", *words, exit_code=2)
        assert expected in printed and "Evaluating" not in printed
