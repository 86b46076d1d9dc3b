"""`check`, `preview`, `prepare` and `cache`, from the command line and from Python."""

import json
import pkgutil
import sys

import pytest
from support import images
from support.rows import chat, random_chats, trained_texts
from support.running import run

from erniekit import ConfigError, SFTReader, commands, load_config


def test_the_data_commands_import_no_paddle(config):
    program = (
        "import sys; from erniekit.cli.main import main\n"
        "assert not any(main([name, sys.argv[1]]) for name in ('check', 'preview', 'prepare'))\n"
        "assert not [name for name in sys.modules if name.startswith('paddle')]"
    )
    assert "Steps: 6" in run("-c", program, config, command=[sys.executable])


def test_check_lists_faults_duplicates_and_overlap(cli, config, data):
    train = data([chat("q", "a"), *[chat("q")] * 30, chat("q", "a") | {"id": 1}])
    held = data([chat("new", "b"), chat("q", "other")])
    words = [config, f"train_dataset_path={train}", f"eval_dataset_path={held}"]
    printed = cli("check", *words, exit_code=1)
    assert printed.count("no assistant turn") == 1 and f"{train}:2: " in printed
    assert "(30 rows like this: also lines 3, 4, 5, 6, ...)" in printed
    assert "fields that are not used: id" in printed
    report = json.loads(cli("check", *words, "--json", exit_code=1))
    assert [fault["line"] for fault in report["faults"]] == list(range(2, 32))
    assert report["duplicates"] == [{"row": f"{train}:32", "same_as": f"{train}:1"}]
    assert report["overlap"] == [{"row": f"{held}:2", "same_as": f"{train}:1"}]


def test_check_fails_when_no_row_is_left(cli, model, data):
    words = ["check", data([chat("q", "x" * 99)]), "--tokenizer", model, "max_seq_len=16"]
    assert "is left" in cli(*words, exit_code=1)


def test_users_text_stays_text_on_the_page_and_the_terminal(cli, model, data, tmp_path):
    text = "<script>alert(1)</script>\x1b[2J{{ 7*7 }}"
    words = [data([chat(text, text), {text: 1}], "<b>.jsonl"), "--tokenizer", model]
    printed = cli("check", *words, "--html", tmp_path / "page.html", exit_code=1)
    page = (tmp_path / "page.html").read_text()
    assert "<mark>&lt;script&gt;" in page and "{{ 7*7 }}" in page
    assert not any(part in page for part in ("<script", "<b>", "http:", "https:"))
    printed += cli("preview", *words)
    assert "\x1b" not in printed and "⟦<script>alert(1)</script>\\x1b[2J" in printed


def test_preview_lists_the_rows_that_a_step_trains(cli, config, tokenizer, data):
    rows = data(chat("q" * 30, f"line {number}") for number in range(1, 60))
    settings = [f"train_dataset_path={rows}", "gradient_accumulation_steps=2", "max_steps=99"]
    reader = SFTReader.from_config(load_config(config, settings))
    steps_before = len(reader) // 2
    reader.set_epoch(1)
    lines = {text[5:-10] for text in trained_texts(list(reader)[2:4], tokenizer)}
    printed = cli("preview", config, *settings, "--step", steps_before + 2)
    assert set(printed.splitlines()[1:]) == {f"{rows}:{line}" for line in lines}
    assert "has 6 steps" in cli("preview", config, "--step", 7, exit_code=2)


def test_prepare_accounts_for_every_row(cli, model, data, tmp_path):
    odd = [
        chat("q"),
        chat("x" * 999, "a"),
        chat("q", "a", "r", "x" * 999),
        chat("q", "a") | {"label": 0},
    ]
    words = [data(random_chats(10) + odd), "--tokenizer", model, "max_seq_len=200"]
    assert "1 row cannot be used" in cli("prepare", *words, exit_code=1)
    plan = json.loads(cli("prepare", *words, "on_error=skip", f"output_dir={tmp_path}", "--json"))
    [source] = plan["sources"]
    assert (source["rows"], source["kept"], source["trimmed"]) == (14, 11, 1)
    assert source["dropped"] == {"faulty": 1, "too_long": 1, "untrained": 1}
    assert len((tmp_path / "skipped-rows.jsonl").read_text().splitlines()) == 4


