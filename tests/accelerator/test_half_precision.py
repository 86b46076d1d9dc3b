"""bfloat16 and float16 on the plug-in, whose kernels round their results as an accelerator's do."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from support.jobs import assert_trains_alike, on_cards, write_job
from support.running import metrics, result_arrays, result_bytes, rewind, run, run_all

LONGER = {"max_steps": 6, "max_grad_norm": 1.0, "save_steps": 3}


@pytest.mark.parametrize(("tuning", "ranks"), [("Full", 1), ("LoRA", 1), ("Full", 2), ("LoRA", 2)])
def test_bf16_trains_saves_resumes_and_exports(cli, sim, tmp_path, tuning, ranks):
    config = write_job(tmp_path / "job", tuning, "SFT", "tied", **LONGER)
    job, cards = config.parent, {"cwd": tmp_path, "SIM_BFLOAT16": "1", **sim}
    stages = ["none", "stage1", "stage2", "stage3"] if ranks > 1 else ["none"]
    printed = run_all([on_cards(config, s, f"sharding={s}") for s in stages], ranks, **cards)
    assert printed.count("in bfloat16") == len(stages)
    for stage in stages:
        assert_trains_alike(config, stage)
        shutil.copytree(job / stage, job / f"{stage}-again")
        rewind(job / f"{stage}-again", 3)
    run_all([on_cards(config, f"{s}-again", f"sharding={s}") for s in stages], ranks, **cards)
    for stage in stages:
        assert result_bytes(job / f"{stage}-again") == result_bytes(job / stage), stage

    tuned = result_arrays(job / stages[-1])
    assert {array.dtype for array in tuned.values()} == {np.dtype(ml_dtypes.bfloat16)}
    cli("export", job / stages[-1], "--output", tmp_path / "merged")
    words = [f"model_name_or_path={tmp_path}/merged", f"output_dir={tmp_path}/none", "--json"]
    exported = json.loads(cli("eval", config, *words))["eval_loss"]
    assert exported == pytest.approx(metrics(job / stages[-1], "eval_loss")[-1][1], rel=2e-3)


@pytest.mark.parametrize("tuning", ["Full", "LoRA"])
def test_the_other_mixed_precisions_under_every_stage(sim, tmp_path, tuning):
    config = write_job(tmp_path / "job", tuning, "SFT", "untied", **LONGER)
    kinds = {
        "master": ["compute_type=bf16", "amp_master_grad=true", "offload_optim=true"],
        "fp16": ["compute_type=fp16", "scale_loss=1024", "amp_master_grad=true", "recompute=true"],
        "O1": ["compute_type=fp16", "scale_loss=1024", "fp16_opt_level=O1", "recompute=true"],
    }
    runs = {
        f"{kind}-{stage}": [*settings, f"sharding={stage}"]
        for kind, settings in kinds.items()
        for stage in ("none", "stage1", "stage2", "stage3")
    }
    run_all([on_cards(config, name, *runs[name]) for name in runs], 2, cwd=tmp_path, **sim)
    for name in runs:
        assert_trains_alike(config, name)


def test_an_overflow_skips_the_step_on_every_rank_and_lowers_the_scale(sim, tmp_path):
    config = write_job(tmp_path / "job", "Full", "SFT", "tied", max_steps=2, save_steps=2)
    stages = ("none", "stage1", "stage2", "stage3")
    overflowing = ["compute_type=fp16", f"scale_loss={2**40}"]
    runs = [on_cards(config, stage, f"sharding={stage}", *overflowing) for stage in stages]
    run_all(runs, 2, cwd=tmp_path, **sim)
    for out in (config.parent / stage for stage in stages):
        [(_, before), (_, after)] = metrics(out, "eval_loss")
        assert before == after
        assert json.loads((out / "checkpoint-2/state.json").read_text())["loss_scale"] == 2**38


def test_bf16_that_autocast_would_drop_is_refused(config, sim):
    words = ["device=sim", "compute_type=bf16", "fp16_opt_level=O1"]
    assert "autocast has no bfloat16 for sim" in run("train", config, *words, exit_code=2, **sim)
