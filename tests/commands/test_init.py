"""`erniekit init --data`: from a user's file to a config that trains."""

import json

import pytest
import yaml
from support import images
from support.rows import chat, random_judged, random_pairs
from support.running import metrics

from erniekit import commands, load_config

WORDS = ("cat", "dog", "red")


@pytest.fixture
def written(cli, tmp_path):
    def init(file, *words):
        cli("init", tmp_path / "job", "--data", file, *words)
        [config] = (tmp_path / "job").iterdir()
        return yaml.safe_load(config.read_text(encoding="utf-8"))

    return init


def table(path, header, rows):
    path.write_text("\n".join([header, *rows]) + "\n", encoding="utf-8")
    return path


def test_the_config_trains_from_anywhere_and_scores(cli, model, written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{n},{WORDS[n % 3]},the {n} sat" for n in range(20)]
    table(tmp_path / "my, rows.csv", "id,Topic,Message: text", rows)
    settings = written("my, rows.csv", "--model", model, "max_steps=2")
    assert settings["columns"] == {"prompt": "Message: text", "completion": "Topic"}
    assert len(settings) <= 8 and "learning_rate" not in settings
    monkeypatch.chdir(model)
    assert "4 held-out rows" in cli("train", tmp_path / "job/train.yaml")
    assert len(metrics(tmp_path / "job/output", "eval_exact_match")) == 2
    assert "overwritten" in cli("init", tmp_path / "job", "--data", "x.csv", exit_code=2)


@pytest.mark.parametrize(
    ("rows", "stage", "metric"),
    [
        ([{"text": f"t{n}", "label": n % 2} for n in range(9)], None, "exact_match"),
        ([{"question": "q", "answer": f"It is cat {n}."} for n in range(9)], None, "rouge_l"),
        ([chat("q", json.dumps({"n": n})) for n in range(9)], None, "json_fields, exact_match"),
        ([chat("q", f"So. #### {n}") | {"label": 1} for n in range(9)], None, "number"),
        (random_pairs(9), "DPO", None),
        (random_judged(9), "KTO", None),
        ([{"text": f"t{n}", "url": "u"} for n in range(9)], "PT", None),
    ],
)
def test_the_stage_and_the_metric_suit_the_rows(cli, model, data, written, rows, stage, metric):
    settings = written(file := data(rows), "--model", model)
    assert (settings.get("stage"), settings.get("eval_metrics")) == (stage, metric)
    assert "columns" not in settings and settings["eval_split"] == 0.2
    assert "9 rows: 0 faults" in cli("check", file.parent / "job/train.yaml")


def test_rows_with_images_get_a_vision_model(written, tmp_path):
    assert "VLM" in written(images.write_mixed(tmp_path, "SFT"))["model_name_or_path"]


@pytest.mark.parametrize(("header", "rows"), [("Art,Betreff", 4000), ("message_type,sms", 20)])
def test_a_column_of_classes_is_the_answer_even_if_it_comes_first(written, tmp_path, header, rows):
    file = table(tmp_path / "a.csv", header, [f"{WORDS[n % 3]},t{n}" for n in range(rows)])
    settings = written(file)
    assert settings["columns"] == dict(zip(("completion", "prompt"), header.split(",")))
    assert settings["eval_split"] == min(0.2, 200 / rows)


def test_a_table_without_a_header_is_not_guessed_at(cli, tmp_path):
    file = table(tmp_path / "a.csv", "the cat,cat", [f"t{n},{WORDS[n % 3]}" for n in range(9)])
    assert "no header" in cli("init", tmp_path / "job", "--data", file, exit_code=1)


def test_a_label_that_is_no_judgement_is_the_users_choice(cli, written, tmp_path):
    file = table(tmp_path / "a.csv", "question,answer,label", [f"q,a,{n % 3}" for n in range(9)])
    assert "add columns=label:" in cli("init", tmp_path / "job", "--data", file, exit_code=1)
    assert "stage" not in written(file, "columns=label:")


def test_ambiguous_columns_are_the_users_choice(cli, written, tmp_path):
    file = table(tmp_path / "a.csv", "text,queue,priority", ["a,b,c"] * 3)
    printed = cli("init", tmp_path / "job", "--data", file, exit_code=1)
    assert "a.csv:2" in printed and "columns=prompt:text,completion:priority" in printed
    assert "PT" not in printed and not (tmp_path / "job").exists()
    assert "'prompt:{A} {B}'" in printed
    settings = written(file, "columns=prompt:{text} {priority},completion:queue")
    assert settings["columns"] == {"prompt": "{text} {priority}", "completion": "queue"}


def test_what_cannot_be_read_writes_nothing(cli, written, tmp_path):
    job, file = tmp_path / "job", tmp_path / "a.csv"
    assert "no data file" in cli("init", job, "--data", file, exit_code=2)
    assert "Add --data" in cli("init", job, "--model", "m", exit_code=2)
    assert "no rows" in cli("init", job, "--data", table(file, "text,label", []), exit_code=1)
    file.write_bytes("text,label\n你好,问候\n再见,告别\n".encode("gb18030"))
    assert "encoding" in cli("init", job, "--data", file, exit_code=1) and not job.exists()
    assert written(file, "encoding=gb18030")["encoding"] == "gb18030"


def test_init_returns_the_files_that_it_wrote_and_prints_nothing(model, data, tmp_path, capsys):
    result = commands.init(tmp_path / "job", data=data(random_pairs(9)), model=model, max_steps=2)
    assert result.files == [tmp_path / "job/train.yaml"]
    assert (result.survey.rows, result.survey.stage) == (9, "DPO")
    assert load_config(result.files[0]).finetuning.max_steps == 2
    assert tmp_path / "starter/configs/sft.yaml" in commands.init(tmp_path / "starter").files
    assert capsys.readouterr().out == ""
