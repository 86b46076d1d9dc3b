"""Every kernel that a step or an answer calls is one that XPU has, for every registered family.

The plug-in also refuses a product that relies on a broadcast, which XPU gets wrong, and a fused
kernel's arguments that an accelerator's could not take. So each run on it is a guard for those too.
"""

import itertools

import pytest
import yaml
from peer.cases import TEXT_FAMILIES, with_tokenizer
from support import images
from support.rows import random_judged, random_pairs
from support.running import ROOT, run_all

from erniekit import registry
from erniekit.diagnostics.kernel_log import LOGGING, parse_kernel_calls

TABLE = ROOT / "tests/fixtures/xpu_kernels.yaml"
#: What XPU leaves to the CPU: two numbers for each preference pair, and the routers' z loss.
ON_THE_CPU = {"xpu3": set(), "xpu2": {("logsumexp", "float32"), ("logsumexp_grad", "float32")}}
FUSED = (
    "fused_rms_norm_ext",
    "swiglu",
    "fused_rotary_position_embedding",
    "flashmask_attention",
    "flash_attn",
)
#: A generation of XPU -> its precisions, and the fused kernels that it lacks.
CARDS = {
    "xpu3": (("fp32", "bf16", "fp16"), ()),
    "xpu2": (
        ("fp32", "fp16"),
        ("fused_rms_norm_ext", "flashmask_attention", "flash_attn", "half scatter"),
    ),
}


def unlisted(called, card):
    """A kernel that the table lacks is to be looked up in Paddle's lists, and added to it."""
    table = yaml.safe_load(TABLE.read_text())
    listed = {
        (name, dtype) for name, types in table.items() for dtype in types.get(card, "").split()
    }
    return called - listed


@pytest.mark.parametrize("card", CARDS)
def test_steps_and_answers_call_only_kernels_that_xpu_lists(config, data, sim, tmp_path, card):
    (precisions, lacking), pairs = CARDS[card], data(random_pairs(2))
    dpo = ["stage=DPO", f"train_dataset_path={pairs}", f"eval_dataset_path={pairs}"]
    jobs = [["batch_size=2"], [*dpo, "fine_tuning=LoRA", "lora_dropout=0.1", "recompute=true"]]
    cases = [(family, job) for family in TEXT_FAMILIES for job in jobs]
    cases += [("ernie4_5_moe", [*jobs[0], "moe_z_loss_lambda=1", "moe_orthogonal_loss_lambda=1"])]
    cases += [("llama", [*jobs[1], f"loss_type={name}"]) for name in registry.LOSS_TYPES]
    judged = ["stage=KTO", f"train_dataset_path={data(random_judged(3))}", "eval_dataset_path="]
    cases += [("llama", [*judged, "fine_tuning=LoRA", "new_special_tokens=yes,<b>"])]
    models = {family: with_tokenizer(family, tmp_path / family) for family in TEXT_FAMILIES}
    vision_models = {
        family: images.write_model(tmp_path / family, family) for family in images.KINDS
    }
    commands = []
    for precision in precisions:
        for family, job in cases:
            common = [config, "device=sim", f"model_name_or_path={models[family]}", "max_steps=1"]
            common += [f"output_dir=out-{len(commands)}", f"compute_type={precision}"]
            commands.append(["train", *common, *job, "do_eval=false", "save_steps=1"])
            commands.append(["chat", *common, "--prompt", "the cat", "--max-new-tokens", "2"])
        for family, job in itertools.product(images.KINDS, jobs):
            rows = images.write_mixed(tmp_path, "DPO" if job is jobs[1] else "SFT")
            common = [
                config,
                "device=sim",
                f"model_name_or_path={vision_models[family]}",
                "max_steps=1",
            ]
            common += [f"output_dir=out-{len(commands)}", f"compute_type={precision}"]
            commands.append(["train", *common, *job, "do_eval=false", f"train_dataset_path={rows}"])
            commands.append(
                [
                    "chat",
                    *common,
                    "--prompt",
                    "?",
                    "--image",
                    "images/0.png",
                    "--max-new-tokens",
                    "2",
                ]
            )
        common = [config, "device=sim", f"compute_type={precision}"]
        # Rows that decode together, behind a prefix, and the loss with its token accuracy.
        scoring = ["eval_metrics=exact_match", "max_new_tokens=3", f"system={'x' * 140}"]
        commands.append(["eval", *common, *scoring, "max_seq_len=400"])
        drawn = ["--temperature", "9", "--top-p", "0.99", "--repetition-penalty", "2"]
        commands.append(["chat", *common, "--prompt", "a", "--max-new-tokens", "40", *drawn])
        commands.append(["chat", *common, "--prompt", "a", "--choices", "a,b", "--confidence"])
    for family, kind in (("llama", "nf4"), ("granitemoe", "nf4"), ("llama", "wint8")):
        common = [config, "device=sim", f"model_name_or_path={models[family]}", "max_steps=1"]
        common += [f"output_dir=out-{len(commands)}", f"compute_type={kind}", "fine_tuning=LoRA"]
        commands.append(["train", *common, "do_eval=false"])
    without = ",".join(["rms_norm", *lacking])
    calls = parse_kernel_calls(
        run_all(commands, cwd=tmp_path, SIM_WITHOUT=without, **sim, **LOGGING)
    )
    called = {(call.kernel, call.dtype) for call in calls}
    assert called >= {(name, "float16") for name in FUSED if name not in lacking}
    assert called >= {(name, "float16") for name in ("adamw", "matmul_grad", "embedding_grad")}
    assert not {name for name, _ in called} & set(lacking)
    assert sorted(unlisted(called, card)) == sorted(ON_THE_CPU[card])


def test_sharding_and_mixed_precision_call_only_kernels_that_xpu3_lists(config, sim, tmp_path):
    cases = [["compute_type=fp16", "fp16_opt_level=O1"]]
    for stage in ("none", "stage1", "stage2", "stage3"):
        cases += [[f"sharding={stage}", f"amp_master_grad={master}"] for master in (True, False)]
    common = [
        "train",
        config,
        "device=sim",
        "do_eval=false",
        "max_steps=2",
        "save_steps=2",
        "global_batch_size=4",
    ]
    commands = [[*common, f"output_dir=out-{n}", *case] for n, case in enumerate(cases)]
    # With all its logging on, Paddle renames weights, and its sharding loses track of them.
    logging = "import paddle; paddle.base.core.set_vlog_level({'*api*': 6})"
    card = {"SIM_BFLOAT16": "1", "SIM_WITHOUT": "rms_norm", "GLOG_minloglevel": "0", **sim}
    run_all(commands, 2, cwd=tmp_path, before=logging, **card)
    calls = parse_kernel_calls((tmp_path / "log/workerlog.0").read_text(errors="replace"))
    called = {(call.kernel, call.dtype) for call in calls}
    assert ("adamw", "bfloat16") in called and unlisted(called, "xpu3") == set()
