"""The commands that use a result find its base, and notice when that is no longer the same."""

import json
import shutil

import pytest
from support import tiny
from support.rows import random_pairs
from support.running import metrics, result_bytes, rewind, write_config

from erniekit import load_config
from erniekit.checkpoint.resolve import resolve_model


@pytest.fixture
def base(model, tmp_path):
    return shutil.copytree(model, tmp_path / "base")


def with_settings(config, *words):
    return write_config(config, **load_config(config, words).flat())


def test_a_base_that_has_moved_is_taken_from_the_settings(cli, config, base, tmp_path):
    with_settings(config, f"model_name_or_path={base}", "fine_tuning=LoRA")
    cli("train", config)
    before = json.loads(cli("eval", config, "--json"))["eval_loss"]
    moved = f"model_name_or_path={shutil.copytree(base, tmp_path / 'moved')}"
    chat = ["--prompt", "q", "--max-new-tokens", 2]
    for old_path_is in ("another model", "gone"):
        shutil.rmtree(base)
        if old_path_is == "another model":
            tiny.write_model(base, seed=1)
        assert json.loads(cli("eval", config, moved, "--json"))["eval_loss"] == before
        for target in (config, tmp_path / "out", tmp_path / "out/adapter"):
            assert f"{tmp_path}/moved" in cli("chat", target, moved, *chat)
            assert "model_name_or_path=" in cli("chat", target, *chat, exit_code=2)
        cli("export", config, moved, "--output", tmp_path / old_path_is / "model")
    assert result_bytes(tmp_path / "gone") == result_bytes(tmp_path / "another model")


@pytest.mark.parametrize("tuning", ["LoRA", "Full"])
def test_a_base_that_has_changed_is_refused(cli, config, base, data, tmp_path, tuning):
    rows = data(random_pairs(6))
    words = [f"{split}_dataset_path={rows}" for split in ("train", "eval")]
    with_settings(
        config, *words, "stage=DPO", f"model_name_or_path={base}", f"fine_tuning={tuning}"
    )
    cli("train", config)
    tiny.write_model(base, seed=1)
    assert "model_name_or_path (its weights)" in cli("train", config, exit_code=2)
    # A whole model needs its base only as the reference of its evaluation.
    commands = [["eval"], *([["export"], ["chat", "--prompt", "q"]] if tuning == "LoRA" else ())]
    for command in commands:
        printed = cli(*command, config, exit_code=2)
        assert "its base has changed" in printed
    assert not (tmp_path / "out/export").exists()

    [note] = tmp_path.glob("out/*/erniekit.json")
    assert f"delete {note}" in printed
    note.write_text(json.dumps(json.loads(note.read_text()) | {"format_version": 2}))
    assert "later release" in cli("eval", config, exit_code=2)
    note.unlink()
    cli("eval", config)


@pytest.mark.parametrize("tuning", ["LoRA", "Full"])
def test_a_result_remembers_how_it_was_prompted(cli, config, tokenizer, tmp_path, prompts, tuning):
    (tmp_path / "moody.jinja").write_text("{{ mood }}" + tiny.CHATML)
    settings = ["system=[Be brief]", "chat_template_kwargs=mood:calm", f"fine_tuning={tuning}"]
    cli("train", config, *settings, f"chat_template={tmp_path}/moody.jinja", "max_steps=1")
    cli("export", tmp_path / "out")

    def prompt(*words):
        cli("chat", *words, "--prompt", "q", "--max-new-tokens", 1)
        return tokenizer.decode(prompts[-1])

    for target in (config, tmp_path / "out", tmp_path / "out/export"):
        assert prompt(target).startswith("calmsystem\n[Be brief]\nuser\nq")
    assert prompt(config, "system=Other").startswith("calmsystem\nOther\n")
    for target in (config, tmp_path / "out"):
        assert prompt(target, "system=", "chat_template_kwargs=").startswith("user\nq")
    assert prompt(config, "--system", "").startswith("calmuser\nq")


