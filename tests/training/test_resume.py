"""A run survives being stopped in any way, and ends with the weights of one that was not."""

import json
import os
import random
import resource
import shutil
import signal
import time

import numpy as np
import pytest
import safetensors.numpy
from support import tiny
from support.rows import chat, random_chats
from support.running import finish, metrics, result_bytes, start, wait_for

from erniekit.files import try_lock

#: `make soak` raises this.
KILLS = int(os.getenv("ERNIEKIT_TEST_KILLS", "3"))


def rewind(out, step):
    """Make a finished run look as if it had been killed after that step's checkpoint."""
    for path in out.iterdir():
        later = path.name.startswith("checkpoint-") and int(path.name.split("-")[1]) > step
        if later or path.name in ("model", "adapter"):
            shutil.rmtree(path)


@pytest.mark.parametrize("tuning", ["fine_tuning=Full", "lora_dropout=0.2"])
def test_resuming_at_every_step_of_three_epochs(cli, config, tmp_path, tuning):
    words = [config, "fine_tuning=LoRA", tuning, "max_steps=-1", "num_train_epochs=3"]
    words += [
        "batch_size=5",
        "save_steps=1",
        "save_total_limit=99",
        "logging_steps=2",
        "eval_steps=3",
    ]
    cli("train", *words)
    out = tmp_path / "out"
    expected = result_bytes(out), metrics(out), metrics(out, "eval_loss")
    for step in range(expected[1][-1][0], 0, -1):
        rewind(out, step)
        assert f"Resuming from {out}/checkpoint-{step}." in cli("train", *words)
        assert (result_bytes(out), metrics(out), metrics(out, "eval_loss")) == expected


def test_kill_9_at_random_moments(cli, config, data, tmp_path, cache):
    rows = data(random_chats(8000))
    words = [config, f"train_dataset_path={rows}", f"max_steps={20 * KILLS}", "save_steps=1"]
    cli("train", *words, f"output_dir={tmp_path}/whole", f"cache_dir={tmp_path}/other")
    out, generator = tmp_path / "out", random.Random(0)

    def newest():
        return max((int(p.name.split("-")[1]) for p in out.glob("checkpoint-*")), default=0)

    for kill in range(KILLS):
        litter, step = {*cache.glob(".*partial*"), *out.glob(".*partial*")}, newest()
        process = start("train", *words)
        if kill < KILLS // 3:  # While indexing.
            wait_for(lambda old=litter: set(cache.glob(".*partial*")) - old, process)
            time.sleep(generator.uniform(0, 0.1))
        elif kill % 2:  # While saving.
            wait_for(lambda old=litter: set(out.glob(".checkpoint*")) - old, process)
            time.sleep(generator.uniform(0, 0.005))
        else:
            wait_for(lambda old=step: newest() > old, process)
            time.sleep(generator.uniform(0, 0.2))
        process.kill()
        finish(process, -signal.SIGKILL)
    cli("train", *words)
    assert result_bytes(out) == result_bytes(tmp_path / "whole")
    assert metrics(out) == metrics(tmp_path / "whole")
    assert not [*out.glob(".*"), *cache.glob(".*")]


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, 2), (signal.SIGTERM, 1)])
def test_a_signal_saves_at_the_next_step(cli, config, tmp_path, number, ranks):
    out = tmp_path / "out"
    words = [config, "lr_scheduler_type=constant", "global_batch_size=2", "save_steps=99999"]
    process = start("train", *words, "max_steps=99999", f"nproc_per_node={ranks}")
    wait_for(
        lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").stat().st_size > 999,
        process,
    )
    assert "Another run is writing" in cli("train", *words, exit_code=2)
    process.send_signal(number)
    printed = finish(process, 128 + number)
    step = metrics(out)[-1][0]
    assert printed.count(f"saved {out}/checkpoint-{step}.") == 1

    assert "max_steps (99999 to" in cli("train", *words, f"max_steps={step + 2}")
    cli("train", *words, f"max_steps={step + 2}", f"output_dir={tmp_path}/whole")
    np.testing.assert_allclose(metrics(out), metrics(tmp_path / "whole"), rtol=0, atol=1e-4)


