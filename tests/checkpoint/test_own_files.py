"""erniekit replaces and deletes only what it wrote, and a failed write names its file."""

import errno
import json
import os
import shutil
import sys

import pytest
from support.images import draw_files
from support.rows import chat
from support.running import run

from erniekit.checkpoint import run_dir


def content_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name",
    [
        *("settings.yaml", "metrics.jsonl", "reader.json", "skipped-rows.jsonl", "tracking-id"),
        *("report.html", "events.jsonl", "model/orders.py", "checkpoint-1/notes.txt"),
    ],
)
def test_a_folder_with_another_programs_file_is_refused(cli, config, tmp_path, name):
    (file := tmp_path / "out" / name).parent.mkdir(parents=True)
    file.write_text('{"database": "shop"}\n')
    before = content_of(tmp_path / "out")
    for overwrite in (False, True):
        printed = cli("train", config, f"overwrite_output_dir={overwrite}", exit_code=2)
        assert name.partition("/")[0] in printed and "did not write" in printed
    assert content_of(tmp_path / "out") == before


def test_a_run_is_known_by_its_marker_file_or_by_what_earlier_releases_wrote(cli, config, tmp_path):
    cli("train", config, "max_steps=1")
    (project := tmp_path / "project/model").mkdir(parents=True)
    shutil.copy(tmp_path / "out/settings.yaml", project.parent)
    words = ["train", config, "max_steps=1", "overwrite_output_dir=true"]
    assert "did not write" in cli(*words, f"output_dir={project.parent}", exit_code=2)

    (tmp_path / "out/erniekit-run.json").unlink()
    assert "already finished" in cli(*words[:-1])
    cli(*words)
    assert json.loads((tmp_path / "out/erniekit-run.json").read_text())["charts"] == ["visualdl"]


def test_a_users_files_in_a_run_outlast_it(cli, config, tmp_path):
    out, words = tmp_path / "out", ["train", config, "save_steps=1", "save_total_limit=1"]
    theirs = ["visualdl/mine.log", "checkpoint-2-best/a", ".lock", ".a.partial-b"]
    for name in theirs:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).touch()
    cli(*words, "max_steps=2")
    (out / "checkpoint-2/notes.txt").touch()
    cli(*words, "max_steps=4")
    (out / "model/model.gguf").touch()
    printed = cli(*words, "overwrite_output_dir=true", exit_code=2)
    assert "checkpoint-2/notes.txt" in printed and "model/model.gguf" in printed

    (out / "checkpoint-2/notes.txt").unlink()
    (out / "model/config.json").write_text("{")
    assert "saved again" in cli(*words, "max_steps=4")
    cli(*words, "max_steps=1", "overwrite_output_dir=true")
    assert all((out / name).exists() for name in (*theirs, "model-kept-1/model.gguf"))


def test_a_new_run_removes_only_the_trackers_own_logs(cli, config, tmp_path):
    words = ["train", config, "max_steps=1", "fine_tuning=LoRA", "overwrite_output_dir=true"]
    cli(*words)
    [log] = (charts := tmp_path / "out/visualdl").iterdir()
    log.rename(old := charts / "vdlrecords.1.log")
    (charts / "curve.png").touch()
    cli(*words)
    assert (charts / "curve.png").exists() and not old.exists()
    (tmp_path / "out/adapter/model.safetensors").touch()
    assert "adapter/model.safetensors" in cli(*words, exit_code=2)