@pytest.mark.parametrize(("tuning", "stage"), [("LoRA", "SFT"), ("Full", "DPO"), ("LoRA", "DPO")])
def test_every_command_takes_a_run_a_checkpoint_and_a_result(
    cli, config, data, tmp_path, tuning, stage
):
    out, result = tmp_path / "out", "adapter" if tuning == "LoRA" else "model"
    words = [f"fine_tuning={tuning}", f"stage={stage}", "save_steps=3", "eval_steps=3"]
    if stage == "DPO":
        words += [f"{split}_dataset_path={data(random_pairs(5))}" for split in ("train", "eval")]
    cli("train", config, *words)
    losses = dict(metrics(out, "eval_loss"))
    rows = load_config(out / "settings.yaml").data.eval_dataset_path[0]

    def loss(*target):
        return json.loads(cli("eval", *target, "--json"))["eval_loss"]

    def answers(target):
        cli("predict", target, rows, "-o", tmp_path / "a.jsonl", "--max-new-tokens", 6)
        return (tmp_path / "a.jsonl").read_text()

    assert abs(losses[3] - losses[6]) > 1e-3
    assert loss(out / "checkpoint-3") == pytest.approx(losses[3], abs=1e-4)
    for target in (
        [out],
        [out / result],
        [out / "checkpoint-6"],
        [out / "settings.yaml", out / result],
    ):
        assert loss(*target) == pytest.approx(losses[6], abs=1e-4)
    assert answers(out) == answers(out / "checkpoint-6")
    cli("export", out / "checkpoint-3")
    assert answers(out / "export-checkpoint-3") == answers(out / "checkpoint-3")
    if stage == "SFT":
        exported = loss(out / "export-checkpoint-3", f"eval_dataset_path={rows}", "max_seq_len=160")
        assert exported == pytest.approx(losses[3], abs=1e-4)
    else:
        exported = [out / "export-checkpoint-3", "stage=DPO", f"eval_dataset_path={rows}"]
        assert "its own reference" in cli("eval", *exported)
        assert loss(config, *exported) == pytest.approx(losses[3], abs=1e-4)
    assert "already finished" in cli("train", out)
    assert "0 faults" in cli("check", out)


def test_a_checkpoint_that_cannot_be_used_is_named(cli, config, tmp_path):
    out = tmp_path / "out"
    cli("train", config, "save_steps=3")
    rewind(out, 6)
    assert f"{out}/checkpoint-3, {out}/checkpoint-6" in cli("chat", out, exit_code=2)
    assert "does not exist" in cli("chat", out / "checkpoint-4", exit_code=2)
    (out / "checkpoint-3/weights.safetensors").write_bytes(b"cut")
    assert "incomplete or damaged" in cli("eval", out / "checkpoint-3", exit_code=2)


def test_a_hub_and_a_revision_apply_to_an_adapters_base(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "org/m"}')
    target = resolve_model(str(tmp_path), None, ["download_hub=modelscope", "revision=v1"])
    assert target.model.base == "modelscope:org/m@v1"


def test_an_adapter_without_a_recorded_base_is_checked_as_far_as_it_can_be(
    cli, config, base, tmp_path, caplog
):
    cli("train", config, "fine_tuning=LoRA", f"model_name_or_path={base}", "max_steps=1")
    other, same = tiny.write_model(tmp_path / "other", seed=1), tiny.write_model(tmp_path / "same")
    (adapter := tmp_path / "out/adapter").joinpath("erniekit.json").write_text(
        '{"format_version": 1}'
    )
    (pefts := shutil.copytree(adapter, tmp_path / "pefts")).joinpath("erniekit.json").unlink()
    for folder, refusal in ((adapter, "its base has changed"), (pefts, "is another model")):
        words = ["chat", folder, "--prompt", "q", "--max-new-tokens", 1]
        assert refusal in cli(*words, f"model_name_or_path={other}", exit_code=2)
        cli(*words, f"model_name_or_path={same}")
    assert "cannot be checked" not in caplog.text
    cli(*words)
    assert "cannot be checked" in caplog.text
