"""Whole runs: every stage learns and resumes, and ERNIEKit's settings are taken."""

import json
import shutil

import pytest
from peer import moe_cases
from support.marks import slow
from support.rows import random_chats, random_pairs
from support.running import metrics, result_bytes, rewind

ROWS = {
    "SFT": random_chats(30),
    "DPO": random_pairs(30),
    "PT": [{"text": pair["prompt"] + pair["chosen"]} for pair in random_pairs(60)],
}


@pytest.mark.parametrize("tuning", [slow("Full"), "LoRA"])
@pytest.mark.parametrize(
    ("stage", "family"), [*zip(ROWS, ("ernie4_5_moe", "qwen3_moe", "granitemoe"))]
)
def test_a_run_learns_and_resumes_to_the_bit(cli, config, data, tmp_path, stage, family, tuning):
    base, rows = moe_cases.write_model(family, tmp_path / "base"), data(ROWS[stage])
    words = [config, f"model_name_or_path={base}", f"stage={stage}", f"fine_tuning={tuning}"]
    words += [f"train_dataset_path={rows}", f"eval_dataset_path={rows}", "save_steps=3"]
    words += ["gradient_accumulation_steps=2", "lora_dropout=0.1", "moe_aux_loss_lambda=0.01"]
    cli("train", *words, "logging_steps=2")
    whole, again = tmp_path / "out", shutil.copytree(tmp_path / "out", tmp_path / "again")
    (_, before), (_, after) = metrics(whole, "eval_loss")
    assert after < before - 0.005
    rewind(again, 3)
    assert "Resuming" in cli("train", *words, "logging_steps=2", f"output_dir={again}")
    assert result_bytes(again) == result_bytes(whole)
    assert metrics(again, "expert_load_max") == metrics(whole, "expert_load_max") != []
    assert "expert_load_max" in (whole / "report.html").read_text()


@pytest.mark.parametrize("family", ["granite", "granitemoe"])
def test_granites_dropout_is_left_out_with_a_warning(cli, config, tmp_path, family):
    base = moe_cases.write_model(family, tmp_path / "base", attention_dropout=0.1)
    words = [config, f"model_name_or_path={base}", "max_steps=1"]
    assert "add attention_dropout=0" in cli("train", *words, exit_code=2)
    cli("train", *words, "attention_dropout=0")
    assert "attention_dropout" not in cli("eval", *words)


def test_erniekits_keys_are_taken_and_mean_nothing_to_a_dense_model(cli, config, tmp_path):
    keys = {"moe_group": "mp", "use_recompute_moe": True, "moe_group_experts": False}
    keys |= {"num_nextn_predict_layers": 0, "moe_use_hard_gate": False}
    settings = [f"{key}={value}" for key, value in keys.items()]
    printed = cli("train", config, *settings, "moe_aux_loss_lambda=1", "moe_use_aux_free=false")
    assert f"no effect on results: {', '.join(keys)}." in printed
    assert "to act on: moe_aux_loss_lambda, moe_use_aux_free." in printed
    cli("train", config, f"output_dir={tmp_path}/plain")
    assert result_bytes(tmp_path / "out") == result_bytes(tmp_path / "plain")
    assert "not trained" in cli("train", config, "num_nextn_predict_layers=1", exit_code=2)


def test_the_21b_is_estimated_from_its_config_alone(cli, config, ernie, data, tmp_path):
    real = shutil.copytree(ernie, tmp_path / "21b", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"vocab_size": 103424, "hidden_size": 2560, "intermediate_size": 12288}
    sizes |= {"num_hidden_layers": 28, "num_attention_heads": 20, "num_key_value_heads": 4}
    (real / "config.json").write_text(
        json.dumps({"model_type": "ernie4_5_moe", "torch_dtype": "bfloat16", **sizes})
    )
    words = [config, f"model_name_or_path={real}", f"train_dataset_path={data(random_chats(900))}"]
    words += ["fine_tuning=LoRA", "lora_rank=32", "max_seq_len=8192", "recompute=true", "--json"]
    card = json.loads(cli("estimate", *words, "device=gpu", "--memory", "80GB"))
    widths = 28 * (6 * 2560 + 2 * 512) + 3 * (2560 + 12288) + 27 * 3 * (2560 + 3072)
    weights, adapters = 21_825_437_888, 32 * (widths + 27 * 64 * (2 * 2560 + 3 * 1536))
    assert card["parts"]["weights"] == 2 * (weights + adapters)
    assert card["parts"]["optimizer"] == 12 * adapters
    assert card["fits"] and card["peak_bytes"] > 48 << 30
    offloaded = json.loads(cli("estimate", *words, "device=gpu", "offload_optim=true"))
    assert offloaded["parts"]["optimizer"] == 12 * 64 * 3072 * 32  # The largest matrix's state.
    on_cpu = json.loads(cli("estimate", *words, "lora_target_modules=q_proj"))
    assert 2 * weights < on_cpu["parts"]["weights"] < 2.03 * weights
