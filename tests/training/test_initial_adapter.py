"""A run that starts from an adapter, and a finished run that is extended."""

import errno
import json
import math
import os
import shutil

import pytest
from peer import adapter_cases, cases
from support import tiny
from support.rows import random_chats
from support.running import metrics, result_bytes, rewind

from erniekit.training.checkpoint_manager import CheckpointManager


@pytest.fixture
def first(cli, config, tmp_path):
    words = [
        "fine_tuning=LoRA",
        "lora_rank=3",
        "lora_target_modules=v_proj",
        "modules_to_save=norm",
    ]
    cli("train", config, *words, f"output_dir={tmp_path}/first")
    return tmp_path / "first"


@pytest.fixture
def second(config, first):
    return [config, "fine_tuning=LoRA", f"adapter_name_or_path={first}"]


def test_sft_then_dpo_on_its_adapter_then_export_gives_trls_loss(cli, tmp_path):
    first, second = adapter_cases.chain(tmp_path)
    (_, before), (_, after) = metrics(second, "eval_loss")
    assert before == pytest.approx(math.log(2), abs=1e-6) and after < 0.6
    assert after == pytest.approx(cases.golden("chain")["loss"], abs=1e-3)
    for target in (second, second / "last-step"):
        assert json.loads(cli("eval", target, "--json"))["eval_loss"] == pytest.approx(
            after, abs=1e-5
        )
    cli("export", second)
    words = [second / "export", second / "settings.yaml", "--json"]
    assert json.loads(cli("eval", *words))["eval_loss"] == pytest.approx(after, abs=1e-5)

    assert "started from an adapter" in cli("eval", *words[:2], "adapter_name_or_path=")

    moved = first.rename(tmp_path / "moved")
    assert "is gone or holds another" in cli("eval", second, exit_code=2)
    result = json.loads(cli("eval", second, f"adapter_name_or_path={moved}", "--json"))
    assert result["eval_loss"] == pytest.approx(after, abs=1e-5)


@pytest.mark.parametrize("part", ["", "adapter", "last-step"])
def test_a_run_starts_from_the_initial_adapter_and_keeps_its_shape(
    cli, second, first, tmp_path, part
):
    words = [*second, f"adapter_name_or_path={first / part}"]
    ended = metrics(first, "eval_loss")[-1][1]
    assert json.loads(cli("eval", *words, "--json"))["eval_loss"] == pytest.approx(ended, abs=1e-5)
    assert "Starting from" in cli("train", *words)
    (_, before), (_, after) = metrics(out := tmp_path / "out", "eval_loss")
    assert before == pytest.approx(ended, abs=1e-6) and after < before
    assert cases.form(out / "adapter") == cases.form(first / "adapter")


def test_a_run_resumes_exactly_and_only_from_the_same_adapter(cli, config, second, first, tmp_path):
    words, out = [*second, "save_steps=2", "save_total_limit=9"], tmp_path / "out"
    cli("train", *words)
    whole = shutil.copytree(out, tmp_path / "whole")
    rewind(out, 2)
    assert "adapter_name_or_path" in cli("train", *words, "adapter_name_or_path=", exit_code=2)
    assert "Resuming" in cli("train", *words)
    assert result_bytes(out) == result_bytes(whole)
    cli("train", config, "fine_tuning=LoRA", f"output_dir={first}", "overwrite_output_dir=true")
    assert "adapter_name_or_path (its weights)" in cli("train", *words, exit_code=2)


def test_unusable_initial_adapters_are_refused(cli, config, second, first, tmp_path):
    def refusal(*words):
        return cli("train", *second, *words, exit_code=2)

    cli("train", config, f"output_dir={(full := tmp_path / 'full')}")
    assert "That is a whole model" in refusal(f"adapter_name_or_path={full}")
    assert "is of full tuning" in refusal(f"adapter_name_or_path={full}/last-step")
    assert "erniekit export" in refusal("fine_tuning=Full")
    assert "all of an adapter is trained" in refusal("freeze_modules=layers.0")
    assert "would delete" in refusal(f"output_dir={first}", "overwrite_output_dir=true")
    other = tiny.write_model(tmp_path / "other", seed=1)
    assert "its base has changed" in refusal(f"model_name_or_path={other}")
    assert "adapter_name_or_path" in refusal(f"model_name_or_path={first}", "adapter_name_or_path=")
    (first / "adapter/adapter_model.safetensors").rename(first / "adapter/adapter_model.bin")
    assert "Pickled weights are never loaded" in refusal()
    assert not (tmp_path / "out/settings.yaml").exists()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("longer", [["max_steps=9"], ["max_steps=-1", "num_train_epochs=2"]])
