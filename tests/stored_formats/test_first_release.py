"""What programs and stored files of earlier releases rely on. Add to the fixtures; never edit them.

fixtures/v1 has three runs, stopped after step 2 of 4, on `tiny.write_model(hidden=8, layers=1)`:
`run` is LoRA, `full` is full tuning, and `dpo` is LoRA with dropout on preferences.
"""

import dataclasses
import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import images, tiny
from support.rows import chat, contents, random_pairs
from support.running import ROOT

import erniekit
from erniekit import (
    BaseReader,
    DPOReader,
    KTOReader,
    SFTReader,
    Source,
    TextReader,
    VisionSFTReader,
    load_config,
    train,
)
from erniekit.cli.main import COMMANDS, build_parser
from erniekit.inference.engine import Answer
from erniekit.inference.request import SamplingParams
from erniekit.utils.files import json_digest

FIXTURES = ROOT / "tests/fixtures"
ENGINE = (erniekit.Engine, erniekit.Engine.generate, erniekit.Engine.stream)
READERS = (BaseReader, SFTReader, DPOReader, TextReader, VisionSFTReader, KTOReader)


def interface(readers):
    """Every public name, argument, flag and key, with its default."""
    entries = [f"erniekit.{name}" for name in erniekit.__all__]
    for function in (*READERS, SFTReader.from_config, Source, load_config, train, *ENGINE):
        for place, parameter in enumerate(inspect.signature(function).parameters.values()):
            where = "" if parameter.kind == parameter.KEYWORD_ONLY else f"{place}: "
            bare = parameter.replace(annotation=parameter.empty)
            entries.append(f"{function.__name__}({where}{bare})")
    for record in (erniekit.Config, erniekit.Event, erniekit.RunResult, Answer, SamplingParams):
        entries += [f"{record.__name__}.{field.name}" for field in dataclasses.fields(record)]
    for reader in readers:
        entries += [f"reader.{name}" for name in dir(reader) if name[0] != "_"]
        entries += [f"{type(reader).__name__} batch: {key}" for key in next(iter(reader))]
    for verb in COMMANDS:
        entries += [f"erniekit {verb} {flag}" for flag in build_parser(verb)._option_string_actions]
    defaults = load_config(None, {"model_name_or_path": "model"}).flat()
    return entries + [f"{key}: {json.dumps(value)}" for key, value in defaults.items()]


def test_the_interface_is_as_promised(model, data, tmp_path):
    rows = {DPOReader: random_pairs(1), TextReader: [{"text": "a"}]}
    rows[KTOReader] = [chat("q", "a") | {"label": False}]
    rows[VisionSFTReader] = images.mixed_rows(tmp_path)[:1]
    models = {VisionSFTReader: images.write_model(tmp_path / "seeing", "qwen3_vl")}
    offered = set(
        interface(
            reader(
                data(rows.get(reader, [chat("q", "a")])),
                models.get(reader, model),
                max_seq_len=64,
                mask=mask,
            )
            for reader in READERS
            for mask in ("flashmask", "dense")
        )
    )
    promised = set((FIXTURES / "interface.txt").read_text().splitlines())
    assert promised - offered == set(), "These are promised, and gone."
    assert offered - promised == set(), "These become promises: add them to interface.txt."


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
