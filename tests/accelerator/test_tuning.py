"""Tokens' rows, whole modules, quantised weights and the losses over a step, on plug-in devices."""

import itertools

from support.jobs import assert_trains_alike, on_cards, write_job
from support.running import assert_same_run, run_all

STAGES = ("stage1", "stage2", "stage3")
#: So many that stage 3 divides their rows. The rows' words are among them.
TOKENS = ["cat", "yes", *(f"<t{number}>" for number in range(40))]


def test_every_zero_stage_gives_the_cpus_run(sim, tmp_path):
    first = write_job(tmp_path / "rows", "LoRA", "SFT", "tied", new_special_tokens=TOKENS)
    going_on = {"adapter_name_or_path": first.parent / "cpu", "modules_to_save": "norm"}
    configs = [
        first,
        write_job(tmp_path / "kto", "LoRA", "KTO", "tied", recompute=True, **going_on),
        write_job(
            tmp_path / "head",
            "LoRA",
            "DPO",
            "untied",
            modules_to_save="lm_head",
            loss_type="kto_pair",
            new_special_tokens=TOKENS[:2],
        ),
        write_job(
            tmp_path / "frozen", "Full", "SFT", "untied", freeze_modules="embed_tokens,layers.0"
        ),
    ]
    packed = write_job(tmp_path / "nf4", "LoRA", "SFT", "tied", compute_type="nf4")
    cases = [*itertools.product(configs, STAGES), *((packed, s) for s in ("none", *STAGES[:2]))]
    run_all([on_cards(c, s, f"sharding={s}") for c, s in cases], 2, cwd=tmp_path, **sim)
    for config, stage in cases:
        assert_same_run(config.parent / "cpu", config.parent / stage)


def test_half_precision(sim, tmp_path):
    overrides = {"new_special_tokens": TOKENS, "compute_type": "wint8"}
    config = write_job(tmp_path / "job", "LoRA", "SFT", "untied", **overrides)
    ways = {
        "bf16": ["amp_master_grad=true"],
        "autocast": ["compute_type=fp16", "fp16_opt_level=O1", "scale_loss=8"],
    }
    commands = [on_cards(config, name, *settings) for name, settings in ways.items()]
    assert "in bfloat16, beside" in run_all(commands, cwd=tmp_path, SIM_BFLOAT16="1", **sim)
    for name in ways:
        assert_trains_alike(config, name)
