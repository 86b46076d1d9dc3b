"""Files that the first release stored still open. Add to the fixtures; never edit them.

fixtures/v1 has three runs, stopped after step 2 of 4, on `tiny.write_model(hidden=8, layers=1)`:
`run` is LoRA, `full` is full tuning, and `dpo` is LoRA with dropout on preferences.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import tiny
from support.rows import contents
from support.running import ROOT

from erniekit import SFTReader, load_config
from erniekit.utils.files import json_digest

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "v1", tmp_path / "v1")
    monkeypatch.chdir(tmp_path / "v1")
    tiny.write_model(tmp_path / "v1/model", hidden=8, layers=1)
    return json.loads((FIXTURES / "v1/expected.json").read_text())


def test_a_version_1_checkpoint_resumes_to_the_same_adapter(cli, stored):
    assert "Resuming from run/checkpoint-2" in cli("train", "run/settings.yaml")
    resumed, expected = (
        safetensors.numpy.load_file(f"{folder}/adapter_model.safetensors")
        for folder in ("run/adapter", "adapter")
    )
    assert resumed.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(resumed[name], expected[name], atol=1e-5)


@pytest.mark.parametrize("resumes", [True, False])
@pytest.mark.parametrize("name", ["dpo", "full"])
def test_a_version_1_run_ends_as_it_did(cli, stored, name, resumes):
    """From the start, this also fixes the adapters' first values and the dropout for a seed."""
    output = name if resumes else "anew"
    assert ("Resuming" in cli("train", f"{name}/settings.yaml", f"output_dir={output}")) == resumes
    [result] = Path(output).glob("*/*model.safetensors")
    ours, expected = map(safetensors.numpy.load_file, (result, f"results/{name}.safetensors"))
    assert ours.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(ours[key], expected[key], atol=1e-4)


def test_a_version_1_adapter_gives_the_same_loss(cli, stored):
    shutil.copytree("adapter", "run/adapter")
    result = json.loads(cli("eval", "run/settings.yaml", "--json"))
    assert result["eval_loss"] == pytest.approx(stored["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("name", ["run", "full", "dpo"])
def test_a_version_1_checkpoint_is_a_model(cli, stored, name):
    cli("train", f"{name}/settings.yaml", "output_dir=anew", "save_steps=2", "save_total_limit=9")
    old, new = (cli("eval", f"{folder}/checkpoint-2", "--json") for folder in (name, "anew"))
    assert json.loads(old)["eval_loss"] == pytest.approx(json.loads(new)["eval_loss"], abs=1e-4)


def test_a_version_1_note_still_knows_its_base(cli, stored):
    shutil.copy("erniekit.json", shutil.copytree("adapter", "run/adapter"))
    cli("eval", "run/settings.yaml")
    tiny.write_model(Path("model"), seed=1, hidden=8, layers=1)
    assert "its base has changed (weights)" in cli("eval", "run/settings.yaml", exit_code=2)


def test_a_version_1_reader_state_gives_the_same_batches(stored):
    reader = SFTReader.from_config(load_config("run/settings.yaml"))
    reader.load_state_dict(stored["reader_state"])
    assert json_digest(contents(reader)) == stored["remaining_batches"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_state_goes_on_in_its_own_version_of_the_plan(tmp_path, monkeypatch, version):
    """The data has both things that 1 and 2 differ in: a deep tree, and a held-out row's copy."""
    monkeypatch.chdir(FIXTURES / "plans")
    stored = json.loads(Path(f"state-{version}.json").read_text())
    folder, state = tiny.write_tokenizer(tmp_path, tiny.FORGETFUL), stored["state"]
    for _ in range(2):  # The state that it writes after a restore is of that version too.
        reader = SFTReader(["deep.jsonl", "part.jsonl"], folder, max_seq_len=800, eval_split=0.2)
        reader.load_state_dict(state)
        state, rest = reader.state_dict(), contents(reader)
        reader.set_epoch(1)
        assert json_digest(rest + contents(reader)) == stored["remaining_batches"]


def test_the_plan_order_is_fixed(cli, stored):
    mix = ["train_dataset_path=rows.jsonl,./rows.jsonl", "train_dataset_prob=1,2", "max_steps=99"]
    for step, printed in stored["steps"].items():
        assert cli("preview", "run/settings.yaml", *mix, "--step", step) == printed
