"""The training loop: its gradient, its length, and what it logs."""

import json

import numpy as np
import pytest
import safetensors.numpy
from peer import cases
from support.rows import chat, random_chats
from support.running import metrics

from erniekit import ConfigError, FinetuningArguments, load_config
from erniekit.config.runtime import Runtime
from erniekit.distributed import ParallelDims


def test_the_curve_equals_plain_pytorch(cli, config, data, tmp_path):
    rows = f"train_dataset_path={data(cases.CURVE_ROWS)}"
    cli("train", config, rows, "global_batch_size=6", *cases.CURVE_SETTINGS)
    losses = [loss for _, loss in metrics(tmp_path / "out")]
    np.testing.assert_allclose(losses, cases.golden("adamw_curve"), atol=1e-4)


def test_the_gradient_is_the_sum_over_the_steps_tokens(cli, config, data, tmp_path):
    """Adam hides a wrong scale, so read the gradient out of its first moment."""
    rows = data([chat("q", "x"), chat("r", "y" * 49)])
    layouts = {
        "packed": ["batch_size=1"],
        "samples": ["packing=false", "samples_per_step=2"],
        "batch": ["packing=false", "batch_size=2"],
        "accumulated": ["packing=false", "gradient_accumulation_steps=2"],
        "padded": ["packing=false", "gradient_accumulation_steps=5"],
        "ranks": ["packing=false", "samples_per_step=2", "nproc_per_node=2"],
    }
    moments = []
    for name, settings in layouts.items():
        common = [f"train_dataset_path={rows}", "max_steps=1", "save_steps=1", "max_grad_norm=0"]
        cli("train", config, *common, *settings, f"output_dir={tmp_path / name}")
        assert metrics(tmp_path / name, "tokens") == [(1, 52)]
        stored = safetensors.numpy.load_file(tmp_path / name / "checkpoint-1/moment1.safetensors")
        moments.append(np.concatenate([stored[key].ravel() for key in sorted(stored)]))
    for moment in moments[1:]:
        np.testing.assert_allclose(moment, moments[0], rtol=1e-3, atol=1e-6)


def test_announced_steps_are_executed_and_epoch_events_happen(cli, config, tmp_path):
    length = ["max_steps=-1", "num_train_epochs=2.5", "gradient_accumulation_steps=4"]
    announced = json.loads(cli("prepare", config, *length, "--json"))["steps"]
    events = ["save_strategy=epoch", "eval_strategy=epoch", "save_total_limit=1"]
    cli("train", config, *length, *events)
    out = tmp_path / "out"
    epochs = dict(metrics(out, "epoch"))
    assert list(epochs) == list(range(1, announced + 1))
    ends = [step for step in epochs if epochs.get(step + 1, 0) > epochs[step]]
    assert len(ends) == 2 and sum(n for step, n in metrics(out, "samples") if step <= ends[1]) == 80
    assert [step for step, _ in metrics(out, "eval_loss")] == [0, *ends, announced]
    assert [path.name for path in out.glob("checkpoint-*")] == [f"checkpoint-{ends[1]}"]


@pytest.mark.parametrize("epochs", ["1e-8", "1e-300"])
def test_the_shortest_run_has_a_step(cli, config, tmp_path, epochs):
    printed = cli("train", config, "max_steps=-1", f"num_train_epochs={epochs}")
    assert len(metrics(tmp_path / "out")) == 1 and "warm-up" not in printed


def test_losses_reach_visualdl_and_settings_are_kept(cli, config, tmp_path):
    from visualdl import LogReader

    cli("train", config, "logging_steps=4")
    out = tmp_path / "out"
    [log] = out.glob("visualdl/*")
    charted = [
        (point.id, point.value)
        for point in LogReader(file_path=str(log)).get_data("scalar", "loss")
    ]
    np.testing.assert_allclose(charted, metrics(out), rtol=1e-6)
    assert [step for step, _ in charted] == [4, 6]
    given, kept = load_config(config, ["logging_steps=4"]), load_config(out / "settings.yaml")
    chosen = json.loads((out / "defaults.json").read_text())["chosen"]
    assert "samples_per_step" in chosen and "learning_rate" not in chosen
    assert kept == given.with_settings({key: kept.flat()[key] for key in chosen}) != given


