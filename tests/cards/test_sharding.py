"""Paddle's sharding and collectives, on plug-in cards in real processes, against the CPU."""

import itertools
import shutil

import psutil
import pytest
from support import rows, tiny
from support.running import (
    assert_same_run,
    finish,
    metrics,
    run_all,
    start,
    wait_for,
    write_config,
)

from erniekit import load_config, train
from erniekit.processes import kill_descendants

STAGES = ("stage1", "stage2", "stage3")
JOBS = [*itertools.product(("Full", "LoRA"), ("SFT", "DPO"), ("tied", "untied"))]


def write_job(folder, tuning, stage, head, **changes):
    """Its gradients are clipped in every step."""
    folder.mkdir()
    draw = rows.random_chats if stage == "SFT" else rows.random_pairs
    settings = {
        "model_name_or_path": tiny.write_model(folder / "base", tie_word_embeddings=head == "tied"),
        "fine_tuning": tuning,
        "stage": stage,
        "train_dataset_path": rows.write_rows(folder / "train.jsonl", draw(24)),
        "eval_dataset_path": rows.write_rows(folder / "eval.jsonl", draw(3, seed=1)),
        "cache_dir": folder / "cache",
        "max_seq_len": 160,
        "global_batch_size": 4,
        "max_steps": 3,
        "learning_rate": 3e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.01,
        # With the default, AdamW would undo the clip, and blow up a gradient that is only rounding.
        "adam_epsilon": 1e-4,
        "device": "cpu",
        "output_dir": folder / "cpu",
    }
    config = write_config(folder / "run.yaml", **settings | changes)
    train(load_config(config))
    return config


def on_cards(config, name, *settings):
    return ["train", config, "device=sim", f"output_dir={config.parent / name}", *settings]


@pytest.mark.parametrize("tuning", ["Full", "LoRA"])
def test_every_stage_gives_the_cpus_run(sim, tmp_path, tuning):
    jobs = [job for job in JOBS if job[0] == tuning]
    configs = [write_job(tmp_path / "-".join(job), *job) for job in jobs]
    runs = [on_cards(config, stage, f"sharding={stage}") for config in configs for stage in STAGES]
    assert run_all(runs, 2, cwd=tmp_path, **sim).count("on sim:0, 2 ranks") == len(runs)
    for config, stage in itertools.product(configs, STAGES):
        assert_same_run(config.parent / "cpu", config.parent / stage)


def test_the_jobs_are_sensitive_to_the_clip(tmp_path):
    clipped = write_job(tmp_path / "clipped", *JOBS[0]).parent
    looser = write_job(tmp_path / "looser", *JOBS[0], max_grad_norm=0.014).parent
    with pytest.raises(AssertionError):
        assert_same_run(clipped / "cpu", looser / "cpu")


def test_stages_with_replicas_recompute_and_offload(sim, tmp_path):
    configs = [
        write_job(tmp_path / "full", "Full", "SFT", "tied", layerwise_lr_decay_bound=0.5),
        write_job(tmp_path / "lora", "LoRA", "SFT", "untied", lora_plus_scale=2),
    ]
    more = ["sharding_parallel_degree=2", "recompute=true", "offload_optim=true", "save_steps=2"]
    cases = [*itertools.product(configs, ("none", *STAGES))]
    runs = [on_cards(config, stage, f"sharding={stage}", *more) for config, stage in cases]
    run_all(runs, 4, cwd=tmp_path, SIM_CARDS="4", **sim)
    for config, stage in cases:
        assert_same_run(config.parent / "cpu", config.parent / stage)


@pytest.mark.parametrize("tuning", ["Full", "LoRA"])
def test_a_killed_run_resumes_under_another_stage_and_count(sim, tmp_path, tuning):
    config = write_job(tmp_path / "job", tuning, "DPO", "tied", max_steps=12, global_batch_size=6)
    killed = config.parent / "killed"
    words = on_cards(config, "killed", "sharding=stage3", "nproc_per_node=2", "save_steps=1")
    process = start(*words, **sim)
    wait_for(lambda: any(killed.glob("checkpoint-[3-9]")), process)
    doomed = psutil.Process(process.pid).children(recursive=True)
    kill_descendants(process.pid)
    process.kill()
    finish(process, exit_code=-9)
    psutil.wait_procs(doomed, timeout=5)
    assert len(metrics(killed)) < 12

    for name in (*STAGES, "one"):
        shutil.copytree(killed, config.parent / name)
    runs = [on_cards(config, stage, f"sharding={stage}") for stage in STAGES]
    assert run_all(runs, 3, cwd=tmp_path, SIM_CARDS="3", **sim).count("Resuming from") == 3
    train(load_config(config, {"output_dir": config.parent / "one"}))
    for name in (*STAGES, "one"):
        assert_same_run(config.parent / "cpu", config.parent / name)
