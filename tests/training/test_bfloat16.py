"""bfloat16 on the CPU: who gets it, how near it stays, and that a run keeps its precision."""

import json
import shutil

import numpy as np
import pytest
from peer import moe_cases
from support import images, tiny
from support.jobs import assert_trains_alike, write_job
from support.marks import slow
from support.running import ROOT, metrics, result_arrays, result_bytes, rewind, run_all

from erniekit.config import runtime
from erniekit.ops.cpu import onednn
from erniekit.utils import cpu

EMULATED = f"""
import sys, erniekit.device
erniekit.device.import_paddle()
sys.path.append({str(ROOT / "tests")!r})
from support.bfloat16 import emulate
emulate()
"""


@pytest.fixture
def operands(monkeypatch):
    """The types of the products that are made in this process."""
    seen, right = set(), onednn.bind_matmul

    def spying(left, *others, **options):
        seen.add(left.dtype.name)
        return right(left, *others, **options)

    monkeypatch.setattr(onednn, "bind_matmul", spying)
    return seen


def again(config, name, *settings):
    return ["train", config, f"output_dir={config.parent / name}", *settings]


@pytest.mark.parametrize(
    ("tuning", "stage", "changes"),
    [
        ("Full", "SFT", {}),
        slow("Full", "DPO", {"recompute": True}),
        ("LoRA", "SFT", {"lora_dropout": 0.1, "new_special_tokens": "<new>"}),
        slow("LoRA", "KTO", {}),
    ],
)
def test_bf16_trains_as_float32_does_and_resumes_to_the_bit(
    cli, tmp_path, request, tuning, stage, changes
):
    steps = {"max_steps": 6, "save_steps": 3, "save_total_limit": 9}
    config = write_job(tmp_path / "job", tuning, stage, "tied", **steps | changes)
    request.getfixturevalue("bfloat16")
    assert " in bfloat16" in cli(*again(config, "half"))
    assert_trains_alike(config, "half")
    half = config.parent / "half"
    assert {array.dtype.name for array in result_arrays(half).values()} == {"float32"}
    whole = result_bytes(half)
    assert whole != result_bytes(config.parent / "cpu")
    rewind(half, 3)
    assert " in bfloat16. Resuming" in cli(*again(config, "half"))
    assert result_bytes(half) == whole


@pytest.mark.parametrize("kind", ["experts", "frozen experts", "images", "nf4"])
def test_other_models_stay_near_float32(cli, config, data, tmp_path, request, kind):
    words = ["fine_tuning=LoRA"] if kind in ("frozen experts", "nf4") else []
    if "experts" in kind:
        words += [f"model_name_or_path={moe_cases.write_model('granitemoe', tmp_path / 'm')}"]
    if kind == "images":
        rows = data(images.mixed_rows(tmp_path))
        words += [f"model_name_or_path={images.write_model(tmp_path / 'm', 'qwen3_vl')}"]
        words += [f"train_dataset_path={rows}", f"eval_dataset_path={rows}", "max_seq_len=400"]
    if kind == "nf4":
        words.append("compute_type=nf4")
    cli(*again(config, "cpu", *words))
    request.getfixturevalue("bfloat16")
    assert " in bfloat16" in cli(*again(config, "half", *words))
    assert_trains_alike(config, "half")


@pytest.mark.slow
def test_two_ranks_train_as_one(bfloat16, tmp_path):
    config = write_job(tmp_path / "job", "Full", "SFT", "tied", compute_type="bf16")
    assert " in bfloat16" in run_all([again(config, "two")], 2, cwd=tmp_path, before=EMULATED)
    assert_trains_alike(config, "two")


def test_other_commands_stay_in_float32_unless_asked(cli, bfloat16, config, operands, tmp_path):
    cli("train", config, "fine_tuning=LoRA")
    out, rows, losses = tmp_path / "out", tmp_path / "eval.jsonl", []
    for number, asked in enumerate(([], ["compute_type=bf16"])):
        operands.clear()
        losses.append(json.loads(cli("eval", out, *asked, "--json"))["eval_loss"])
        assert ("bfloat16" in operands) == bool(asked)
        operands.clear()
        cli("predict", out, rows, "-o", tmp_path / f"{number}.csv", "--max-new-tokens", 3, *asked)
        assert ("bfloat16" in operands) == bool(asked)
    (_, before), (_, after) = metrics(out, "eval_loss")
    assert losses == pytest.approx([after] * 2, abs=(before - after) / 10)


def test_a_run_that_began_in_float32_stays_so_unless_asked(cli, config, tmp_path, request):
    words, out = ["train", config, "save_steps=3", "save_total_limit=9"], tmp_path / "out"
    assert " in float32" in cli(*words)
    whole = result_bytes(out)
    request.getfixturevalue("bfloat16")
    rewind(out, 3)
    assert " in float32. Resuming" in cli(*words)
    assert result_bytes(out) == whole
    rewind(out, 3)
    assert " in bfloat16. Resuming" in cli(*words, "compute_type=bf16")


def test_a_run_of_an_earlier_release_resumes_in_float32(cli, bfloat16, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1"))
    tiny.write_model(tmp_path / "v1/model", hidden=8, layers=1)
    assert " in float32. Resuming" in cli("train", "full/settings.yaml")


def test_a_run_resumes_on_a_cpu_without_bf16(cli, bfloat16, config, tmp_path, monkeypatch):
    words = ["train", config, "save_steps=3", "save_total_limit=9"]
    cli(*words)
    whole = metrics(tmp_path / "out")
    rewind(tmp_path / "out", 3)
    monkeypatch.setattr(runtime, "AVX512_BF16", cpu.AVX512_BF16)
    assert "has no bfloat16, so the run resumes in float32" in cli(*words)
    np.testing.assert_allclose(metrics(tmp_path / "out"), whole, rtol=0.01)


def test_a_paddle_without_onednn_trains_in_float32(cli, bfloat16, config, operands, monkeypatch):
    cli(*again(config, "with", "compute_type=fp32"))
    operands.clear()
    monkeypatch.setattr(cpu, "bundled", lambda _: None)
    printed = cli(*again(config, "without", "compute_type=bf16"))
    assert "float32, unsharded, so these do not apply: compute_type" in printed and not operands
    np.testing.assert_allclose(
        *(metrics(config.parent / n) for n in ("with", "without")), atol=1e-4
    )


def test_doctor_and_estimate_report_bf16(cli, bfloat16, cpu_ops, config):
    kernel = cpu_ops.implementations["attention"]
    assert f"cpu in bfloat16, attention by {kernel}: agrees" in cli("doctor")
    assert json.loads(cli("estimate", config, "--json"))["compute_type"] == "bfloat16"


def test_a_reference_is_rounded_as_the_policy_is(cli, bfloat16, config, data, tmp_path):
    """With so few trained tokens, generation would choose float32."""
    rows = data([{"prompt": f"q{n}", "chosen": "a", "rejected": "b"} for n in range(4)])
    words = ["stage=DPO", f"train_dataset_path={rows}", f"eval_dataset_path={rows}", "max_steps=1"]
    cli("train", config, *words)
    assert metrics(tmp_path / "out", "reward_margin")[0][1] == pytest.approx(0, abs=1e-6)
