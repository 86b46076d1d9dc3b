"""A run's folder may come from anyone, so the code that it names runs only with --allow-code."""

import sys

import pytest
from support.rows import chat
from support.running import ROOT, run

from erniekit import Engine

CODE = """
open({mark!r}, "w").close()
from erniekit import SFTReader
class Reader(SFTReader): pass
def score(prediction, reference): return 0
"""


@pytest.mark.parametrize("setting", ["reader={}:Reader", "eval_metrics=rouge_l,{}:score"])
def test_no_command_imports_what_a_folder_names(cli, config, data, tmp_path, setting):
    file, mark, out = tmp_path / "helper.py", tmp_path / "mark", tmp_path / "out"
    setting = setting.format(file)

    def runs_code(*words, exit_code=0):
        mark.unlink(missing_ok=True)
        # The same source is run only once in a process.
        file.write_text(CODE.format(mark=str(mark)) + f"# {words!r}\n")
        printed = cli(*words, exit_code=exit_code)
        assert not exit_code or (str(file) in printed and "--allow-code" in printed)
        return mark.exists()

    assert runs_code("train", config, setting, "max_steps=1", "save_steps=1")
    predict = [data([chat("q", "a")]), "-o", tmp_path / "a.jsonl"]
    needing = [["train", out], ["eval", out], ["eval", out / "checkpoint-1"]]
    needing += [["predict", out / name, *predict] for name in ("", "model", "checkpoint-1")]
    reading = [[command, out] for command in ("check", "preview", "prepare")]
    for words in needing + reading * setting.startswith("reader"):
        assert not runs_code(*words, exit_code=2), words
    for words in reading * setting.startswith("eval") + [["export", out]]:
        assert not runs_code(*words), words
    assert not runs_code("chat", out, "--prompt", "q", "--max-new-tokens", 1)
    assert Engine(out).generate(["q"], max_new_tokens=1) and not mark.exists()

    assert not runs_code("eval", out, f"{setting.partition('=')[0]}=null")
    assert runs_code("eval", out, "--allow-code") and runs_code("eval", out, setting)
    assert runs_code("predict", out, *predict, "--allow-code")
    assert runs_code("eval", out / "settings.yaml")


@pytest.mark.slow
def test_ranks_import_nothing_from_the_working_directory(config, tmp_path):
    (tmp_path / "yaml.py").write_text("raise SystemExit('Imported.')")
    script = [sys.executable, ROOT / "tools/train.py"]
    run(config, "nproc_per_node=2", "max_steps=1", command=script, cwd=tmp_path)
    assert (tmp_path / "out/model").is_dir()
