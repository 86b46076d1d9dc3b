"""`estimate` and `doctor`, the commands that examine the hardware."""

import json

import pytest
from support import tiny
from support.running import run

from erniekit import commands, load_config

#: Llama 3.1 8B, which has 8,030,261,248 parameters.
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
}


@pytest.fixture
def estimate(cli, config, tmp_path):
    """Run `estimate` for a large model without weights, on an accelerator that is not here."""
    model = tiny.write_model(tmp_path / "large", **LLAMA_8B)
    (model / "model.safetensors").unlink()
    words = ["estimate", config, f"model_name_or_path={model}", "--device", "xpu"]
    return lambda *more, **options: cli(*words, *more, **options)


def test_the_parts_are_what_the_parameters_need(estimate, tmp_path):
    count, report = 8_030_261_248, json.loads(estimate("--json"))
    assert report["compute_type"] == "bfloat16" and report["fits"] is None
    assert sum(report["parts"].values()) == report["peak_bytes"]
    sizes = [report["parts"][name] / count for name in ("weights", "gradients", "optimizer")]
    assert sizes == [2, 2, 12]
    sharded = json.loads(estimate("--json", "nproc_per_node=8", "sharding=stage3"))
    assert sharded["parts"]["optimizer"] == count * 12 / 8
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "settings", [[], ["nproc_per_node=2", "global_batch_size=4", "batch_size=2"]]
)
@pytest.mark.parametrize("gigabytes", [24, 64])
def test_each_remedy_is_a_command_that_fits(estimate, gigabytes, settings):
    words = ["--json", "--memory", f"{gigabytes} GB", *settings]
    report = json.loads(estimate(*words))
    assert report["fits"] is False and report["remedies"]
    for remedy in report["remedies"]:
        after = json.loads(estimate(*words, *remedy["settings"]))
        assert after["fits"] and after["peak_bytes"] == pytest.approx(
            remedy["peak_bytes"], rel=0.02
        )


def test_the_text_says_whether_it_fits(estimate):
    assert "It fits in 96.0 GiB" in estimate("--memory", "96", "fine_tuning=LoRA")
    assert "No settings bring it under 512.0 MiB" in estimate("--memory", "512mb")
    assert "no amount of memory" in estimate("--memory", "lots", exit_code=2)


def test_estimate_returns_what_json_prints(cli, config, capsys):
    estimate = commands.estimate(load_config(config), memory="1MB")
    assert capsys.readouterr().out == ""
    assert estimate.has_device and estimate.fits is False and estimate.remedies == []
    assert json.loads(cli("estimate", config, "--memory", "1MB", "--json")) == {
        "device": "cpu",
        "ranks": 1,
        "compute_type": "float32",
        "quantisation": None,
        "peak_bytes": estimate.peak_bytes,
        "parts": estimate.parts,
        "memory_bytes": 1 << 20,
        "fits": False,
        "remedies": [],
    }


def test_doctor_reports_each_finding_and_returns_them_all(capsys):
    findings = []
    report = commands.doctor("cpu", on_finding=findings.append)
    assert capsys.readouterr().out == ""
    assert report.ok and report.accelerator is None and "cpu" in report.installation.devices
    assert findings == [report.installation, *report.checks]
    comparison = report.checks[0].comparison
    assert comparison.errors["gradients"] <= comparison.tolerance


@pytest.mark.slow
def test_an_adapter_that_no_machine_holds_gets_a_remedy(config):
    printed = run("train", config, "fine_tuning=LoRA", "lora_rank=2000000000", exit_code=1)
    warning, _, failure = printed.partition("Out of memory on cpu")
    assert "lora_rank=8" in warning and "lora_rank=8" in failure