def test_a_finished_run_is_not_overwritten(cli, config, data, tmp_path):
    cli("train", config, "save_steps=2")
    out = tmp_path / "out"
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    assert "already finished" in cli("train", config)
    assert "other settings (learning_rate)" in cli("train", config, "learning_rate=1", exit_code=2)
    itself = [f"model_name_or_path={out}/model", "overwrite_output_dir=true"]
    assert "would delete" in cli("train", config, *itself, exit_code=2)
    cli("train", config, "overwrite_output_dir=true", "train_dataset_path=missing", exit_code=2)
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before

    data(random_chats(41), "train.jsonl")
    assert "(40 rows, now 41)" in cli("train", config, exit_code=2)

    cli("export", config)
    printed = cli("train", config, "overwrite_output_dir=true", "max_steps=1", "warmup_steps=1")
    assert "export is from the earlier run" in printed and "outlasts the run" in printed
    assert len(metrics(out)) == 1 and not list(out.glob("checkpoint-*"))


def test_overwriting_spares_its_own_progress(cli, config, data, tmp_path):
    out, words = tmp_path / "out", [config, "save_steps=2", "overwrite_output_dir=true"]

    def resumes(*words):
        rewind(out, 4)
        return "Resuming" in cli("train", *words)

    cli("train", config, "save_steps=2")
    assert not resumes(*words)
    assert resumes(*words)
    assert not resumes(*words, "learning_rate=1e-4")
    data(random_chats(41), "train.jsonl")
    assert not resumes(*words, "learning_rate=1e-4")
    assert resumes(out / "settings.yaml", "learning_rate=2e-4")


def test_others_folders_are_left_alone(cli, config, tmp_path):
    (tmp_path / "out/checkpoint-100").mkdir(parents=True)
    assert "did not write" in cli("train", config, "overwrite_output_dir=true", exit_code=2)
    assert "Cannot write to" in cli("train", config, f"output_dir={config}/out", exit_code=2)
    with try_lock(tmp_path / "out/.lock"):
        assert "Another run" in cli("train", config, exit_code=2)


def test_a_resume_is_refused_when_its_basis_changed(cli, config, data, tmp_path):
    cli("train", config, "save_steps=2")
    rewind(tmp_path / "out", 4)
    other = tiny.write_model(tmp_path / "other", seed=1)
    assert "changed: model_name" in cli("train", config, f"model_name_or_path={other}", exit_code=2)
    assert "changed: fine_tuning" in cli("train", config, "fine_tuning=LoRA", exit_code=2)
    data(random_chats(40, seed=9), "train.jsonl")
    assert "changed: the data in" in cli("train", config, exit_code=1)


def test_a_damaged_checkpoint_is_passed_over(cli, config, tmp_path):
    out = tmp_path / "out"
    cli("train", config, "save_steps=2")
    expected = result_bytes(out)
    rewind(out, 6)
    (out / "checkpoint-6/moment2.safetensors").write_bytes(b"cut")
    (out / "checkpoint-99").mkdir()
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert "checkpoint-4." in cli("train", config, "save_steps=2")
    assert result_bytes(out) == expected

    rewind(out, 6)
    state = out / "checkpoint-6/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 2}))
    assert "later release" in cli("train", config, exit_code=2)


def test_a_full_disk_keeps_the_last_checkpoint(cli, config, tmp_path):
    out, words = tmp_path / "out", [config, "save_steps=2", "save_total_limit=9"]
    cli("train", *words)
    expected = result_bytes(out)
    rewind(out, 2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        printed = cli("train", *words, "save_total_limit=1", exit_code=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot save" in printed and "Free some disk space" in printed
    assert [path.name for path in out.glob("*checkpoint*")] == ["checkpoint-2"]
    cli("train", *words)
    assert result_bytes(out) == expected


def test_a_loss_that_is_not_finite_names_its_rows(cli, config, tokenizer, data, tmp_path):
    poisoned = tiny.write_model(tmp_path / "poisoned", tie_word_embeddings=False)
    weights = safetensors.numpy.load_file(poisoned / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    weights["model.embed_tokens.weight"][tokenizer.token_to_id("!")] = np.nan
    safetensors.numpy.save_file(weights, poisoned / "model.safetensors")
    rows = data([chat("q", "a"), chat("q", "b"), chat("!", "c"), chat("q", "d")])
    words = [f"model_name_or_path={poisoned}", f"train_dataset_path={rows}", "fine_tuning=LoRA"]
    printed = cli(
        "train", config, *words, "packing=false", "shuffle=false", "save_steps=1", exit_code=1
    )
    assert "The loss of step 3 is nan" in printed and f"rows: {rows}:3." in printed
    assert not (tmp_path / "out/checkpoint-3").exists()