def test_no_output_is_an_image_code_or_a_models_file(cli, model, data, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    [image] = draw_files(tmp_path, 1, [(8, 8)])
    (tmp_path / "helper.py").write_text("TABLE = {}")
    words = ["check", data([chat("q", "a")]), "--tokenizer", base, "--overwrite", "--html"]
    for file in (tmp_path / image, tmp_path / "helper.py", base / "tokenizer_config.json"):
        before = file.read_bytes()
        assert "Choose another name" in cli(*words, file, exit_code=2)
        assert file.read_bytes() == before


def test_a_run_does_not_replace_its_own_data(cli, config, data, tmp_path):
    cli("train", config, "max_steps=1")
    answers = data([chat("q", "a")], "out/answers-after.jsonl")
    (link := tmp_path / "link.jsonl").symlink_to(answers)
    words = ["train", config, f"train_dataset_path={link}", "overwrite_output_dir=true"]
    assert "is read as input" in cli(*words, exit_code=2) and answers.exists()


def test_no_output_is_a_file_that_is_read(cli, config, data, tmp_path):
    cli("train", config, "max_steps=1")
    (folder := tmp_path / "data").mkdir()
    asked = data([chat("q", "a")], "data/asked.jsonl")
    (tmp_path / "soft.jsonl").symlink_to(asked)
    os.link(asked, tmp_path / "hard.jsonl")
    before = content_of(tmp_path)
    for source, output in [
        (folder, asked),
        (folder / "*.jsonl", tmp_path / "out/../data/asked.jsonl"),
        (tmp_path / "soft.jsonl", asked),
        (asked, tmp_path / "soft.jsonl"),
        (asked, tmp_path / "hard.jsonl"),
        (asked, tmp_path / "train.jsonl"),
        (asked, tmp_path / "eval.jsonl"),
        (asked, tmp_path / "out/metrics.jsonl"),
        (asked, tmp_path / "out/events.jsonl"),
        (asked, tmp_path / "out/answers-before.jsonl"),
        (asked, tmp_path / "out/model/new.jsonl"),
    ]:
        words = ["predict", tmp_path / "out", source, "-o", output, "--overwrite"]
        assert "Choose another name" in cli(*words, exit_code=2)
    for command in ("check", "preview"):
        for output in (config, tmp_path / "train.jsonl", tmp_path / "out/report.html"):
            cli(command, config, "--html", output, "--overwrite", exit_code=2)
    assert "belongs to the run" in cli(
        "export", config, "-o", tmp_path / "out/adapter", exit_code=2
    )
    assert content_of(tmp_path) == before


@pytest.mark.parametrize("command", ["predict", "check", "preview"])
def test_only_an_unedited_output_is_replaced_unasked(cli, model, data, tmp_path, command):
    rows, output = data([chat("q", "a")]), tmp_path / "a.csv"
    words = [command, rows, "--tokenizer", model, "--html", output]
    if command == "predict":
        words = [command, model, rows, "--max-new-tokens", 1, "-o", output]
    cli(*words)
    cli(*words)
    output.write_text(edited := output.read_text() + "Checked by Ann.\n")
    assert "--overwrite" in cli(*words, exit_code=2) and output.read_text() == edited
    cli(*words, "--overwrite")
    assert "Ann" not in output.read_text()


def test_predict_clears_its_own_leftovers_alone(cli, model, data, tmp_path):
    (folder := tmp_path / "answers").mkdir()
    words = ["predict", model, data([chat("q", "a")]), "--max-new-tokens", 1, "-o"]
    (folder / ".a[1].csv.partial-0123456789ab").touch()
    (folder / "b.csv.partial").write_text("Mine.")
    cli(*words, folder / "a[1].csv")
    assert "did not write" in cli(*words, folder / "b.csv", exit_code=2)
    assert sorted(os.listdir(folder)) == ["a[1].csv", "b.csv.partial"]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["a.xlsx", "a.jsonl", "a.csv", "my-model"])
def test_a_failed_write_is_one_line_with_the_files_name(model, data, tmp_path, name):
    # Every format escapes these, so the output is beyond the limit, and the temporary file is not.
    rows = data([chat("q", "a") | {"note": '"\x01' * 1200} for _ in range(9)])
    words = ["predict", model, rows, "--max-new-tokens", 1] if "." in name else ["export", model]
    limited = ["bash", "-c", 'ulimit -f 30; exec "$@"', "bash", sys.executable, "-m", "erniekit"]
    printed = run(*words, "-o", tmp_path / name, command=limited, exit_code=1)
    assert f"{name}: File too large" in printed.splitlines()[-1]


def test_a_folder_that_turns_read_only_is_named_with_a_fix(cli, config, monkeypatch):
    def refuse(target):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(run_dir, "atomic_folder", refuse)
    printed = cli("train", config, "save_steps=1", exit_code=1)
    assert "checkpoint-1: Permission denied" in printed and "out writable" in printed
