import json
import sys

from support.rows import chat, random_chats, trained_texts
from support.running import run

from erniekit import SFTReader, load_config


def test_the_data_verbs_import_no_paddle(config):
    program = (
        "import sys; from erniekit.cli.main import main\n"
        "assert not any(main([verb, sys.argv[1]]) for verb in ('check', 'preview', 'prepare'))\n"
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