@pytest.mark.parametrize("tuning", ["Full", "LoRA"])
def test_an_extended_run_equals_the_longer_run(cli, config, tmp_path, tuning, longer):
    words, out = [config, f"fine_tuning={tuning}", "lr_scheduler_type=constant"], tmp_path / "out"
    cli("train", *words)
    earlier = json.loads(cli("eval", out, "--json"))["eval_loss"]
    assert "Resuming from" in cli("train", *words, *longer)
    cli("train", *words, *longer, f"output_dir={tmp_path}/whole")
    assert result_bytes(out) == result_bytes(tmp_path / "whole")
    assert metrics(out) == metrics(tmp_path / "whole")
    assert [step for step, _ in metrics(out, "eval_loss")] == [0, 6, metrics(out)[-1][0]]
    [aside] = out.glob("*-step-6")
    assert json.loads(cli("eval", aside, "--json"))["eval_loss"] == earlier
    assert "already finished" in cli("train", *words, *longer)


def test_only_the_same_run_is_extended(cli, config, data, tmp_path):
    cli("train", config, "save_strategy=no")
    before = result_bytes(out := tmp_path / "out")
    assert "ask for no more" in cli("train", config, "max_steps=4", exit_code=2)
    assert "learning_rate" in cli("train", config, "max_steps=9", "learning_rate=1", exit_code=2)
    rows = (tmp_path / "train.jsonl").read_text()
    data(random_chats(9), "train.jsonl")
    assert "from before this changed" in cli("train", config, "max_steps=9", exit_code=2)
    assert result_bytes(out) == before
    (tmp_path / "train.jsonl").write_text(rows)
    assert "so it starts at step 1" in cli("train", config, "max_steps=9")
    assert len(metrics(out)) == 9


@pytest.mark.parametrize("mishap", ["crash", "damage", "full disk", "removal"])
def test_the_last_step_is_never_trained_twice(cli, config, tmp_path, monkeypatch, mishap):
    out, write, words = tmp_path / "out", CheckpointManager._write_result, ["train", config]

    def failing(*arguments):
        if mishap == "crash":
            raise KeyboardInterrupt
        if (out / "checkpoint-6").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(*arguments)

    with monkeypatch.context() as patch:
        if mishap in ("crash", "full disk"):
            patch.setattr(CheckpointManager, "_write_result", failing)
        cli(*words, exit_code=130 * (mishap == "crash"))
    if mishap == "damage":
        (out / "model/config.json").write_text("{")
    if mishap == "removal":
        shutil.rmtree(out / "model")
        words.append("max_steps=7")
    expected = "already finished" if mishap == "full disk" else f"Resuming from {out}/checkpoint-6"
    assert expected in cli(*words)


def test_a_run_that_stopped_early_is_not_extended(cli, config, tmp_path):
    words = ["train", config, "early_stopping_patience=1", "eval_steps=1", "greater_is_better=true"]
    assert "Stopping early" in cli(*words)
    assert "stopped early" in cli(*words, "max_steps=9", exit_code=2)
    assert (tmp_path / "out/model").is_dir()


def test_a_checkpoint_carries_its_chat_template(cli, config, tmp_path):
    (template := tmp_path / "t.jinja").write_text("Hi" + tiny.CHATML)
    words = ["train", config, "fine_tuning=LoRA"]
    cli(*words, f"chat_template={template}", f"output_dir={(first := tmp_path / 'first')}")
    cli(*words, f"adapter_name_or_path={first}/last-step")
    assert metrics(tmp_path / "out", "eval_loss")[0][1] == metrics(first, "eval_loss")[-1][1]


def test_a_tokenizer_beside_an_adapter_leaves_the_stop_tokens_to_the_base(cli, config, tmp_path):
    base, file = tiny.write_model(tmp_path / "base"), "generation_config.json"
    (base / file).write_text(json.dumps(own := {"eos_token_id": [291, 289], "top_k": 7}))
    words = ["train", config, "fine_tuning=LoRA", f"model_name_or_path={base}", "max_steps=1"]
    cli(*words, f"output_dir={(first := tmp_path / 'first')}")
    (first / "adapter" / file).unlink()
    cli(*words, f"adapter_name_or_path={first}")
    assert json.loads((tmp_path / "out/adapter" / file).read_text()) == own


def test_an_untrained_config_exports_nothing_into_the_run_that_it_starts_from(cli, first, second):
    assert "There is no finished run" in cli("export", *second, exit_code=2)
    assert not (first / "export").exists()
