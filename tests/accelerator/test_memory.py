"""What an accelerator really holds, by Paddle's count, and what happens when that is too much."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
from peer.cases import with_tokenizer
from support import tiny
from support.running import run, run_all

from erniekit.checkpoint.loading import empty_model, linear_weights
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.config.runtime import Runtime

REPORT_PEAK = """
import gc, os, paddle
core, card = paddle.base.core, int(os.getenv("PADDLE_LOCAL_RANK", 0))
print("Peak:", core.device_memory_stat_peak_value("Allocated", card), flush=True)
gc.collect()
core.device_memory_stat_reset_peak_value("Allocated", card)
print("Left:", core.device_memory_stat_current_value("Allocated", card), flush=True)
"""


@pytest.fixture
def words(config, tmp_path):
    """A model of 9 MB in 16 layers, whose run saves a checkpoint."""
    model = tiny.write_model(tmp_path / "deep", hidden=128, layers=16)
    return [config, f"model_name_or_path={model}", "device=sim", "max_steps=2", "save_steps=2"]


def peaks(words, cases, ranks, tmp_path, sim):
    """For each case, the estimate of its tensors and the fullest rank's measured peak."""
    commands = []
    for number, case in enumerate(cases):
        settings = [*words, *case.split(), "do_eval=false", f"output_dir=out{number}"]
        commands += [
            ["estimate", *settings, f"nproc_per_node={ranks}", "--json"],
            ["train", *settings],
        ]
    printed = run_all(commands, ranks, cwd=tmp_path, after_each=REPORT_PEAK, **sim)
    reports = map(json.loads, re.findall(r'{"device".*', printed))
    estimates = [report["peak_bytes"] - report["parts"]["overhead"] for report in reports]
    logs = [log.read_text() for log in tmp_path.glob("log/workerlog.*")] or [printed]
    highest, left = (
        np.array([re.findall(rf"{name}: (\d+)", log) for log in logs], int).max(axis=0)
        for name in ("Peak", "Left")
    )
    assert max(left) < 1_000_000  # A finished run gives the card back.
    measured = highest[1::2]
    return dict(zip(cases, zip(estimates, measured, strict=True), strict=True))


def test_the_estimate_follows_one_accelerators_peak(words, sim, tmp_path):
    cases = [
        "batch_size=2",
        "compute_type=bf16 batch_size=4",
        "compute_type=bf16 fine_tuning=LoRA batch_size=4",
        "compute_type=fp16 fp16_opt_level=O1",
        "compute_type=bf16 amp_master_grad=true gradient_accumulation_steps=2",
        "recompute=true offload_optim=true",
        "compute_type=nf4 fine_tuning=LoRA recompute=true",
        "compute_type=wint8 fine_tuning=LoRA recompute=true modules_to_save=lm_head,layers.15",
    ]
    for case, (estimate, peak) in peaks(words, cases, 1, tmp_path, sim).items():
        assert estimate == pytest.approx(peak, rel=0.2), case


def test_the_estimate_follows_an_moe_models_peak(words, sim, tmp_path):
    model = tiny.write_model(tmp_path / "mixture", hidden=64, layers=6, experts=16)
    cases = ["", "fine_tuning=LoRA", "fine_tuning=LoRA lora_target_modules=q_proj"]
    cases = [f"model_name_or_path={model} batch_size=4 compute_type=bf16 {case}" for case in cases]
    cases += [f"{case} recompute=true" for case in cases]
    for case, (estimate, peak) in peaks(words, cases, 1, tmp_path, sim).items():
        assert estimate == pytest.approx(peak, rel=0.2), case


def test_each_zero_stage_holds_less_also_while_it_saves(words, sim, tmp_path):
    stages = [
        f"recompute=true sharding={stage}" for stage in ("none", "stage1", "stage2", "stage3")
    ]
    frozen = [f"{case} fine_tuning=LoRA lora_rank=1" for case in stages[::3]]
    found = peaks(words, [*stages, *frozen], 2, tmp_path, sim)
    for case, (estimate, peak) in found.items():
        assert estimate == pytest.approx(peak, rel=0.2), case
    none, first, _, third, frozen_whole, frozen_third = (peak for _, peak in found.values())
    assert third < 0.8 * first < 0.5 * none
    # Half of the weights, so no rank ever held them all.
    weights = (tmp_path / "deep/model.safetensors").stat().st_size
    assert frozen_whole - frozen_third > 0.4 * weights


def test_the_estimate_holds_for_large_tables_and_an_offloaded_optimizer(words, sim, tmp_path):
    wide = tiny.write_model(tmp_path / "wide", hidden=128, vocabulary=8000, has_head=True)
    common = "recompute=true compute_type=bf16 sharding=stage"
    cases = [f"{common}{stage} model_name_or_path={wide}" for stage in (1, 2)]
    cases += [f"{common}{stage} offload_optim=true" for stage in (2, 3)]
    found = peaks([*words, "max_steps=1"], cases, 4, tmp_path, {"SIM_CARDS": "4", **sim})
    for case, (estimate, peak) in found.items():
        assert estimate == pytest.approx(peak, rel=0.2), case


def test_a_run_that_does_not_fit_warns_and_then_names_settings_that_do(words, sim, tmp_path):
    small, words = {"SIM_BYTES": str(64 << 20), **sim}, [*words, "batch_size=4", "do_eval=false"]
    printed = run("train", *words, exit_code=1, **small)
    warning, _, failure = printed.partition("error: Out of memory on sim:0.")
    assert warning.index("Warning: this run needs about") < warning.index("Plan:")
    assert "there are 64.0 MiB" in failure
    remedies = [line.split()[2:] for line in failure.splitlines()[1:]]
    alone = [settings for settings in remedies if "sharding=stage3" not in settings]
    assert len(alone) > 1
    commands = [["train", *words, *more, f"output_dir=out{n}"] for n, more in enumerate(alone)]
    assert "Warning" not in run_all(commands, cwd=tmp_path, **small).partition("Tuning")[2]


def test_an_accelerator_that_fills_up_on_one_rank_or_in_chat_is_explained(words, sim):
    tight = {"SIM_BYTES": str(6 << 20), **sim}
    printed = run("train", *words, "nproc_per_node=2", "sharding=stage3", exit_code=1, **tight)
    assert "Out of memory on sim:" in printed and "Each of these needs less than 6.0 MiB" in printed
    for verb in (["eval"], ["chat", "--prompt", "q"]):
        assert "compute_type=bf16" in run(*verb, *words, exit_code=1, **tight)


def test_the_estimate_follows_a_recurrent_models_peak(words, sim, tmp_path):
    folder = with_tokenizer("qwen3_5_text", tmp_path / "recurrent")
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8}
    settings |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "layer_types": None}
    (folder / "config.json").write_text(json.dumps(settings))
    model = empty_model(ModelFiles(str(folder)), Runtime(device="cpu"))
    linear, random = linear_weights(model), np.random.default_rng(0)
    weights = {
        path: random.normal(0, 0.02, p.shape[:: -1 if path in linear else 1]).astype(np.float32)
        for path, p in model.named_parameters()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    jobs = ["", "compute_type=bf16 fine_tuning=LoRA", "compute_type=bf16 recompute=true"]
    jobs = [f"model_name_or_path={folder} batch_size=4 {job}" for job in jobs]
    for job, (estimate, peak) in peaks(words, jobs, 1, tmp_path, sim).items():
        assert estimate == pytest.approx(peak, rel=0.2), job
