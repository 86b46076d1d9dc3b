"""Each metric against its definition, worked out by brute force or by hand."""

import functools
import random

import pytest

from erniekit import ConfigError, FinetuningArguments, load_config
from erniekit.data.tokenization.replies import Reply
from erniekit.evaluation.metrics import Pair
from erniekit.evaluation.scoring import AnsweredRow, Scoring


def scores(name, *pairs):
    replies = [[t if isinstance(t, Reply) else Reply.plain(t) for t in pair] for pair in pairs]
    return Scoring([name]).score(
        [AnsweredRow(f"f:{n}", Pair(*pair)) for n, pair in enumerate(replies, 1)]
    )


def score(name, prediction, reference):
    return scores(name, (prediction, reference)).rows[0].get(name)


@functools.cache
def edits(a, b):
    if not (a and b):
        return len(a) + len(b)
    return min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))


@functools.cache
def common(a, b):
    if not (a and b):
        return 0
    return common(a[1:], b[1:]) + 1 if a[0] == b[0] else max(common(a[1:], b), common(a, b[1:]))


def test_edit_distance_and_rouge_l_equal_brute_force():
    draw = random.Random(0)
    for _ in range(300):
        a, b = ("".join(draw.choices("aA 猫🐈é", k=draw.randint(0, 8))) for _ in range(2))
        assert score("edit_distance", a, b) == pytest.approx(
            edits(a, b) / (max(len(a), len(b)) or 1)
        )
        a, b = (
            tuple(draw.choices(["the", "cat", "猫", "狗", "7", "кот"], k=draw.randint(1, 8)))
            for _ in range(2)
        )
        precision, recall = common(a, b) / len(a), common(a, b) / len(b)
        expected = 2 * precision * recall / ((precision + recall) or 1)
        assert score("rouge_l", " ".join(a).upper(), ", ".join(b)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "prediction", "reference", "expected"),
    [
        ("exact_match", " yes\n", "yes", 1),
        ("exact_match", "Yes", "yes", 0),
        ("rouge_l", "今天天气很好。", "今天天气不好", 5 / 6),
        ("rouge_l", "用GPU训练", "用CPU训练", 3 / 4),
        ("rouge_l", "", "a", 0),
        ("rouge_l", "👍", "👎", 0),
        ("number", "So it is $1,234.50.", "7 + 2\n#### 1234.5", 1),
        ("number", "18, not 17", "#### 18", 0),
        ("number", "It is 10-5", "5", 1),
        ("number", "a loss of -$5", "-5", 1),
        ("number", "5", "−5", 0),
        ("number", "答案是１２，３４５", "345", 1),
        ("number", "答案是-3。", "-3", 1),
        ("number", "1,2,3", "3", 1),
        ("number", "about .5", "0.50", 1),
        ("number", "none", "3", 0),
        ("number", "3", "none", None),
        ("json_fields", 'Here:\n```json\n{"b": 2.0, "a": 1, "c": 0}\n```', '{"a": 1, "b": 2}', 1),
        ("json_fields", '{"a": 1, "b": "2"}', '{"a": true, "b": 2}', 0),
        ("json_fields", '{"a": {"b": [1, 3]}}', '{"a": {"b": [1, 2]}, "c": null, "d": []}', 1 / 4),
        ("json_fields", '{"a": 1', '{"a": 1}', 0),
        ("json_fields", "[" * 99_999, "[1]", 0),
        ("json_fields", "{}", "words", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_each_metric_gives_the_expected_score(name, prediction, reference, expected):
    assert score(name, prediction, reference) == pytest.approx(expected)


def test_tool_calls_match_in_any_order_and_only_whole():
    def calling(*calls):
        return Reply(text="", tool_calls=[{"name": n, "arguments": {"x": x}} for n, x in calls])

    meant = calling(("f", 1), ("g", 2))
    said = [calling(("g", 2.0), ("f", 1)), calling(("f", 1)), calling(("f", True), ("g", 2))]
    result = scores("tool_calls", *((answer, meant) for answer in said), (meant, "no"), ("a", "b"))
    assert [row["tool_calls"] for row in result.rows] == [1, 0, 0, 0, 1]
    assert result.metrics["tables"]["tool_calls"]["no call is due"] == {"rows": 2, "accuracy": 0.5}


def test_a_table_breaks_accuracy_down_by_field():
    table = scores("json_fields", ('{"a": [{"b": 1}]}', '{"a": [{"b": 1}, {"b": 2}]}')).metrics
    assert table["tables"]["json_fields"] == {"a[].b": {"rows": 2, "accuracy": 0.5}}


def test_a_users_function_scores_rows_and_its_failures_are_reported(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "def ratio(prediction, reference):\n    return int(prediction) / int(reference)\n"
        "def alone(prediction):\n    return 1\n"
    )
    result = scores(f"{file}:ratio", ("1", "2"), ("x", "2"), ("9", "2"), ("2", "2"))
    assert result.metrics == {"eval_ratio": 1.5 / 4}
    assert "failed on 2 rows" in result.warnings[0] and "f:2: " in result.warnings[0]
    for name, words in (("alone", "raised TypeError"), ("gone", "no function")):
        with pytest.raises(ConfigError, match=words):
            Scoring([f"{file}:{name}"]).check([Reply.plain("1")])


def test_a_users_function_may_see_all_rows_at_once(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "def lead(references, predictions):\n"
        "    return sum(map(int, predictions)) - sum(map(int, references))\n"
        "def table(predictions, references):\n    return {'a': 1}\n"
    )
    result = scores(f"{file}:lead", ("1", "2"), ("0", "4"))
    assert result.metrics == {"eval_lead": -5} and result.rows == [{}, {}]
    failed = scores(f"{file}:lead", ("x", "2"))
    assert failed.metrics == {} and "lead failed, and is left out" in failed.warnings[0]
    with pytest.raises(ConfigError, match=r"not a number.*lists of texts"):
        Scoring([f"{file}:table"]).check([Reply.plain("1")])


@pytest.mark.parametrize(
    ("setting", "words"),
    [("rougeL", "Did you mean 'rouge_l'"), ("a.py:loss", "eval_loss is taken")],
)
def test_wrong_metric_names_are_refused(setting, words):
    with pytest.raises(ConfigError, match=words):
        load_config(None, {"model_name_or_path": "m", "eval_metrics": setting})


def test_a_function_that_counts_errors_fails_with_the_worst_score(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "import numpy\ndef error(said, meant):\n    return 0.25 if said else numpy.zeros(2)\n"
    )
    best = {"metric_for_best_model": "eval_error", "greater_is_better": False}
    scoring = Scoring.from_args(FinetuningArguments(eval_metrics=f"{file}:error", **best))
    pairs = [Pair(Reply.plain(said), Reply.plain("a")) for said in ("b", "")]
    rows = scoring.score([AnsweredRow("f:1", pair) for pair in pairs]).rows
    assert [(row["error"], scoring.quality(row)) for row in rows] == [(0.25, 0.75), (1, 0)]
