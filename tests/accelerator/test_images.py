"""Vision models on accelerators: sharded with any part frozen, and in half precision."""

import itertools

import numpy as np
import pytest
from support import images
from support.running import assert_same_run, metrics, run_all, write_config

STAGES = ("none", "stage1", "stage2", "stage3")
#: Name -> family, stage and settings. Some batches are text alone, and some only padding.
JOBS = {
    "whole": ("qwen3_vl", "SFT", {"fine_tuning": "Full", "recompute": True}),
    "aligner": (
        "idefics3",
        "SFT",
        {"fine_tuning": "Full", "freeze_config": "freeze_vision freeze_lm"},
    ),
    "adapters": ("paddleocr_vl", "DPO", {}),
    "attention": (
        "paddleocr_vl",
        "SFT",
        {"lora_target_modules": "q_proj", "eval_metrics": "exact_match"},
    ),
}


@pytest.fixture
def configs(tmp_path):
    def write(name, family, stage, settings):
        rows = images.write_mixed(tmp_path, stage)
        return write_config(
            tmp_path / f"{name}.yaml",
            model_name_or_path=images.write_model(tmp_path / f"base-{name}", family),
            train_dataset_path=rows,
            eval_dataset_path=rows,
            stage=stage,
            packing=False,
            max_seq_len=160,
            global_batch_size=4,
            max_steps=3,
            max_new_tokens=2,
            learning_rate=3e-3,
            adam_epsilon=1e-5,  # A key's bias gets only rounding, which AdamW would magnify.
            **settings,
        )

    return {name: write(name, *job) for name, job in JOBS.items()}


def test_each_zero_stage_gives_the_run_of_one_process(configs, cli, sim, tmp_path):
    cases = list(itertools.product(configs, STAGES))
    on_cards = [
        [
            "train",
            configs[name],
            "device=sim",
            "compute_type=fp32",
            f"sharding={stage}",
            f"output_dir={name}-{stage}",
        ]
        for name, stage in cases
    ]
    run_all(on_cards, 2, cwd=tmp_path, **sim)
    for name, config in configs.items():
        cli("train", config, "device=cpu", f"output_dir={tmp_path / name}")
    for name, stage in cases:
        assert_same_run(tmp_path / name, tmp_path / f"{name}-{stage}")


def test_half_precision_stays_near_float32(configs, sim, tmp_path):
    ways = {"fp32": [], "bf16": [], "fp16": ["fp16_opt_level=O1", "scale_loss=64"]}
    ways["bf16 "] = ["reference_ops=tower_attention"]
    commands = [
        [
            "train",
            configs[name],
            "device=sim",
            f"compute_type={way}",
            *more,
            f"output_dir={name}-{n}",
        ]
        for name in ("whole", "attention")
        for n, (way, more) in enumerate(ways.items())
    ]
    run_all(commands, cwd=tmp_path, SIM_BFLOAT16="1", **sim)
    for name, n in itertools.product(("whole", "attention"), range(1, len(ways))):
        np.testing.assert_allclose(*(metrics(tmp_path / f"{name}-{k}") for k in (n, 0)), rtol=0.02)
