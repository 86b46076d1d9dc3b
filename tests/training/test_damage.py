"""Damaged files, a full disk and diverged weights are named, with a fix that works."""

import contextlib
import json
import resource
import shutil

import numpy as np
import pytest
import safetensors.numpy
from support import tiny
from support.rows import chat
from support.running import metrics, result_bytes, rewind, run


@contextlib.contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def test_a_damaged_checkpoint_is_skipped(cli, config, tmp_path):
    out = tmp_path / "out"
    cli("train", config, "save_steps=2")
    expected = result_bytes(out)
    rewind(out, 6)
    (out / "checkpoint-6/moment2.safetensors").write_bytes(b"cut")
    (out / "checkpoint-99").mkdir()
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    printed = run("train", config, "save_steps=2")  # A process in which Paddle is not yet imported.
    assert "checkpoint-6 is incomplete or damaged" in printed and "checkpoint-4." in printed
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
    with files_limited_to(50_000):
        printed = cli("train", *words, "save_total_limit=1", exit_code=1)
    assert "Free some disk space" in printed and f"resumes from {out}/checkpoint-2." in printed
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
    words += ["samples_per_step=1", "shuffle=false", "save_steps=1"]
    printed = cli("train", config, *words, exit_code=1)
    assert "The loss of step 3 is nan" in printed and f"rows: {rows}:3." in printed
    assert not (tmp_path / "out/checkpoint-3").exists()


@pytest.mark.parametrize("name", ["weights.safetensors", "moment1.safetensors", "state.json"])
def test_with_no_intact_checkpoint_the_run_does_not_restart(cli, config, tmp_path, name):
    out, words = tmp_path / "out", ["train", config, "save_steps=2"]
    cli(*words)
    rewind(out, 6)
    for checkpoint in out.glob("checkpoint-*"):
        truncate(checkpoint / name)
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    printed = cli(*words, exit_code=1)
    assert "checkpoint-6" in printed and "checkpoint-4 are incomplete or damaged" in printed
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before
    assert "overwrite_output_dir=true" in printed
    assert "Saved" in cli(*words, "overwrite_output_dir=true")


@pytest.mark.parametrize(
    ("tuning", "name"),
    [
        ("LoRA", "adapter/adapter_model.safetensors"),
        ("LoRA", "adapter/tokenizer.json"),
        ("Full", "model/model.safetensors"),
        ("Full", "model/config.json"),
    ],
)
def test_a_damaged_result_is_saved_again(cli, config, tmp_path, tuning, name):
    out, words = tmp_path / "out", ["train", config, f"fine_tuning={tuning}", "save_steps=4"]
    cli(*words)
    expected = (out / name).read_bytes(), metrics(out)
    truncate(out / name)
    assert "erniekit train" in cli("chat", out, "--prompt", "q", exit_code=2)
    assert f"{out / name} is missing or damaged" in cli(*words)
    assert ((out / name).read_bytes(), metrics(out)) == expected

    for step in (4, 6):
        shutil.rmtree(out / f"checkpoint-{step}")
    truncate(out / name)
    assert "no whole checkpoint" in cli(*words, exit_code=1)


def test_a_result_that_cannot_be_saved_promises_no_checkpoint_that_is_not_there(
    cli, config, tmp_path
):
    with files_limited_to(50_000):
        printed = cli("train", config, exit_code=1)
    assert "starts at step 1" in printed and not list(tmp_path.glob("out/*checkpoint*"))
    assert "Resuming" not in cli("train", config)


def test_a_result_that_cannot_be_saved_is_kept_as_a_checkpoint(cli, config, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    with (base / "tokenizer.json").open("a") as file:
        file.write(" " * 200_000)
    words = ["train", config, "fine_tuning=LoRA", f"model_name_or_path={base}"]
    with files_limited_to(100_000):
        assert f"resumes from {tmp_path}/out/checkpoint-6." in cli(*words, exit_code=1)
    assert "Resuming" in cli(*words)
    cli(*words, f"output_dir={tmp_path}/whole")
    assert result_bytes(tmp_path / "out") == result_bytes(tmp_path / "whole")


def test_a_checkpoint_that_has_diverged_is_blamed(cli, config, tmp_path):
    words, culprit = ["train", config, "save_steps=1"], tmp_path / "out/checkpoint-1"
    assert "lower learning_rate" in cli(*words, "learning_rate=1e30", exit_code=1)
    remedy = cli(*words, exit_code=1).partition("error: ")[2]
    assert str(culprit) in remedy and "remove" in remedy
    shutil.rmtree(culprit)
    cli(*words)
    assert len(metrics(tmp_path / "out")) == 6 and np.isfinite(metrics(tmp_path / "out")).all()