def test_no_module_hides_a_command_of_the_same_name():
    modules = {module.name for module in pkgutil.iter_modules(commands.__path__)}
    assert modules.isdisjoint(commands.__all__)


def test_check_returns_its_findings_and_prints_nothing(config, data, tmp_path, capsys):
    train = data([chat("q", "a"), chat("q"), chat("q", "a")])
    settings = load_config(config, {"train_dataset_path": str(train)})
    report = commands.check(settings, html=tmp_path / "page.html")
    assert (report.ok, report.rows, report.images) == (False, 8, 0)
    assert [fault.line for fault in report.faults] == [2]
    assert report.duplicates == [(f"{train}:3", f"{train}:1")]
    assert f"as {train}:1" in (tmp_path / "page.html").read_text()
    assert capsys.readouterr().out == ""
    with pytest.raises(ConfigError, match="read as input"):
        commands.check(settings, html=train, overwrite=True)


@pytest.mark.parametrize("stage", ["SFT", "DPO"])
def test_check_counts_the_images_of_each_row_once(
    cli, config, vision_models, data, tmp_path, stage
):
    first, second = images.draw_files(tmp_path, 2, [(32, 32), (32, 32)])
    row = chat("q", "a") if stage == "SFT" else {"prompt": "q", "chosen": "a", "rejected": "b"}
    rows = data([row | {"images": [first, second]}, row | {"images": [first]}, row])
    words = [rows, "--tokenizer", vision_models["qwen3_vl"], f"stage={stage}"]
    assert "The usable rows have 3 images.\n" in cli("check", *words)
    assert "usable rows have" not in cli("check", config)


def test_preview_returns_samples_or_the_rows_of_a_step(config, data, capsys):
    train = data([chat("q", "first"), chat("q", "second"), chat("q")])
    settings = load_config(config, {"train_dataset_path": str(train), "on_error": "skip"})
    preview = commands.preview(settings, samples=1)
    [sample] = preview.samples
    assert [run.text for run in sample.runs if run.is_trained] == ["first<|im_end|>"]
    assert (preview.step, preview.faulty_rows) == (None, 1)
    preview = commands.preview(settings, step=1)
    assert preview.step.steps == 6 and not preview.samples
    assert preview.step.rows and set(preview.step.rows) <= {f"{train}:1", f"{train}:2"}
    assert capsys.readouterr().out == ""
    with pytest.raises(ConfigError, match="has 6 steps"):
        commands.preview(settings, step=0)


def test_prepare_returns_the_plan_that_json_prints(cli, config, capsys):
    report = commands.prepare(load_config(config))
    assert capsys.readouterr().out == ""
    assert (report.steps, report.training.rows_per_epoch) == (6, 40)
    assert report.evaluation.sources[0].kept == 5 and report.skipped_rows_file is None
    plan = json.loads(cli("prepare", config, "--json"))
    assert plan["packs"] == report.training.packs
    assert list(plan) == [
        *("sources", "rows_per_epoch", "trained_tokens", "input_tokens", "computed_tokens"),
        *("sharing_saving", "packs", "pack_fill", "ranks", "samples_per_step", "packs_per_step"),
        *("steps", "steps_are_estimated", "chosen", "notes", "evaluation"),
    ]
    assert list(plan["sources"][0]) == [
        *("path", "rows", "kept", "in_other_split", "trimmed", "dropped", "rows_per_epoch"),
        *("trained_tokens", "token_share", "unused_fields"),
    ]


def test_cache_lists_the_indices_and_clears_them(config, tmp_path, capsys):
    folder = str(tmp_path / "indices")
    commands.prepare(load_config(config, {"cache_dir": folder}))
    report = commands.cache(folder)
    assert sorted(index.samples for index in report.indices) == [5, 40]
    assert report.size_bytes == sum(index.size_bytes for index in report.indices)
    assert commands.cache(folder, clear=True).index_count == 2
    assert commands.cache(folder).index_count == 0
    assert capsys.readouterr().out == ""
