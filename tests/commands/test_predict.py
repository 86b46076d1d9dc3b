"""`erniekit predict`: any file that trains, with or without its answers."""

import csv
import gc
import json
import signal
import tracemalloc

import openpyxl
import pytest
from openpyxl.utils.escape import unescape
from support.pupil import AGENT, KNOWN
from support.rows import chat, random_chats
from support.running import finish, start, wait_for

from erniekit import ConfigError, Engine
from erniekit.commands import predict_job
from erniekit.commands.predict_file import predict as predict_file
from erniekit.commands.predict_output import PredictProgress, write_rows
from erniekit.inference.scheduler import Scheduler


def lines(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


@pytest.fixture
def predict(cli, tmp_path):
    def run(target, file, *words):
        summary = cli("predict", target, file, "-o", tmp_path / "answers.jsonl", "--json", *words)
        return lines(tmp_path / "answers.jsonl"), json.loads(summary)

    return run


def test_rows_keep_their_order_and_fields_and_are_scored(predict, pupil, data, tmp_path):
    rows = [{"id": n, "prompt": key, "completion": KNOWN[key]} for n, key in enumerate(KNOWN)]
    rows[1]["completion"] = "maybe"
    del rows[2]["completion"]
    written, summary = predict(pupil, data(rows), "--batch-size", 2)
    expected = [row | {"prediction": KNOWN[row["prompt"]]} for row in rows]
    assert written == [
        r | ({"reference": r["completion"]} if "completion" in r else {}) for r in expected
    ]
    assert (summary["rows"], summary["eval_exact_match"]) == (5, 0.75) and summary["seconds"] > 0
    assert not list(tmp_path.glob("*partial*"))
    written, summary = predict(pupil, data(rows), "eval_metrics=edit_distance,json_fields")
    assert summary["eval_edit_distance"] == 0.25 and summary["eval_json_fields"] == 1
    assert [row.get("eval_edit_distance") for row in written] == [0, 1, None, 0, 0]


def test_the_function_returns_its_result_and_prints_nothing(pupil, data, tmp_path, capsys):
    rows = data([{"prompt": key, "completion": KNOWN[key]} for key in ("red?", "sum?")])
    output, notes = tmp_path / "a.jsonl", []
    result = predict_file(pupil, rows, output, stop=" is", eval_metrics="exact_match")
    assert (result.output, result.rows, result.answers) == (output, 2, 2)
    assert result.metrics == {"eval_exact_match": 0.5}
    assert [row["prediction"] for row in lines(output)] == ["yes", "=1+2"]
    result = predict_file(pupil, rows, output, max_new_tokens=1, on_note=notes.append)
    assert (result.answers_cut_off, result.max_new_tokens) == (2, 1) and "Loading" in notes[-1]
    (config := tmp_path / "short.yaml").write_text("max_new_tokens: 2")
    assert predict_file(pupil, rows, output, config=config).max_new_tokens == 2
    assert capsys.readouterr() == ("", "")
    with pytest.raises(ConfigError, match="would replace"):
        predict_file(pupil, rows, rows, overwrite=True)
    with pytest.raises(ConfigError, match="one process"):
        predict_file(pupil, rows, output, nproc_per_node=2)


def test_without_metrics_the_references_choose_them(predict, pupil, data):
    rows = [{"prompt": key, "completion": KNOWN[key]} for key in KNOWN if "{" in KNOWN[key]]
    _, summary = predict(pupil, data(rows))
    assert summary["eval_json_fields"] == summary["eval_exact_match"] == 1


@pytest.mark.parametrize(
    ("row", "reference"),
    [
        (chat("red?"), None),
        (chat("red?", ""), None),
        (chat("red?", "a")["messages"], "a"),
        ({"conversations": [{"from": "human", "value": "red?"}]}, None),
        ({"instruction": "red?", "input": ""}, None),
        ({"instruction": "red?", "output": "a"}, "a"),
        ({"Question": "red?"}, None),
        ({"input": "red?"}, None),
        ({"src": ["red?"]}, None),
        ({"src": ["red?"], "tgt": ["a"]}, "a"),
        ([{"prompt": "red?"}], None),
        ({"contents": [{"role": "user", "parts": [{"text": "red?"}]}]}, None),
        ({"prompt": "red?", "chosen": "a", "rejected": "b"}, "a"),
        ({"prompt": "red?", "completion": "bad", "label": False}, None),
    ],
)
def test_every_format_is_read_with_and_without_its_answer(predict, pupil, data, row, reference):
    [written, _], _ = predict(pupil, data([row, row]))
    assert (written["prediction"], written.get("reference")) == ("yes", reference)


def test_reasoning_and_tool_calls_are_written_and_scored(predict, pupil, data):
    calling = AGENT | {"messages": AGENT["messages"][:2]}
    rows = data([chat("why?", "<think>other</think>Because."), calling, AGENT])
    (reasoned, call, last), summary = predict(pupil, rows, "eval_metrics=tool_calls,exact_match")
    assert (reasoned["reasoning"], reasoned["reference"]) == ("hm so", "Because.")
    assert call["prediction"] == call["reference"] and "<tool_call>" in call["reference"]
    assert last["prediction"] == "On the mat."
    assert summary["eval_tool_calls"] == summary["eval_exact_match"] == 1


def test_a_runs_columns_apply_and_a_table_needs_no_answers(
    cli, config, predict, tmp_path, prompts, tokenizer
):
    (tmp_path / "faq.csv").write_text("Message,Reply\nthe cat,sat\nthe dog,ran\n")
    words = [f"{split}_dataset_path={tmp_path}/faq.csv" for split in ("train", "eval")]
    cli("train", config, *words, "columns=prompt:Message,completion:Reply", "max_new_tokens=2")
    (tmp_path / "new.csv").write_text('New tickets\n\nmessage\n"a, b"\n\nc; d\n')
    written, summary = predict(tmp_path / "out", tmp_path / "new.csv")
    assert [list(row) for row in written] == [["message", "prediction"]] * 2
    assert [tokenizer.decode(ids) for ids in prompts[-2:]] == [
        f"user\n{q}\nassistant\n" for q in ("a, b", "c; d")
    ]
    assert "eval_exact_match" not in summary


def test_plain_text_is_continued(predict, model, data, prompts, tokenizer):
    rows = data([{"text": "a cat"}, {"prompt": "b dog", "completion": " sat"}, {"prompt": "c"}])
    written, _ = predict(model, rows, "stage=PT", "--max-new-tokens", 2)
    assert sorted(map(tokenizer.decode, prompts)) == ["a cat", "b dog", "c"]
    assert [row.get("reference") for row in written] == [None, " sat", None]


def test_faulty_rows_fail_before_loading_and_long_rows_get_an_error_field(
    cli, predict, pupil, data, tmp_path
):
    rows = data([chat("red?"), {"prompt": ""}, {"colour": "red"}, chat("x" * 5000)])
    printed = cli("predict", pupil, rows, "-o", tmp_path / "a.csv", exit_code=1)
    assert f"{rows}:2: The prompt is empty" in printed and f"{rows}:3: " in printed
    assert "Loading" not in printed and not list(tmp_path.glob("a.csv*"))
    written, _ = predict(pupil, rows, "on_error=skip")
    assert [row["prediction"] for row in written] == ["yes", None, None, None]
    assert written[2]["colour"] == "red" and "the model reads 4,096" in written[3]["error"]


def test_nothing_of_the_input_is_lost(cli, predict, pupil, data, tmp_path):
    rows = data([{"prompt": "red?", "prediction": "old", "input_prediction": "older"}])
    assert "itself" in cli("predict", pupil, rows, "-o", rows, exit_code=2)
    assert ".jsonl, .csv, .xlsx" in cli(
        "predict", pupil, rows, "-o", tmp_path / "a.txt", exit_code=2
    )
    assert "one process" in cli(
        "predict", pupil, rows, "-o", "a.csv", "nproc_per_node=2", exit_code=2
    )
    assert list(predict(pupil, rows)[0][0].values()) == ["red?", "old", "older", "yes"]
    [written], _ = predict(
        pupil, data([{"prompt": "red?", "error": "E42"}]), "eval_metrics=gone.py:f"
    )
    assert written == {"prompt": "red?", "input_error": "E42", "prediction": "yes"}


TEXTS = ["=1+2", " @x", "-2+3", "-5", "007", "#N/A", "猫\x07\r\n", "_x0041_", "🐈" * 20_000]


def test_text_stays_text_in_a_workbook(tmp_path):
    write_rows(tmp_path / "a.xlsx", [{"=a": text, "n": 10**17, "m": [1]} for text in TEXTS], [])
    header, *rows = openpyxl.load_workbook(tmp_path / "a.xlsx").active.rows
    assert [cell.value for cell in header] == ["=a", "=a (2)", "n", "m"]
    assert {cell.data_type for row in (header, *rows) for cell in row if cell.value} == {"s"}
    assert [
        unescape(row[0].value + (row[1].value or "")) for row in rows[:-2] + rows[-1:]
    ] == TEXTS[:-2] + TEXTS[-1:]
    assert [cell.value for cell in rows[0][2:]] == [str(10**17), "[1]"]


def test_no_cell_of_a_csv_is_a_formula(tmp_path):
    write_rows(tmp_path / "a.csv", [{"=a": text, "n": -1e-9} for text in TEXTS[:7]], [])
    with open(tmp_path / "a.csv", encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["\ufeff'=a", "n"] and rows[0][1] == "-1e-09"
    assert [row[0] for row in rows] == ["'=1+2", "' @x", "'-2+3", *TEXTS[3:7]]


def test_an_interrupted_job_resumes_and_another_is_refused(
    cli, predict, model, data, tmp_path, monkeypatch, prompts
):
    words = [data(random_chats(12)), "--max-new-tokens", 4, "--temperature", 1, "--batch-size", 3]
    whole, _ = predict(model, *words)
    command, step = ["predict", model, *words, "-o", tmp_path / "answers.jsonl"], Scheduler.step
    with monkeypatch.context() as patched:
        passes = iter(range(9))
        patched.setattr(
            Scheduler,
            "step",
            lambda self: (
                step(self)
                if next(passes, None) is not None
                else signal.default_int_handler(2, None)
            ),
        )
        assert "same command again" in cli(*command, exit_code=130)
    partial = tmp_path / "answers.jsonl.partial"
    done = len(lines(partial)) - 1
    partial.write_text(partial.read_text() + '{"reply": {"te')
    for other in (["--seed", 9], ["compute_type=nf4"]):
        assert "other rows, weights or settings" in cli(*command, *other, exit_code=2)
    prompts.clear()
    assert predict(model, *words)[0] == whole and 0 < done == 12 - len(prompts) < 12


@pytest.mark.slow
def test_a_killed_job_resumes(predict, model, data, tmp_path):
    words = [data(random_chats(60)), "--max-new-tokens", 30, "--batch-size", 2]
    process = start("predict", model, *words, "-o", tmp_path / "answers.jsonl")
    partial = tmp_path / "answers.jsonl.partial"
    wait_for(lambda: partial.exists() and partial.read_text().count("\n") > 4, process)
    process.kill()
    assert "Answering" in finish(process, -signal.SIGKILL)
    assert predict(model, *words)[0] == predict(model, *words[:-2])[0]


def test_too_many_faulty_rows_name_the_limit(cli, pupil, data, tmp_path, monkeypatch):
    monkeypatch.setattr("erniekit.commands.predict_job.MAX_FAULTS", 1)
    rows = data([chat("red?"), *[{"prompt": ""}] * 2])
    printed = cli("predict", pupil, rows, "-o", tmp_path / "a.csv", "on_error=skip", exit_code=1)
    assert "at most 1." in printed and "add on_error" not in printed


def test_an_override_counts_in_any_letter_case(predict, model, data):
    rows = data([chat("red?")])
    [row], _ = predict(model, rows, "MAX_NEW_TOKENS=2")
    assert 0 < len(row["prediction"]) < 40


def test_choices_and_confidence_are_the_engines_and_survive_a_resume(
    predict, cli, model, data, tmp_path, monkeypatch
):
    rows = [{"prompt": "the cat " * n, "completion": "red", "confidence": n} for n in range(1, 7)]
    questions, file = [row["prompt"] for row in rows], data(rows)
    expected = Engine(model).generate(questions, choices=["red", "a, b"], confidence=True)
    words = ["--choices", '["red", "a, b"]', "--confidence", "--batch-size", 2]
    add = PredictProgress.add

    def add_and_stop(progress, *arguments):
        add(progress, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PredictProgress, "add", add_and_stop)
        cli("predict", model, file, "-o", tmp_path / "answers.jsonl", *words, exit_code=130)
    other = ["-o", tmp_path / "answers.jsonl", "--choices", "red,blue", "--confidence"]
    assert "other rows, weights or settings" in cli("predict", model, file, *other, exit_code=2)
    written, summary = predict(model, file, *words)
    assert [row["prediction"] for row in written] == [answer.text for answer in expected]
    assert [row["confidence"] for row in written] == pytest.approx([a.confidence for a in expected])
    assert [row["input_confidence"] for row in written] == [*range(1, 7)]
    assert summary["accuracy_by_confidence"][0]["accuracy"] == summary["eval_accuracy"]
    written, summary = predict(model, file, "choices=red,sat")
    assert written[0]["confidence"] == 1 and {row["prediction"] for row in written} <= {
        "red",
        "sat",
    }


def test_a_schema_file_is_read_as_users_save_it(predict, cli, pupil, data, tmp_path):
    schema = {"type": "object", "properties": {"pet": {"const": "dög"}}, "required": ["pet"]}
    schema["additionalProperties"] = False
    wrapped = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}
    rows, file = data([{"prompt": "form?"}]), tmp_path / "schema.json"
    for value in (schema, wrapped):
        file.write_text(
            json.dumps(value, indent=4, ensure_ascii=False), "utf-8-sig", newline="\r\n"
        )
        [row], _ = predict(pupil, rows, "--json-schema", file)
        assert json.loads(row["prediction"]) == {"pet": "dög"}
    for text, words in (("{'type': 1}", "line 1 column 2"), ('{"not": {}}', "cannot be enforced")):
        file.write_text(text)
        printed = cli(
            "predict", pupil, rows, "-o", tmp_path / "b.csv", "--json-schema", file, exit_code=2
        )
        assert words in printed and "Loading" not in printed
    with pytest.raises(ConfigError, match="n: predict does not take it"):
        predict_file(pupil, rows, tmp_path / "b.csv", n=2)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx"])
def test_the_rows_of_a_large_file_are_not_held_in_memory(
    model, data, tmp_path, suffix, monkeypatch
):
    parse, size = predict_job.PredictJob._parse, 200_000
    # A parsed row has reference cycles, and Python collects those by their number, not their size.
    monkeypatch.setattr(
        predict_job.PredictJob, "_parse", lambda *given: (gc.collect(0), parse(*given))[1]
    )

    def peak(count):
        file = data([{"prompt": f"the {n}", "note": f"{n} " + "x" * size} for n in range(count)])
        tracemalloc.start()
        try:
            predict_file(model, file, tmp_path / f"{count}{suffix}", max_new_tokens=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    predict_file(model, data([{"prompt": "Imports."}]), tmp_path / f"1{suffix}", max_new_tokens=1)
    assert peak(50) - peak(10) < 40 * size / 4


def test_rows_in_several_windows_get_the_answers_of_one(predict, model, data, monkeypatch):
    file = data([{"prompt": "the cat " * n} for n in (5, 1, 4, 2, 7, 3, 6)])
    whole, _ = predict(model, file)
    monkeypatch.setattr(predict_job, "_PROMPTS_AT_ONCE", 3)
    assert predict(model, file)[0] == whole
