"""MoE models on plug-in devices, with experts that no token of any rank chooses."""

import shutil

import pytest
import safetensors.numpy
from peer import moe_cases
from support.jobs import assert_trains_alike, on_cards, write_job
from support.running import (
    assert_same_curve,
    assert_same_run,
    metrics,
    result_arrays,
    result_bytes,
    rewind,
    run_all,
)

STAGES = ("none", "stage1", "stage2", "stage3")
LAMBDAS = {f"{name}_lambda": value / 10 for name, value in moe_cases.LAMBDAS.items()}


@pytest.fixture
def settings(tmp_path):
    return {"model_name_or_path": moe_cases.write_ernie(tmp_path / "ernie"), **LAMBDAS}


@pytest.mark.parametrize(("tuning", "stage"), [("Full", "SFT"), ("LoRA", "DPO")])
def test_every_zero_stage_gives_the_cpus_run(sim, tmp_path, settings, tuning, stage):
    scores = {"eval_metrics": "edit_distance", "max_new_tokens": 3}
    config = write_job(tmp_path / "job", tuning, stage, "tied", **settings, **scores)
    cases = {name: [f"sharding={name}"] for name in STAGES}
    cases |= {f"{name}-again": [*overrides, "recompute=true"] for name, overrides in cases.items()}
    run_all(
        [on_cards(config, name, *overrides) for name, overrides in cases.items()],
        2,
        cwd=tmp_path,
        **sim,
    )
    cpus = config.parent / "cpu"
    assert min(share for _, share in metrics(cpus, "idle_experts")) >= 1 / 3
    for ours in (config.parent / name for name in cases):
        assert_same_run(cpus, ours)
        for key in ("moe_aux_loss", "expert_load_max", "grad_norm", "eval_edit_distance"):
            assert_same_curve(cpus, ours, key, 1e-3)


@pytest.mark.parametrize("tuning", ["Full", "LoRA"])
def test_half_precision_trains_and_resumes_with_a_router_in_float32(
    sim, tmp_path, settings, tuning
):
    longer = {"max_steps": 6, "max_grad_norm": 1.0, "save_steps": 3, "global_batch_size": 2}
    config = write_job(tmp_path / "job", tuning, "SFT", "tied", **settings, **longer)
    job, cards = config.parent, {"cwd": tmp_path, "SIM_BFLOAT16": "1", **sim}
    masters = ["amp_master_grad=true", "offload_optim=true", "recompute=true"]
    cases = {name: [f"sharding={name}"] for name in STAGES}
    cases |= {f"{name}-masters": [*overrides, *masters] for name, overrides in cases.items()}
    cases["O1"] = ["compute_type=fp16", "fp16_opt_level=O1", "scale_loss=64", "recompute=true"]
    run_all([on_cards(config, name, *overrides) for name, overrides in cases.items()], 2, **cards)
    for name in cases:
        assert_trains_alike(config, name)
        rewind(shutil.copytree(job / name, job / f"{name}-again"), 3)
    run_all(
        [on_cards(config, f"{name}-again", *overrides) for name, overrides in cases.items()],
        2,
        **cards,
    )
    for name in cases:
        assert result_bytes(job / f"{name}-again") == result_bytes(job / name), name
    stored = safetensors.numpy.load_file(job / "stage3/checkpoint-6/weights.safetensors")
    for name, array in (stored | result_arrays(job / "stage3")).items():
        assert array.dtype == ("float32" if ".gate." in name or "e_score" in name else "bfloat16")
