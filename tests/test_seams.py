"""The examples of docs/architecture.md, added to a copy of the package as the page says."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
from peer import cases
from support import tiny
from support.running import ROOT, metrics, run

PAGE = (ROOT / "docs/architecture.md").read_text()
EXAMPLE = r"`(erniekit/\S+)`:\n\n```python\n(.*?)```\n\nIn `(\w+)`: `(.*?)`"
COMMANDS = """
import json, sys
from erniekit.cli.main import main
for words in json.loads(sys.argv[1]):
    assert main(words) == 0
"""


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """Runs a program with the copy, and returns what it printed."""
    root = tmp_path_factory.mktemp("extended")
    registry = shutil.copytree(ROOT / "erniekit", root / "erniekit") / "registry.py"
    examples = re.findall(EXAMPLE, PAGE, re.DOTALL)
    assert len(examples) == 4
    for path, code, table, line in examples:
        (root / path).write_text(code)
        opening = f"{table} = {{\n"
        registry.write_text(registry.read_text().replace(opening, f"{opening}    {line}\n"))

    def python(program, *words, cwd=root):
        paths = f"{root}:{ROOT}/tests"
        return run("-c", program, *words, command=[sys.executable], cwd=cwd, PYTHONPATH=paths)

    return python


def commands(*lists):
    return json.dumps([list(map(str, words)) for words in lists])


def test_a_family(extended, cli, config, tmp_path):
    [name] = cases.EXAMPLE_FAMILIES
    model = f"model_name_or_path={cases.with_tokenizer(name, tmp_path / name)}"
    assert "is not implemented" in cli("train", config, model, exit_code=2)
    program = f"""
import numpy, sys
from peer.cases import IDS, family_folder
from support.models import load, logits
numpy.save(sys.argv[2], logits(load(family_folder({name!r})), IDS))
"""
    verbs = commands(["train", config, model, "fine_tuning=LoRA"], ["export", tmp_path / "out"])
    extended(COMMANDS + program, verbs, tmp_path / "logits.npy")
    expected = cases.expected_arrays(cases.family_folder(name))["logits"]
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, rtol=0, atol=1e-4)
    exported = json.loads((tmp_path / "out/export/config.json").read_text())
    assert exported["architectures"] == ["MinistralForCausalLM"]


def test_a_row_format(extended, cli, model, data, tmp_path):
    (table := tmp_path / "sums.csv").write_text("Problem;Solution\n2+2?;4\n")
    rows = data([{"problem": "2+2?", "solution": "4"}])
    pairs = data([{"problem": "2+2?", "chosen": "4", "rejected": "5"}])
    common = ["--tokenizer", model]
    cli("check", rows, *common, exit_code=1)  # The cache now has an index in which it is faulty.
    verbs = [["preview", rows], ["preview", table], ["preview", pairs, "stage=DPO"]]
    verbs += [["preview", rows, "train_dataset_type=problems"]]
    printed = extended(COMMANDS, commands(*([*words, *common] for words in verbs)))
    assert printed.count("2+2?<|im_end|>\n<|im_start|>assistant\n⟦4<|im_end|>⟧") == len(verbs)


def test_a_loss(extended, config, data, tmp_path):
    [setting], rows = cases.EXAMPLE_DPO_VARIANTS, data(cases.PAIRS)
    cases.write_policy_and_reference(tmp_path / "out/model", tmp_path / "reference")
    words = [config, "stage=DPO", setting, f"model_name_or_path={tmp_path}/reference"]
    words += [f"train_dataset_path={rows}", f"eval_dataset_path={rows}"]
    # This loss is not convex, so only a small step on all rows is sure to lower it.
    step = ["max_steps=1", "gradient_accumulation_steps=4", "learning_rate=1e-5"]
    verbs = commands(
        ["train", *words, *step, f"output_dir={tmp_path}/new"], ["eval", *words, "--json"]
    )
    result = json.loads(extended(COMMANDS, verbs).splitlines()[-1])
    assert result["eval_loss"] == pytest.approx(cases.golden("dpo")[setting]["eval_loss"], abs=1e-4)
    (_, before), (_, after) = metrics(tmp_path / "new", "eval_loss")
    assert before == pytest.approx((1 + np.log(2)) / 2) and after < before


def test_a_metric(extended, pupil, data):
    rows = data([{"prompt": "sum?", "completion": text} for text in ("1+2", "IS 3", "4")])
    words = ["eval_metrics=contains", "--json"]
    verbs = [["eval", pupil, f"eval_dataset_path={rows}", "system=Be brief.", *words]]
    verbs += [["predict", pupil, rows, "-o", f"{rows}.csv", *words]]
    printed = extended(COMMANDS, commands(*verbs)).splitlines()
    assert [json.loads(s)["eval_contains"] for s in printed if s.startswith("{")] == [2 / 3] * 2


def test_additions_do_not_break_a_stored_run(extended, tmp_path):
    stored = shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1")
    tiny.write_model(stored / "model", hidden=8, layers=1)
    assert "Resuming" in extended(COMMANDS, commands(["train", "run/settings.yaml"]), cwd=stored)