def test_eval_reports_each_source_and_says_which_model(cli, config, model, data, tmp_path):
    files = [data(random_chats(count, seed=count)) for count in (2, 7)]
    both = f"eval_dataset_path={files[0]},{files[1]}"
    before = json.loads(cli("eval", config, both, "--json"))
    parts = [json.loads(cli("eval", config, f"eval_dataset_path={f}", "--json")) for f in files]
    assert [source["eval_loss"] for source in before["sources"].values()] == [
        p["eval_loss"] for p in parts
    ]
    total = sum(part["eval_loss"] * part["trained_tokens"] for part in parts)
    assert before["eval_loss"] == pytest.approx(total / before["trained_tokens"])

    cli("train", config, both)
    after = json.loads(cli("eval", config, both, "--json"))
    assert (before["model"], after["model"]) == (str(model), str(tmp_path / "out/model"))
    logged = [loss for _, loss in metrics(tmp_path / "out", "eval_loss")]
    assert logged == pytest.approx([before["eval_loss"], after["eval_loss"]])


@pytest.mark.parametrize(("limit", "rows"), [(1, [1]), (2, [1, 1]), (5, [2, 3]), (99, [2, 7])])
def test_max_evaluate_steps_counts_over_all_sources(cli, config, data, limit, rows):
    files = [data(chat(f"{count} {n}", "a") for n in range(count)) for count in (2, 7)]
    words = [f"eval_dataset_path={files[0]},{files[1]}", f"max_evaluate_steps={limit}"]
    result = json.loads(cli("eval", config, *words, "packing=false", "--json"))
    assert [source["trained_tokens"] / 2 for source in result["sources"].values()] == rows


def test_faulty_rows_stop_the_run_or_are_listed(cli, config, data, tmp_path):
    rows = f"train_dataset_path={data([chat('q', 'a'), chat('q'), chat('q', 'x' * 999)])}"
    assert "jsonl:2: The row has no assistant" in cli("train", config, rows, exit_code=1)
    printed = cli("train", config, rows, "on_error=skip")
    assert "1 row skipped as faulty; 1 row dropped as longer" in printed
    listed = map(json.loads, (tmp_path / "out/skipped-rows.jsonl").read_text().splitlines())
    assert [(row["line"], row["reason"]) for row in listed] == [(2, "faulty"), (3, "too_long")]


def test_erniekit_keys_are_honoured_or_listed(cli, config):
    keys = ["compute_type=bf16", "sharding=stage1", "offload_optim=True", "fuse_rope=True"]
    printed = cli("train", config, *keys, "optim=adamw_custom", "disable_tqdm=True")
    assert "no effect on results: fuse_rope, optim." in printed
    assert "do not apply: compute_type, sharding, offload_optim." in printed
    assert "Step 6/6: loss" in printed


def test_a_group_of_shards_must_divide_the_ranks():
    run = FinetuningArguments(sharding="stage1", sharding_parallel_degree=2, compute_type="fp32")
    runtime = Runtime.from_args(run, "xpu:0", ParallelDims())
    runtime.check_trainable(4, is_lora=False)
    with pytest.raises(ConfigError, match="2 does not divide 3 ranks"):
        runtime.check_trainable(3, is_lora=False)


def test_moments_that_a_checkpoint_would_lose_are_refused(monkeypatch):
    monkeypatch.setenv("xpu_adamw_moment_dtype", "fp16")
    Runtime(device="gpu:0").check_trainable(1, is_lora=False)
    with pytest.raises(ConfigError, match="Unset the variable"):
        Runtime(device="xpu:0").check_trainable(1, is_lora=False)
